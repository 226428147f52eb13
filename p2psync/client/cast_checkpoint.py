"""A checkpoint as a publisher with a `dtype` sends it."""

from collections.abc import Sequence

import numpy as np

from p2psync.checkpoint.reader import file_entry
from p2psync.codec.dtypes import BITS, Array, as_bytes
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Entry, Source, Table
from p2psync.tensors.casting.cast_config import stating_dtype
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.huggingface.config_json import CONFIG


class CastCheckpoint:
    """A `Source` over another, for `publish` and `profile`. It reads no tensor until asked, and then by segment.

    `dtype` is a name of safetensors. `config` stands in if the checkpoint has none of its own.
    """

    def __init__(self, source: Source, dtype: str, keep_dtype: Sequence[str] = (), config: bytes | None = None) -> None:
        self._source = source
        table = source.table
        files = dict(table.files)
        self._config = b""
        if CONFIG in files:
            config = self._read_range(files[CONFIG], 0, files[CONFIG].size).tobytes()
            self._config = stating_dtype(config, dtype)
            files[CONFIG] = file_entry(CONFIG, self._config)
        self.plan = CastPlan(dtype, keep_dtype, config)
        self.plan.notice(table.entries)
        entries = list(files.values())
        ties = {}
        for stored in table.tensors.values():
            first_names: dict[str, str] = {}  # names stay tied only if they get the same dtype
            for name in table.names_of(stored.name):
                wanted = self.plan.dtype_for(Entry(name, stored.dtype, stored.shape))
                if first_names.setdefault(wanted, name) == name:
                    entries.append(Entry(name, wanted, stored.shape))
                else:
                    ties[name] = first_names[wanted]
        self.table = Table(entries, ties)

    def read(self, index: int) -> Array:
        entry, start, size, *_ = self.table.segments[index]
        if entry.is_file and entry.name == CONFIG:
            return as_bytes(self._config)[start : start + size]
        stored = entry if entry.is_file else self._source.table.tensor(entry.name)
        assert stored is not None
        if stored.dtype == entry.dtype:
            return self._read_range(stored, start, size)
        from p2psync.tensors.casting.conversion import converted  # torch takes seconds to import

        stored_start = start * BITS[stored.dtype] // BITS[entry.dtype]
        stored_size = size * BITS[stored.dtype] // BITS[entry.dtype]
        return converted(self._read_range(stored, stored_start, stored_size), stored.dtype, entry.dtype)

    def _read_range(self, entry: Entry, start: int, size: int) -> Array:
        covering = self._source.table.spans[entry][start // SEGMENT_BYTES : -(-(start + size) // SEGMENT_BYTES)]
        parts = [self._source.read(index) for index in covering]
        content = parts[0] if len(parts) == 1 else np.concatenate([as_bytes(b""), *parts])
        return content[start % SEGMENT_BYTES :][:size]
