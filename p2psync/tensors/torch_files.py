"""Reading the weights in a .pt or .bin file, without running any code that it names."""

import os
import re
import struct
import sys
import warnings
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from p2psync.checkpoint.file_access import reading
from p2psync.checkpoint.file_names import STATE_KEYS, is_training_state
from p2psync.checkpoint.reader import CheckpointShard, SavedTensor, WeightFile
from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Entry
from p2psync.errors import CheckpointError, FormatError, UsageError
from p2psync.tensors.tensor_source import TensorSource
from p2psync.tensors.views import entry_for, is_plain

_MAX_NESTING = 4
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and the padding that follow it
_REFUSED_TYPE = re.compile(r"GLOBAL ([\w.]{1,200})")


class _StandIn:
    """Takes the place of a setting or a metric, so that none of its real type's code runs on the file's bytes."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_STAND_INS = [
    type(name, (_StandIn,), {"__module__": module})
    for modules, names in [
        ("argparse", "Namespace"),
        ("types", "SimpleNamespace"),
        ("datetime", "date datetime timedelta timezone"),
        ("pathlib pathlib._local", "PosixPath PurePosixPath WindowsPath"),
        ("numpy", "dtype ndarray"),
        ("numpy.core.multiarray numpy._core.multiarray", "scalar _reconstruct"),
    ]
    for module in modules.split()
    for name in names.split()
]


def open_torch(file: WeightFile) -> CheckpointShard:
    """Opens a .pt or .bin file, whose tensors can then be read by segment.

    torch maps the file, which tells where each tensor lies. The bytes are then read from the file itself, since to
    touch the map after someone has truncated the file would end the process with SIGBUS.
    """
    state, base = _load_torch(file)
    try:
        tensors = _unwrapped(state, file.path)
        source = TensorSource(tensors if base is None else _with_views_read(tensors, file, base))
    except (UsageError, FormatError) as error:
        raise CheckpointError(f"{file.path} is not a state dict: {error}") from error
    file.check_unchanged()

    def read(entry: Entry, start: int, size: int) -> Array:
        tensor = source.tensors[entry.name]
        if base is not None and is_plain(tensor):
            return file.read(tensor.data_ptr() - base, start, size)
        file.check_unchanged()  # or shards of two saves could be mixed
        return source.whole(entry)[start : start + size]

    entries = {name: entry for name in source.table.names() if (entry := source.table.tensor(name))}
    return CheckpointShard(
        [SavedTensor(Entry(name, it.dtype, it.shape), partial(read, it)) for name, it in entries.items()], {}
    )


def _with_views_read(tensors: Mapping[str, Any], file: WeightFile, base: int) -> dict[str, Any]:
    """Gives each transposed tensor, or other view, a storage outside the map, since torch must put it in order."""
    result = dict(tensors)
    storages: dict[int, torch.UntypedStorage] = {}  # by address, so that tied tensors stay tied
    for name, tensor in tensors.items():
        entry_for(name, tensor)
        if is_plain(tensor):
            continue
        mapped = tensor.untyped_storage()
        address = mapped.data_ptr()
        if address not in storages:
            storages[address] = _read_storage(file, address - base, mapped.nbytes())
        result[name] = tensor.detach().set_(storages[address], tensor.storage_offset(), tensor.shape, tensor.stride())
    return result


def _read_storage(file: WeightFile, offset: int, size: int) -> torch.UntypedStorage:
    content = torch.empty(size, dtype=torch.uint8, device="cpu")
    for start in range(0, size, SEGMENT_BYTES):
        content.numpy()[start : start + SEGMENT_BYTES] = file.read(offset, start, min(SEGMENT_BYTES, size - start))
    return content.untyped_storage()


def _load_torch(file: WeightFile) -> tuple[object, int | None]:
    """Returns what the file holds, and the address at which it is mapped, or None if it was read into memory."""
    path = file.path
    is_zip = file.start.startswith(b"PK")
    if len(file.start) < 2 or (is_zip and not zipfile.is_zipfile(path)):
        raise CheckpointError(f"{path} is truncated: its end is missing")
    try:
        with torch.serialization.safe_globals([*_STAND_INS]):
            mapped = _load_mapped(file) if is_zip else None
            loaded = mapped or (torch.load(path, map_location="cpu", weights_only=True, mmap=False), None)
    except Exception as error:  # torch raises all kinds, with pages of advice to turn the safety off
        if refused := _REFUSED_TYPE.search(str(error)):
            raise CheckpointError(
                f"{path} holds objects other than tensors, and {refused[1]} is not loaded: save the state dict alone"
            ) from error
        fault = "damaged" if is_zip else "truncated or damaged"
        raise CheckpointError(f"{path} is {fault}, or holds objects other than tensors") from error
    with reading(path):  # torch opened it by name, and a save may have put another file there
        file.check_unchanged(os.path.samestat(path.stat(), os.fstat(file.raw.descriptor)))
    return loaded


def _load_mapped(file: WeightFile) -> tuple[object, int] | None:
    """Returns the same as `_load_torch`, or None unless each storage lies in the file just as it is used."""
    offsets = _storage_offsets(file)
    if not offsets:
        return None
    storages: list[torch.UntypedStorage] = []

    def note(storage: Any, _: str) -> Any:
        storages.append(storage)
        return storage

    try:
        state = torch.load(file.path, map_location=note, weights_only=True, mmap=True)
    except RuntimeError:  # tensors of some devices, like XLA's, cannot be placed by a function
        return None
    addresses = sorted({storage.data_ptr() for storage in storages if storage.nbytes()})
    base = min(addresses, default=0) - offsets[0]
    return (state, base) if addresses == [base + offset for offset in offsets] else None


def _storage_offsets(file: WeightFile) -> list[int]:
    """Returns where each storage starts, in order, or nothing if they are compressed or in the other byte order."""
    offsets = []
    with zipfile.ZipFile(file.path) as archive:
        for record in archive.infolist():
            name = record.filename.partition("/")[2]
            if name == "byteorder" and archive.read(record) != sys.byteorder.encode():
                return []
            if name.startswith("data/") and record.file_size:
                if record.compress_type != zipfile.ZIP_STORED:
                    return []
                header = file.raw.read(record.header_offset, _ZIP_HEADER.size)
                offsets.append(record.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(header)))
    return sorted(offsets)


def _unwrapped(state: object, path: Path) -> Mapping[str, Any]:
    """Returns the weights alone, from a dict that may also hold an optimizer's state."""
    for _ in range(_MAX_NESTING):
        if not isinstance(state, Mapping):
            break
        keys = [key for key in STATE_KEYS if _may_hold_tensors(state.get(key))]
        if not keys:
            break
        if len(keys) > 1:
            raise UsageError(f"it has weights under both {keys[0]!r} and {keys[1]!r}. Save the right ones alone")
        with_tensors = [key for key, it in state.items() if isinstance(it, torch.Tensor) or _may_hold_tensors(it)]
        left_out = [repr(key) for key in with_tensors if key != keys[0] and not is_training_state(str(key))]
        if left_out:
            warnings.warn(f"{path} has tensors outside {keys[0]!r}, left out: {', '.join(left_out)}", stacklevel=2)
        state = state[keys[0]]
    if not isinstance(state, Mapping):
        raise UsageError(f"it holds a {type(state).__name__}, and must map names to tensors")
    return state


def _may_hold_tensors(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    is_wrapper = any(isinstance(value.get(key), Mapping) for key in STATE_KEYS)
    return is_wrapper or any(isinstance(each, torch.Tensor) for each in value.values())
