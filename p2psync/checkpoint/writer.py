"""Writing weights as a checkpoint that appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from p2psync.checkpoint.file_names import TORCH_SUFFIXES
from p2psync.codec.dtypes import BITS, Array
from p2psync.codec.pool import for_each
from p2psync.codec.table import TEMPLATES, Entry, Source, Table
from p2psync.errors import CheckpointError
from p2psync.system.files import RawFile, sync_folder, temporary_beside

Sink = Callable[[int, Array], None]  # takes a segment, from any thread


@contextmanager
def writing_checkpoint(path: Path, table: Table) -> Iterator[Sink]:
    """Give a sink for the table's segments, and put the checkpoint in place if the block ends well.

    `path` is a new .safetensors file, which leaves out side files, or else a new or empty folder.
    """
    is_file = path.suffix == ".safetensors"
    temporary = temporary_beside(path.absolute())
    if path.suffix in TORCH_SUFFIXES:
        raise CheckpointError(f"{path} cannot be written: name a folder or a .safetensors file")
    try:
        _refuse_to_overwrite(path, is_file)
        temporary.parent.mkdir(parents=True, exist_ok=True)
        _check_free_space(path, table)
        places = _lay_out_tensors(temporary, table) if is_file else _lay_out_folder(temporary, table)

        def sink(index: int, content: Array) -> None:
            segment = table.segments[index]
            for file, offset in places.get(segment.entry, []):
                file.write(offset + segment.start, content)

        yield sink
        for file in {file for copies in places.values() for file, _ in copies}:
            file.sync()
        if (temporary / TEMPLATES).is_dir():
            sync_folder(temporary / TEMPLATES)
        sync_folder(temporary)
        _refuse_to_overwrite(path, is_file)  # minutes may have passed
        temporary.replace(path)
        sync_folder(temporary.parent)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be written: {error.strerror}") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        if os.path.lexists(temporary):
            temporary.unlink()


def write_checkpoint(path: Path, source: Source, threads: int = 1) -> None:
    with writing_checkpoint(path, source.table) as sink:
        for_each(lambda index: sink(index, source.read(index)), range(len(source.table.segments)), threads)


def _refuse_to_overwrite(path: Path, is_file: bool) -> None:
    if os.path.lexists(path) and (is_file or not path.is_dir() or any(path.iterdir())):
        raise CheckpointError(f"{path} already exists: remove it, or write somewhere else")


def _check_free_space(path: Path, table: Table) -> None:
    """Refuse what cannot fit. A small patch can describe any amount of zeros, or any number of ties."""
    needed = table.size + sum(table.tensors[name].size for name in table.ties.values())
    total, _, free = shutil.disk_usage(path.absolute().parent)
    if total and needed > free:  # some network file systems state no size
        raise CheckpointError(f"{path} cannot be written: it needs {needed:,} bytes, and the disk has {free:,} free")


_Places = dict[Entry, list[tuple[RawFile, int]]]  # the file and the offset of each copy of an entry


def _lay_out_folder(folder: Path, table: Table) -> _Places:
    folder.mkdir()
    if any("/" in name for name in table.files):
        (folder / TEMPLATES).mkdir()
    name = "adapter_model.safetensors" if "adapter_config.json" in table.files else "model.safetensors"
    places = _lay_out_tensors(folder / name, table)
    return places | {entry: [(RawFile.create(folder / name, 0o666), 0)] for name, entry in table.files.items()}


def _lay_out_tensors(path: Path, table: Table) -> _Places:
    """Create a safetensors file with its header. A tied tensor gets a copy under each name, so any loader finds it."""
    if "__metadata__" in table.names():
        raise CheckpointError("safetensors cannot hold a tensor named '__metadata__'")
    named = [(name, table.tensors[table.ties.get(name, name)]) for name in table.names()]
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts = []
    end = 0
    for name, entry in sorted(named, key=lambda item: -BITS[item[1].dtype]):  # widest first keeps all aligned
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.size]}
        starts.append((entry, end))
        end += entry.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file = RawFile.create(path, 0o666)
    file.write(0, len(text).to_bytes(8, "little") + text)
    places: _Places = {}
    for entry, start in starts:
        places.setdefault(entry, []).append((file, 8 + len(text) + start))
    return places
