"""`inspect`: checking a patch file, and showing what it changes."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from p2psync.cli.ui import output
from p2psync.codec.dtypes import layout_of
from p2psync.codec.frames import HEADER, count_changes
from p2psync.codec.patchfile import PatchReader
from p2psync.codec.table import Entry
from p2psync.errors import FormatError

_MAX_ROWS = 10


@dataclass
class _TouchedTensor:
    """How much of one tensor or side file a patch changes. The fields are public, through `--json`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    changed: int = 0  # a dense frame counts as all of its values
    patch_bytes: int = 0


def run_inspect(path: Path, as_json: bool) -> None:
    touched: dict[Entry, _TouchedTensor] = {}
    with path.open("rb") as file:
        try:
            reader = PatchReader(file)
            for frame in reader.frames():
                segment = reader.table.segments[frame.segment]
                entry = segment.entry
                tally = touched.setdefault(entry, _TouchedTensor(entry.name, entry.dtype, entry.shape))
                tally.changed += count_changes(frame, segment)
                tally.patch_bytes += HEADER.size + len(frame.payload)
        except FormatError as error:
            raise FormatError(f"{path}: {error}") from error
    table = reader.table
    changed = sum(tally.changed for tally in touched.values())
    largest = sorted(touched.values(), key=lambda tally: -tally.patch_bytes)
    if as_json:
        facts = {"format": reader.format, "root": reader.root.hex(), "patch_bytes": reader.size}
        counts = {"dense_bytes": table.size, "tensors": len(table.tensors), "changed": changed}
        print(json.dumps(facts | counts | {"touched": list(map(asdict, largest))}))
        return
    values = sum(entry.size // layout_of(entry.dtype).width for entry in table.entries)
    output.say(f"A patch of {output.size(reader.size)}, for {output.size(table.size)} of weights")
    output.say(f"It leads to the root {reader.root.hex()}")
    output.say(f"It touches {len(touched)} of {len(table.entries)} tensors and side files")
    if changed:
        output.say(f"It changes {changed:,} values ({changed / values:.2%}), at {reader.size / changed:.2f} bytes each")
        rows = [(tally.name, tally.dtype, f"{tally.changed:,}", output.size(tally.patch_bytes)) for tally in largest]
        output.show(output.table_of(["largest", "dtype", "changed", "size"], rows[:_MAX_ROWS]))
