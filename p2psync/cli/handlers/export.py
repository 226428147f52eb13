"""`export`: listing the versions that a home keeps, and writing one as a checkpoint."""

import json
from pathlib import Path

from p2psync.checkpoint.writer import writing_checkpoint
from p2psync.cli.ui.output import bar, complain, say, show, size, table_of
from p2psync.codec.pool import available_threads, ordered_map
from p2psync.errors import UsageError
from p2psync.protocol.records import NOTHING, Position, Seal
from p2psync.store.disk.kept_versions import kept_seals, open_kept
from p2psync.store.home.home import Home, parse_position, position_name


def read_version(text: str) -> int | Position:
    try:
        return parse_position(text) if "-" in text else parse_position(f"0-0-{text}").version
    except ValueError:
        raise UsageError(f"a version is a number like 7, or a position like 0-1-7; {text!r} is neither") from None


def name_version(seal: Seal) -> str:
    """Names a version for a message. After a takeover or a new key, a number alone may not say which is meant."""
    notes = [] if seal.step is None else [f"step {seal.step}"]
    if seal.position.term != NOTHING.term:
        notes.append(f"position {position_name(seal.position)}")
    return f"version {seal.position.version}" + (f" ({', '.join(notes)})" if notes else "")


def run_export(
    version: str | None, path: Path, output: Path | None, is_listing: bool, as_json: bool, threads: int | None
) -> None:
    if is_listing:
        if version is not None or output is not None:
            raise UsageError("--list takes no version, and writes no checkpoint")
        _list(Home(path), as_json)
    elif output is None:
        raise UsageError("name a folder or a .safetensors file with -o, or see the kept versions with --list")
    else:
        _export(Home(path), None if version is None else read_version(version), output, as_json, threads)


def _export(home: Home, wanted: int | Position | None, output: Path, as_json: bool, threads: int | None) -> None:
    kept = open_kept(home, wanted)
    table = kept.table
    with writing_checkpoint(output, table) as sink, bar("Exporting", table.size, as_json) as progress:

        def copy(index: int) -> int:
            sink(index, kept.read(index))
            return table.segments[index].size

        for copied in ordered_map(copy, range(len(table.segments)), threads or available_threads()):
            progress.advance(copied)
    if table.files and not output.is_dir():
        complain("the side files, such as the config, were left out: they need a folder")
    if as_json:
        print(json.dumps(_fields(kept.seal)))
    else:
        say(f"Wrote {name_version(kept.seal)} to {output}, and verified it against its signed root")


def _list(home: Home, as_json: bool) -> None:
    seals = kept_seals(home)
    if as_json:
        print(json.dumps({"versions": list(map(_fields, seals))}))
    elif not seals:
        say(f"{home} keeps no whole version")
    else:
        show(table_of(["version", "position", "step", "weights", "patch"], map(_row, seals)))


def _row(seal: Seal) -> list[object]:
    step = "" if seal.step is None else seal.step
    position = seal.position
    return [position.version, position_name(position), step, size(seal.header.model_bytes), size(seal.patch_bytes)]


def _fields(seal: Seal) -> dict[str, object]:
    return {
        "version": seal.position.version,
        "position": seal.position,
        "step": seal.step,
        "root": seal.root.hex(),
        "dense_bytes": seal.header.model_bytes,
        "patch_bytes": seal.patch_bytes,
    }
