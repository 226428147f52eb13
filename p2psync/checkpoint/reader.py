"""Reading safetensors checkpoints a segment at a time, with no torch and in little memory."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from p2psync.checkpoint.file_access import reading, refuse_lfs_pointer
from p2psync.checkpoint.side_files import side_files
from p2psync.checkpoint.tensor_names import checkpoint_renames
from p2psync.checkpoint.ties import HEAD, find_ties
from p2psync.checkpoint.trainer_layouts import model_folder
from p2psync.checkpoint.weight_files import weight_files
from p2psync.codec.dtypes import BITS, Array, as_bytes
from p2psync.codec.limits import MAX_RANK
from p2psync.codec.packing import Count
from p2psync.codec.table import FILE, Entry, Table
from p2psync.errors import CheckpointError, FormatError
from p2psync.system.files import RawFile

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class _HeaderEntry(msgspec.Struct):
    """One tensor in a safetensors header."""

    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_RANK)]
    data_offsets: tuple[Count, Count]


class SavedTensor(NamedTuple):
    """A tensor under the name that its file gives it. `read` takes a start and a size in bytes."""

    entry: Entry
    read: Callable[[int, int], Array]


class CheckpointShard(NamedTuple):
    """The tensors in one file of weights."""

    tensors: list[SavedTensor]
    ties: dict[str, str]  # for names that the file left out


class WeightFile:
    """An open file of weights. Each read checks that it is unchanged, or a save could mix two steps."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self.raw = RawFile.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a pipe would wait for its writer
            self._stamp = self._take_stamp()
            self.start = self.raw.read(0, 64)
        refuse_lfs_pointer(path, self.start)

    def read(self, offset: int, start: int, size: int) -> Array:
        """Read `size` bytes from `start` of the tensor at `offset`, as a read-only uint8 array."""
        with reading(self.path):
            content = self.raw.read(offset + start, size)
        self.check_unchanged(len(content) == size)
        return as_bytes(content)

    def check_unchanged(self, is_whole: bool = True) -> None:
        with reading(self.path):
            if not is_whole or self._take_stamp() != self._stamp:
                raise CheckpointError(f"{self.path} changed while it was being read")

    def _take_stamp(self) -> tuple[int, int]:
        found = os.fstat(self.raw.descriptor)
        return found.st_size, found.st_mtime_ns


def file_entry(name: str, content: bytes) -> Entry:
    return Entry(name, FILE, (len(content),))


def open_safetensors(file: WeightFile) -> CheckpointShard:
    """Check a safetensors file's header against its size, and list its tensors."""
    path = file.path
    start = file.start
    size = file.raw.size
    header_bytes = int.from_bytes(start[:8], "little")
    if len(start) > 8 and (start[8:9] != b"{" or header_bytes > _MAX_HEADER_BYTES):
        raise CheckpointError(f"{path} is not a safetensors file")
    if len(start) <= 8 or size < 8 + header_bytes:
        raise CheckpointError(f"{path} is truncated: it ends inside its header")
    header, ties = _parse_header(path, file.read(8, 0, header_bytes).data)
    tensors = []
    end = 0
    for name, described in sorted(header.items(), key=lambda item: item[1].data_offsets):
        if described.dtype not in BITS:
            raise CheckpointError(f"{path} has a tensor {name!r} of the unknown dtype {described.dtype!r}")
        entry = Entry(name, described.dtype, described.shape)
        if described.data_offsets != (end, end + entry.size):
            raise CheckpointError(f"{path} is damaged: the offsets of {name!r} do not fit its shape")
        tensors.append(SavedTensor(entry, partial(file.read, 8 + header_bytes + end)))
        end += entry.size
    expected = 8 + header_bytes + end
    if size != expected:
        fault = "truncated" if size < expected else "damaged"
        raise CheckpointError(f"{path} is {fault}: it has {size:,} bytes, and its header describes {expected:,}")
    return CheckpointShard(tensors, ties)


class Checkpoint:
    """A file of weights, or a folder of them with its side files, as a `Source` of segments.

    It holds the files open, and any thread may read. Its table does not depend on how it was saved. With `only`, it is
    those files of the folder alone, each with the tensors that an index promises.
    """

    def __init__(
        self,
        path: Path,
        open_shard: Callable[[WeightFile], CheckpointShard] = open_safetensors,
        only: Mapping[Path, Sequence[str]] | None = None,
    ) -> None:
        promised = only or weight_files(path)
        self.weight_files = list(promised)
        self._files: dict[str, bytes] = {}
        if path.is_dir() and only is None:
            self._files = side_files(model_folder(path)) or side_files(path)
        saved, stated = _open_shards(path, promised, open_shard)
        try:
            names = checkpoint_renames([*saved, *stated])
        except CheckpointError as error:
            raise CheckpointError(f"{path} cannot be used: {error}") from error
        self._tensors = {names[name]: tensor for name, tensor in saved.items()}
        stated = {names[alias]: names[name] for alias, name in stated.items()}
        ties = find_ties(self._entries(), self._read, stated)
        self._tensors |= {alias: self._tensors[name] for alias, name in stated.items()}
        stored = [entry for entry in self._entries() if entry.name not in ties]
        try:
            self.table = Table([*stored, *(file_entry(*file) for file in self._files.items())], ties)
        except FormatError as error:
            raise CheckpointError(f"{path} cannot be used: {error}") from error

    def read(self, index: int) -> Array:
        entry, start, size, *_ = self.table.segments[index]
        return self._read(entry, start, size)

    def _entries(self) -> list[Entry]:
        return [Entry(name, saved.entry.dtype, saved.entry.shape) for name, saved in self._tensors.items()]

    def _read(self, entry: Entry, start: int, size: int) -> Array:
        if entry.is_file:
            return as_bytes(self._files[entry.name])[start : start + size]
        return self._tensors[entry.name].read(start, size)


def _open_shards(
    path: Path, promised: Mapping[Path, Sequence[str]], open_shard: Callable[[WeightFile], CheckpointShard]
) -> tuple[dict[str, SavedTensor], dict[str, str]]:
    """Return every shard's tensors by name, and the ties that the shards state."""
    saved: dict[str, SavedTensor] = {}
    ties: dict[str, str] = {}
    for file in promised:
        shard = open_shard(WeightFile(file))
        ties |= shard.ties
        for tensor in shard.tensors:
            if saved.setdefault(tensor.entry.name, tensor) is not tensor:
                raise CheckpointError(f"{path} mixes two saves: {tensor.entry.name!r} is in more than one shard")
    for file, names in promised.items():
        for name in names:
            if name not in saved and name not in ties and name != HEAD:  # an index may list a head that is tied
                raise CheckpointError(f"{file} lacks {name!r}, which the index names: are they from different saves?")
    return saved, {alias: name for alias, name in ties.items() if alias not in saved}


def _parse_header(path: Path, text: memoryview) -> tuple[dict[str, _HeaderEntry], dict[str, str]]:
    """Return the tensors, and the ties that `safetensors.torch.save_model` notes in the metadata."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        notes = msgspec.json.decode(fields.pop("__metadata__", b"null"), type=dict[str, str] | None) or {}
        header = {name: msgspec.json.decode(field, type=_HeaderEntry) for name, field in fields.items()}
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{path} is damaged: its header cannot be read ({error})") from error
    return header, {alias: name for alias, name in notes.items() if name in header and alias != "format"}
