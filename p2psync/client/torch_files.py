"""Reading the weights in a .pt or .bin file, without running any code that it names."""

import re
import warnings
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from p2psync.client.live.tensors import TensorSource
from p2psync.codec.dtypes import Array
from p2psync.codec.table import Entry
from p2psync.errors import CheckpointError, FormatError, UsageError
from p2psync.store.checkpoint import Saved, Shard, WeightFile
from p2psync.store.folder import is_training_state

_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "module")
_MAX_WRAPPERS = 4
_REFUSED_TYPE = re.compile(r"GLOBAL ([\w.]{1,200})")


class _Ignored:
    """Takes the place of a setting or a metric, so that none of its real type's code runs on the file's bytes."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_STAND_INS = [
    type(name, (_Ignored,), {"__module__": module})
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


def open_torch(file: WeightFile) -> Shard:
    try:
        source = TensorSource(_unwrapped(_load_torch(file), file.path))
    except (UsageError, FormatError) as error:
        raise CheckpointError(f"{file.path} is not a state dict: {error}") from error

    def read(entry: Entry, start: int, size: int) -> Array:
        file.check_unchanged()  # the file is mapped, and to read past its end would kill the process
        content = source.whole(entry)[start : start + size].copy()
        file.check_unchanged()
        return content

    entries = {name: entry for name in source.table.names() if (entry := source.table.tensor(name))}
    return Shard([Saved(Entry(name, it.dtype, it.shape), partial(read, it)) for name, it in entries.items()], {})


def _load_torch(file: WeightFile) -> object:
    path, is_zip = file.path, file.start.startswith(b"PK")
    if len(file.start) < 2 or (is_zip and not zipfile.is_zipfile(path)):
        raise CheckpointError(f"{path} is truncated: its end is missing")
    try:
        with torch.serialization.safe_globals([*_STAND_INS]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # torch raises all kinds, with pages of advice to turn the safety off
        if refused := _REFUSED_TYPE.search(str(error)):
            raise CheckpointError(
                f"{path} holds objects other than tensors, and {refused[1]} is not loaded: save the state dict alone"
            ) from error
        fault = "damaged" if is_zip else "truncated or damaged"
        raise CheckpointError(f"{path} is {fault}, or holds objects other than tensors") from error


def _unwrapped(state: object, path: Path) -> Mapping[str, Any]:
    """The weights alone, from a dict that may also hold an optimizer's state."""
    for _ in range(_MAX_WRAPPERS):
        keys = [key for key in _WRAPPERS if isinstance(state, Mapping) and _may_hold_tensors(state.get(key))]
        if len(keys) > 1:
            raise UsageError(f"it has weights under both {keys[0]!r} and {keys[1]!r}. Save the right ones alone")
        if keys and isinstance(state, Mapping):
            others = [key for key, it in state.items() if isinstance(it, torch.Tensor) or _may_hold_tensors(it)]
            if left := [repr(key) for key in others if key != keys[0] and not is_training_state(str(key))]:
                warnings.warn(f"{path} has tensors outside {keys[0]!r}, left out: {', '.join(left)}", stacklevel=2)
            state = state[keys[0]]
    if not isinstance(state, Mapping):
        raise UsageError(f"it holds a {type(state).__name__}, and must map names to tensors")
    return state


def _may_hold_tensors(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    is_wrapper = any(isinstance(value.get(key), Mapping) for key in _WRAPPERS)
    return is_wrapper or any(isinstance(each, torch.Tensor) for each in value.values())
