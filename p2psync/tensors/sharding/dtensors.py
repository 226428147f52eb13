"""Finding which part of a DTensor this rank holds. Nothing here communicates."""

import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from p2psync.codec.dtypes import Array
from p2psync.codec.table import Entry
from p2psync.errors import UsageError
from p2psync.tensors import views
from p2psync.tensors.sharding.regions import Region


class LocalShard(NamedTuple):
    """This rank's part of a DTensor, and where it lies in the whole."""

    local: torch.Tensor  # detached, in the DTensor's own memory
    entry: Entry  # of the whole tensor
    region: Region

    @property
    def identity(self) -> Hashable:
        """A key that is equal for tied tensors, even on a rank whose shard is empty and so has no address."""
        if self.local.numel() or not self.entry.size:
            return views.identity_of(self.local), self.region
        return self.local.untyped_storage()._cdata, self.local.storage_offset(), self.region


class _Cut(NamedTuple):
    """One placement: it splits an axis into stripes, and keeps chunk `number` of `chunks` from each."""

    axis: int
    stripes: int  # 1, except for a strided shard
    chunks: int
    number: int


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and whoever has a DTensor has done that
    return module is not None and isinstance(tensor, module.DTensor)


def dtensor_numbers(values: Sequence[object]) -> list[int]:
    """Returns the indices of the DTensors. Only one value of each type is looked at, since there may be very many."""
    examples = dict(zip(map(type, values), values, strict=True))
    kinds = {kind for kind, example in examples.items() if is_dtensor(example)}
    return [number for number, value in enumerate(values) if type(value) in kinds] if kinds else []


def shard_of(name: str, tensor: Any, dtype: torch.dtype | None = None) -> LocalShard:
    """Returns this rank's shard of a DTensor. The entry and the region are for `dtype`, if it is to be cast."""
    local = tensor._local_tensor.detach()
    shape = tuple(tensor.shape)
    mesh = tensor.device_mesh
    own = views.entry_for(name, local, dtype)
    entry = Entry(name, own.dtype, views.stored_shape(own.dtype, shape))
    itemsize = (dtype or local.dtype).itemsize
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise UsageError(f"{name!r} is on a device mesh that this rank is not in")
    cuts = []
    for placement, count, number in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            stripes = int(getattr(placement, "split_factor", 1))
            cuts.append(_Cut(placement.dim % len(shape), stripes, count, number))
        elif not placement.is_replicate():
            raise UsageError(f"{name!r} is placed as {placement!r}: redistribute it to Shard or Replicate first")
    region = _region(shape, itemsize, tuple(cuts))
    if region.local_shape != tuple(local.shape) and (region.size or local.numel()):
        found = f"a shard of shape {list(local.shape)}, where its placements give {list(region.local_shape)}"
        raise UsageError(f"{name!r} has {found}: shards must be cut as torch.chunk cuts them")
    return LocalShard(local, entry, region)


def ranks_holding(live: Mapping[str, Any]) -> list[int]:
    """Returns the ranks in the meshes of these tensors, if this rank is one of them."""
    meshes = {tensor.device_mesh for tensor in live.values() if is_dtensor(tensor)}
    ranks = {rank for mesh in meshes if mesh.get_coordinate() is not None for rank in mesh.mesh.flatten().tolist()}
    return sorted(ranks)


def split(live: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, LocalShard]]:
    """Returns what this rank holds of each tensor, and the shards of those that it does not hold whole."""
    shards = {name: shard_of(name, tensor) for name, tensor in live.items() if is_dtensor(tensor)}
    own = {name: shards[name].local if name in shards else tensor for name, tensor in live.items()}
    return own, {name: shard for name, shard in shards.items() if not shard.region.is_whole}


@contextmanager
def passing_on_changes(live: Mapping[str, Any]) -> Iterator[None]:
    """Marks each DTensor as changed if the block writes to its shard, since each has a `_version` of its own."""
    wrappers = [each for each in live.values() if is_dtensor(each) and not each._local_tensor.is_inference()]
    versions = [each._local_tensor._version for each in wrappers]
    try:
        yield
    finally:
        pairs = zip(wrappers, versions, strict=True)
        views.mark_changed(*(each for each, version in pairs if each._local_tensor._version != version))


@lru_cache(1024)
def _region(shape: tuple[int, ...], itemsize: int, cuts: tuple[_Cut, ...]) -> Region:
    """Returns what is left of a tensor after the cuts, in their order."""
    held: dict[int, Array] = {}
    for axis, stripes, count, number in cuts:
        indices = held.get(axis, np.arange(shape[axis]))
        held[axis] = np.concatenate([_chunk(_chunk(indices, stripes, each), count, number) for each in range(stripes)])
    ranges = (_ranges(held[axis]) if axis in held else ((0, size),) for axis, size in enumerate(shape))
    return Region(shape, itemsize, tuple(ranges))


def _chunk(indices: Array, count: int, number: int) -> Array:
    """Cuts as `torch.chunk` does, so the last chunks may be short or empty."""
    size = -(-len(indices) // count)
    return indices[number * size : (number + 1) * size]


def _ranges(indices: Array) -> tuple[tuple[int, int], ...]:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))
