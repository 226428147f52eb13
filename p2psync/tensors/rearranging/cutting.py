"""The view of a live tensor, or of one rank's shard of it, that holds a piece of a stored tensor."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from p2psync.codec.dtypes import Array
from p2psync.errors import UsageError
from p2psync.tensors.rearranging.name_map import BoxPair, Shape
from p2psync.tensors.sharding.regions import Region, ranges_of


class PieceView(NamedTuple):
    """Where a piece lies in some memory, with its axes in the stored tensor's order. It holds no tensor."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int  # in elements, from the first of the tensor that it is a view of
    region: Region  # what it holds of the stored tensor. It is empty if the piece is all on other ranks

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided(self.shape, self.strides, tensor.storage_offset() + self.offset)


@lru_cache(8192)  # a model's layers repeat the same boxes
def view_for(boxes: BoxPair, stored_shape: Shape, held: Region, strides: tuple[int, ...]) -> PieceView:
    """`held` is the part of the live tensor that the memory has, and `strides` are that memory's."""
    places = []  # for each live axis, those in the box's range that are held
    in_memory = []  # and their indices in the memory
    for axis, run in enumerate(boxes.live):
        _, own, local = np.intersect1d(np.arange(run.start, run.stop, run.step), held.indices(axis), True, True)
        places.append(own)
        in_memory.append(local)
    if not all(map(len, places)):
        rank = len(stored_shape)
        return PieceView((0,) * rank, (1,) * rank, 0, Region(stored_shape, held.itemsize, ((),) * rank))

    slices = list(map(as_slice, in_memory))
    ranges = []
    view_strides = []
    for run, live_axis in zip(boxes.stored, boxes.axes, strict=True):
        own = np.zeros(1, np.int64) if live_axis is None else places[live_axis]
        ranges.append(ranges_of(run.start + own * run.step))
        view_strides.append(1 if live_axis is None else strides[live_axis] * slices[live_axis].step)
    region = Region(stored_shape, held.itemsize, tuple(ranges))
    offset = sum(each.start * stride for each, stride in zip(slices, strides, strict=True))
    return PieceView(region.local_shape, tuple(view_strides), offset, region)


def as_slice(indices: Array) -> slice:
    """Returns the slice that picks these ascending indices, of which there must be some."""
    steps = np.unique(np.diff(indices))
    if len(steps) > 1:
        raise UsageError(
            "this model's checkpoints interleave tensors along an axis that is sharded twice: "
            "shard it with FSDP2 or with tensor parallelism, and not with both"
        )
    return slice(int(indices[0]), int(indices[-1]) + 1, int(steps[0]) if len(steps) else 1)
