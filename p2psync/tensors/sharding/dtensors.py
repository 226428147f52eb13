"""Finding which part of a DTensor this rank holds. Nothing here communicates."""

import math
import operator
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from p2psync.codec.dtypes import Array
from p2psync.codec.table import Entry
from p2psync.errors import UsageError
from p2psync.tensors import views
from p2psync.tensors.sharding.regions import Region, ranges_of
from p2psync.tensors.sharding.slices import Slice


class LocalShard(NamedTuple):
    """This rank's part of a tensor, and where it lies in the whole. It may stand in for a DTensor."""

    local: torch.Tensor  # detached
    entry: Entry  # of the whole tensor
    region: Region
    identity: Hashable  # equal for tied tensors, even on a rank whose shard is empty and so has no address
    parts: int  # among how many ranks the memory is divided. All ranks agree on it

    def cast_to(self, dtype: torch.dtype) -> "LocalShard":
        """Returns the shard with the entry and the region that it will have once `local` has been cast."""
        entry = replace(self.entry, dtype=views.code_of(dtype))
        return self._replace(entry=entry, region=replace(self.region, itemsize=dtype.itemsize))


class _Cut(NamedTuple):
    """One placement: it splits an axis into stripes, and keeps chunk `number` of `chunks` from each."""

    axis: int
    stripes: int  # 1, except for a strided shard
    chunks: int
    number: int


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and whoever has a DTensor has done that
    return module is not None and isinstance(tensor, module.DTensor)


def is_sharded(value: object) -> bool:
    return isinstance(value, LocalShard | Slice) or is_dtensor(value)


def sharded_numbers(values: Sequence[object]) -> list[int]:
    """Returns the indices of DTensors and shards. One value of each type is looked at, since there may be very many."""
    examples = dict(zip(map(type, values), values, strict=True))
    kinds = {kind for kind, example in examples.items() if is_sharded(example)}
    return [number for number, value in enumerate(values) if type(value) in kinds] if kinds else []


def local_of(value: Any) -> torch.Tensor:
    """Returns what this rank holds of a tensor, a DTensor or a shard."""
    if isinstance(value, LocalShard):
        return value.local
    if isinstance(value, Slice):
        return value.tensor.detach() if isinstance(value.tensor, torch.Tensor) else value.tensor
    local: torch.Tensor = value._local_tensor if is_dtensor(value) else value
    return local.detach()


def whole_entry(name: str, value: Any) -> Entry:
    """Returns the entry of a tensor, or of the whole of a sharded one. Raises if it cannot travel."""
    return shard_of(name, value).entry if is_sharded(value) else views.entry_for(name, value)


def shard_of(name: str, tensor: Any) -> LocalShard:
    """Returns this rank's shard of a DTensor. One that is a shard already only takes the name."""
    if isinstance(tensor, LocalShard):
        return tensor if tensor.entry.name == name else tensor._replace(entry=replace(tensor.entry, name=name))
    if isinstance(tensor, Slice):
        return _shard_of_slice(name, tensor)
    return shard_on_mesh(
        name, tensor._local_tensor.detach(), tuple(tensor.shape), tensor.device_mesh, tensor.placements
    )


def shard_on_mesh(name: str, local: torch.Tensor, shape: tuple[int, ...], mesh: Any, placements: Any) -> LocalShard:
    """Returns the shard that a DTensor with these properties has on this rank."""
    own = views.entry_for(name, local)
    entry = Entry(name, own.dtype, views.stored_shape(own.dtype, shape))
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise UsageError(f"{name!r} is on a device mesh that this rank is not in")
    cuts = []
    for placement, count, number in zip(placements, mesh.shape, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            stripes = int(getattr(placement, "split_factor", 1))
            cuts.append(_Cut(placement.dim % len(shape), stripes, count, number))
        elif not placement.is_replicate():
            raise UsageError(f"{name!r} is placed as {placement!r}: redistribute it to Shard or Replicate first")
    region = _region(shape, local.itemsize, tuple(cuts))
    if region.local_shape != tuple(local.shape) and (region.size or local.numel()):
        found = f"a shard of shape {list(local.shape)}, where its placements give {list(region.local_shape)}"
        raise UsageError(f"{name!r} has {found}: shards must be cut as torch.chunk cuts them")
    memory: Hashable = views.identity_of(local)
    if entry.size and not local.numel():
        memory = local.untyped_storage()._cdata, local.storage_offset()
    return LocalShard(local, entry, region, (memory, region), math.prod(cut.chunks for cut in cuts))


def _shard_of_slice(name: str, part: Slice) -> LocalShard:
    own = views.entry_for(name, part.tensor)
    local = part.tensor.detach()
    try:
        shape = tuple(map(operator.index, part.shape))
        starts = tuple(map(operator.index, part.offset))
    except TypeError:
        raise UsageError(f"the Slice of {name!r} needs a whole number for each axis, in its shape and offset") from None
    fits = len(shape) == len(starts) == local.dim()
    if not fits or not all(0 <= at <= size - held for at, held, size in zip(starts, local.shape, shape, strict=True)):
        where = f"{list(local.shape)} at offset {list(starts)}"
        raise UsageError(f"the Slice of {name!r} is {where}, which does not lie in a tensor of shape {list(shape)}")
    ranges = tuple(((start, start + held),) if held else () for start, held in zip(starts, local.shape, strict=True))
    region = Region(shape, local.itemsize, ranges)
    identity = (views.identity_of(local), region) if local.numel() else name
    return LocalShard(local, Entry(name, own.dtype, views.stored_shape(own.dtype, shape)), region, identity, 1)


def copy_of(name: str, value: Any) -> Any:
    """Returns a tensor, a DTensor or a shard with memory of its own."""
    if isinstance(value, LocalShard | Slice):
        shard = shard_of(name, value)
        return shard._replace(local=shard.local.clone(), identity=object())
    return value.detach().clone()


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
    ranges = (ranges_of(held[axis]) if axis in held else ((0, size),) for axis, size in enumerate(shape))
    return Region(shape, itemsize, tuple(ranges))


def _chunk(indices: Array, count: int, number: int) -> Array:
    """Cuts as `torch.chunk` does, so the last chunks may be short or empty."""
    size = -(-len(indices) // count)
    return indices[number * size : (number + 1) * size]
