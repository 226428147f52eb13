"""A second set of weights in a checkpoint's folder.

Saving into a used folder leaves the old format or sharding behind, and a loader would take the stale one in silence.
"""

import os
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from p2psync.checkpoint.cast_base import read_cast_counterpart
from p2psync.checkpoint.file_access import is_lfs_pointer, reading
from p2psync.checkpoint.file_names import (
    is_piece_of_something_else,
    is_provisional,
    may_hold_weights,
    model_name,
    shard_count,
    unsharded,
)
from p2psync.checkpoint.reader import Checkpoint, CheckpointShard, WeightFile
from p2psync.checkpoint.ties import HEAD
from p2psync.codec.dtypes import BITS
from p2psync.codec.table import Entry, Source, Table
from p2psync.errors import CheckpointError

_FSDP_COPY = "pytorch_model_fsdp.bin"  # Accelerate saves it beside the model, to resume from


def rivals_of(folder: Path, taken: Collection[Path]) -> list[list[Path]]:
    """List the files of each other save of the model whose files were `taken`."""
    model = model_name(min(taken).name)
    sets: dict[tuple[str, int | None], list[Path]] = {}
    for path in _other_weights(folder, taken):
        if is_provisional(path.name, folder.name) and not is_piece_of_something_else(path.name, model):
            sets.setdefault(("", None), []).append(path)
        elif model_name(path.name) == model:
            sets.setdefault((unsharded(path.name), shard_count(path.name)), []).append(path)
    return list(sets.values())


def check_other_weights(folder: Path, taken: Checkpoint, open_shard: Callable[[WeightFile], CheckpointShard]) -> None:
    """Raises if another save of the model differs, or is newer and not whole. Warns of other weights that are left."""
    left = [path for path in _other_weights(folder, taken.weight_files) if path.name != _FSDP_COPY]
    for files in rivals_of(folder, taken.weight_files):
        both = f"{folder} has both {_describe(taken.weight_files)} and {_describe(files)}"
        newer = files if _saved_at(files) > _saved_at(taken.weight_files) else taken.weight_files
        try:
            rival = Checkpoint(folder, open_shard, dict.fromkeys(files, ()))
            difference = _difference(taken, rival, is_as_in_memory=files[0].name == _FSDP_COPY)
            if difference is None:
                _check_whole(files, folder)
        except CheckpointError as error:
            if newer is files:
                raise CheckpointError(f"{both}, which is newer, but {error}. Finish that save, or remove it") from error
            continue
        if difference is not None:
            raise CheckpointError(
                f"{both}, which differ {difference}. {min(newer).name} is newer: remove the stale set"
            )
        left = [path for path in left if path not in files]
    if left:
        names = ", ".join(repr(path.name) for path in left)
        warnings.warn(f"{folder} has other weights, which are left out: {names}", stacklevel=2)


def _other_weights(folder: Path, taken: Collection[Path]) -> list[Path]:
    """List the files of weights that were not taken. A clone may have mere git-lfs pointers for those formats."""
    with reading(folder):
        others = [path for path in sorted(folder.iterdir()) if may_hold_weights(path.name) and path not in taken]
    return [path for path in others if os.path.isfile(path) and not is_lfs_pointer(path)]


def _check_whole(files: list[Path], folder: Path) -> None:
    if is_provisional(files[0].name, folder.name):
        raise CheckpointError("its name marks it as unfinished")
    if len(files) < (count := shard_count(files[0].name) or 1):
        raise CheckpointError(f"it has only {len(files)} of {count} shards")


def _difference(taken: Source, rival: Source, is_as_in_memory: bool) -> str | None:
    """Say how two saves differ, or return None if they hold the same weights.

    Formats differ harmlessly in their dtype, in buffers, in some names, and in whether a tied tensor is saved twice. In
    memory, Transformers may hold every tensor under another name or in another shape than it saves.
    """
    shared = [name for name in rival.table.names() if taken.table.tensor(name)]
    for name in shared:
        own = taken.table.tensor(name)
        other = rival.table.tensor(name)
        assert own and other
        is_same = _have_same_values(taken, own, rival, other) if own.shape == other.shape else is_as_in_memory
        if not is_same:
            return f"in {name!r}"
    if is_as_in_memory:
        return None
    if not shared:
        return "in the name of every tensor"
    added = _weights_only_in(rival.table, taken.table)
    if added and not _weights_only_in(taken.table, rival.table):
        return f"in that only one has {added[0]!r}"
    return None


def _weights_only_in(table: Table, other: Table) -> list[str]:
    weights = [name for name in table.tensors if name.endswith(".weight") and name != HEAD]
    return [name for name in weights if not any(map(other.tensor, table.names_of(name)))]


def _have_same_values(first: Source, in_first: Entry, second: Source, in_second: Entry) -> bool:
    if BITS[in_first.dtype] > BITS[in_second.dtype]:
        return _is_cast_from(second, in_second, first, in_first)
    if _is_cast_from(first, in_first, second, in_second):
        return True
    # Of bf16 and fp16, either may have been made from the other.
    is_as_wide = BITS[in_first.dtype] == BITS[in_second.dtype] and in_first.dtype != in_second.dtype
    return is_as_wide and _is_cast_from(second, in_second, first, in_first)


def _is_cast_from(narrow: Source, in_narrow: Entry, wide: Source, in_wide: Entry) -> bool:
    wanted = Entry(in_wide.name, in_narrow.dtype, in_narrow.shape)  # a tied tensor may be stored under another name
    for index in narrow.table.spans[in_narrow]:
        cast = read_cast_counterpart(wide, narrow.table.segments[index]._replace(entry=wanted))
        if cast is None or not np.array_equal(cast, narrow.read(index)):
            return False
    return True


def _saved_at(files: Collection[Path]) -> int:
    with reading(min(files)):
        return max(file.stat().st_mtime_ns for file in files)


def _describe(files: Collection[Path]) -> str:
    return min(files).name + (f" (one of {len(files)} files)" if len(files) > 1 else "")
