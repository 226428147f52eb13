"""Reading safetensors checkpoints a segment at a time, with no torch and in little memory."""

import json
import math
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec

from p2psync.codec.dtypes import BITS, Array, as_bytes
from p2psync.codec.packing import Count
from p2psync.codec.table import FILE, Entry, Table
from p2psync.errors import CheckpointError, FormatError
from p2psync.store.files import RawFile

# Named one by one: a training folder also holds logs, optimizer state and scripts that should not travel.
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "*processor_config.json",
    "*quant*config.json",
    "tokenizer*.json",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab*.json",
    "vocab*.txt",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
)

TORCH_SUFFIXES = (".pt", ".pth", ".bin")

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_SHARD_NAME = re.compile(r"-[0-9]+-of-([0-9]+)\.safetensors$")
_WEIGHT_NAMES = ("model.safetensors", "adapter_model.safetensors")
_TORCH_WEIGHT_NAMES = ("pytorch_model.bin", "adapter_model.bin")


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def weight_files(path: Path) -> list[Path]:
    """The files of a checkpoint that hold tensors. A folder's safetensors are preferred to its torch files."""
    if not path.is_dir():
        if not path.exists():
            raise CheckpointError(f"there is no checkpoint at {path}")
        return [path]
    for name in (*_WEIGHT_NAMES, *_TORCH_WEIGHT_NAMES):
        if os.path.lexists(path / name):
            return [path / name]
        if (index := path / f"{name}.index.json").exists():
            return _shards(index)
    loose = sorted(path.glob("*.safetensors"))
    if len(loose) == 1 and (numbers := _SHARD_NAME.search(loose[0].name)) and int(numbers[1]) > 1:
        raise CheckpointError(f"{path} is incomplete: it has one of {int(numbers[1])} shards, and no index")
    if len(loose) != 1:
        found = f"{len(loose)} safetensors files and no index that ties them together" if loose else "no weights"
        raise CheckpointError(f"{path} is not a checkpoint: it has {found}")
    return loose


def side_files(folder: Path) -> dict[str, bytes]:
    try:
        paths = {path.name: path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")}
        has_code = "config.json" in paths and b'"auto_map"' in paths["config.json"].read_bytes()
        patterns = (*SIDE_FILES, "*.py") if has_code else SIDE_FILES
        chosen = [name for name in paths if any(fnmatchcase(name, pattern) for pattern in patterns)]
        return {name: paths[name].read_bytes() for name in chosen}
    except OSError as error:
        raise CheckpointError(f"{error.filename} cannot be read: {error.strerror}") from error


def file_entry(name: str, content: bytes) -> Entry:
    return Entry(name, FILE, (len(content),))


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a git-lfs pointer, not the weights: run 'git lfs pull' there")


class Checkpoint:
    """A safetensors file, or a folder of them with its side files."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[Entry, tuple[RawFile, int]] = {}
        self._files = side_files(path) if path.is_dir() else {}
        entries = [file_entry(name, content) for name, content in self._files.items()]
        for shard in weight_files(path):
            entries += self._open(shard)
        try:
            self.table = Table(entries)
        except FormatError as error:
            raise CheckpointError(f"{path} cannot be used: {error}") from error

    def read(self, index: int) -> Array:
        entry, start, size, *_ = self.table.segments[index]
        if entry.is_file:
            return as_bytes(self._files[entry.name])[start : start + size]
        file, offset = self._places[entry]
        try:
            return file.read_array(offset + start, size)
        except (OSError, EOFError) as error:
            raise CheckpointError(f"{self._path} changed or failed while it was being read: {error}") from error

    def _open(self, path: Path) -> list[Entry]:
        try:
            file = RawFile.open(path)
            start, size = file.read(0, 64), file.size
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
        refuse_lfs_pointer(path, start)
        header_bytes = int.from_bytes(start[:8], "little")
        if len(start) > 8 and (start[8:9] != b"{" or header_bytes > _MAX_HEADER_BYTES):
            raise CheckpointError(f"{path} is not a safetensors file")
        if len(start) <= 8 or size < 8 + header_bytes:
            raise CheckpointError(f"{path} is truncated: it ends inside its header")
        header = _parse_header(path, file.read(8, header_bytes))
        entries, end = [], 0
        for name, described in sorted(header.items(), key=lambda item: item[1].data_offsets):
            if described.dtype not in BITS:
                raise CheckpointError(f"{path} has a tensor {name!r} of the unknown dtype {described.dtype!r}")
            entry = Entry(name, described.dtype, described.shape)
            if described.data_offsets != (end, end + entry.size) or math.prod(entry.shape) >= 1 << 63:
                raise CheckpointError(f"{path} is damaged: the offsets of {name!r} do not fit its shape")
            self._places[entry] = (file, 8 + header_bytes + end)
            entries.append(entry)
            end += entry.size
        if size != (expected := 8 + header_bytes + end):
            fault = "truncated" if size < expected else "damaged"
            raise CheckpointError(f"{path} is {fault}: it has {size:,} bytes, and its header describes {expected:,}")
        return entries


def _parse_header(path: Path, text: bytes) -> dict[str, _HeaderEntry]:
    try:
        header = msgspec.json.decode(text, type=dict[str, Any])
        header.pop("__metadata__", None)
        return msgspec.convert(header, dict[str, _HeaderEntry])
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{path} is damaged: its header cannot be read ({error})") from error


def _shards(index: Path) -> list[Path]:
    try:
        shards = [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is damaged: it does not map tensors to shards") from error
    for shard in shards:
        if not shard.exists():
            raise CheckpointError(f"the shard {shard} is missing: {index.name} names it")
    if not shards:
        raise CheckpointError(f"{index} is damaged: it names no shards")
    return shards
