"""Writing a version's tensors into parts of an engine's parameters, which may fuse, shard or transpose them.

Unlike a `BatchWriter`, this never stages or reads back a parameter. So its cost follows the change, whatever the
strides. Threads on the host work out where each change lands, and the device gets one operation for each few MiB.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch

from p2psync.codec.dtypes import LANE_TYPES, Array, ByteArray
from p2psync.codec.rows import COUNT, ChangeRows, cut_into_batches
from p2psync.tensors import device
from p2psync.tensors.boxes import boxes
from p2psync.tensors.writing import gathering
from p2psync.tensors.writing.staging import Load, Stager, aligned, load_bytes

_INT32_LIMIT = 1 << 31


class SparseChanges(NamedTuple):
    """One version's changes to some segments of a tensor. Their lanes are its elements, and none is named twice."""

    rows: ChangeRows
    starts: Array  # int64, in bytes: where each segment lies in the tensor
    sizes: Array  # and how long it is

    def select(self, chosen: Array | slice) -> "SparseChanges":
        return SparseChanges(*(column[chosen] for column in self))


class SliceWrite(Load, Protocol):
    """A few MiB for one part of a parameter. `write_slices` makes such writes."""

    @property
    def target(self) -> torch.Tensor: ...

    def write(self, load: torch.Tensor) -> None:
        """Queues the write, given what `fill` wrote as uint8 on the target's device."""


class SliceAxis(NamedTuple):
    """One axis of a `ParameterSlice`. Strides are in elements."""

    source_stride: int
    size: int
    target_stride: int


class ParameterSlice(NamedTuple):
    """A part of a parameter, and the part of the version's tensor, of the same shape, that it holds.

    All values are integers of the parameter's width, which keeps every NaN as it is. vLLM's `Placement` finds these.
    """

    target: torch.Tensor  # a view of the parameter, on its device
    source_offset: int  # in elements of the version's tensor, which is contiguous
    source_strides: tuple[int, ...]

    def holds(self, whole: torch.Tensor) -> bool:
        """Whether the target equals its part of the version's tensor. It waits for the device for each slab."""
        pairs = self._box_pairs(whole, device.SLAB_BYTES)
        return all(torch.equal(target, source.to(target.device)) for target, source in pairs)

    def copies(self, whole: torch.Tensor) -> list[SliceWrite]:
        """Returns the writes that fill this slice from the version's tensor, which is on the host."""
        return [_BoxCopy(target, source.numpy()) for target, source in self._box_pairs(whole, load_bytes())]

    def scatters(self, changes: SparseChanges) -> list[SliceWrite]:
        """Returns the writes of those changes that fall in this slice."""
        axes = self._axes()
        width = self.target.itemsize
        source_span = 1 + sum((axis.size - 1) * axis.source_stride for axis in axes)
        target_span = 1 + sum((axis.size - 1) * axis.target_stride for axis in axes)
        flat_target = self.target.as_strided([target_span], [1])
        changes = changes._replace(starts=changes.starts - self.source_offset * width)
        near = changes.select((changes.starts + changes.sizes > 0) & (changes.starts < source_span * width))
        batches = cut_into_batches(near.rows[:, COUNT] * (np.int64().itemsize + width), load_bytes())
        return [_SliceScatter(flat_target, axes, near.select(batch)) for batch in batches]

    def source_axes_interleave(self) -> bool:
        """Whether one axis steps inside the span of another, so that a scatter could not tell where an index lies."""
        span = 0
        for axis in reversed(self._axes()):
            if axis.source_stride <= span:
                return True
            span += (axis.size - 1) * axis.source_stride
        return False

    def _box_pairs(self, whole: torch.Tensor, most_bytes: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields views of the target, each with the view of the version's tensor that it should equal."""
        source = whole.as_strided(self.target.shape, self.source_strides, whole.storage_offset() + self.source_offset)
        count = self.target.numel()
        at_once = most_bytes // self.target.itemsize
        for first in range(0, count, at_once):
            stop = min(first + at_once, count)
            yield from zip(boxes(self.target, first, stop), boxes(source, first, stop), strict=True)

    def _axes(self) -> list[SliceAxis]:
        """Returns the axes of more than one element, from the outermost in the version's tensor.

        Two that step through both tensors as one would are joined.
        """
        axes = map(SliceAxis, self.source_strides, self.target.shape, self.target.stride())
        joined: list[SliceAxis] = []
        for axis in sorted((axis for axis in axes if axis.size > 1), reverse=True):
            reach = axis.size * axis.source_stride, axis.size * axis.target_stride
            if joined and (joined[-1].source_stride, joined[-1].target_stride) == reach:
                joined[-1] = axis._replace(size=joined[-1].size * axis.size)
            else:
                joined.append(axis)
        return joined


class _BoxCopy(NamedTuple):
    """A `SliceWrite` of all the elements of a view."""

    target: torch.Tensor
    source: Array  # of the same shape, on the host

    @property
    def size(self) -> int:
        return self.source.nbytes

    def fill(self, buffer: ByteArray) -> None:
        np.copyto(buffer.view(self.source.dtype).reshape(self.source.shape), self.source)

    def write(self, load: torch.Tensor) -> None:
        self.target.copy_(load.view(self.target.dtype).view(self.target.shape))


class _SliceScatter:
    """A `SliceWrite` of single elements. Its load has room for all its changes, of which the slice may hold only some.

    `target` is flat, and spans the slice. The changes' starts count from the slice's first element in their tensor.
    """

    def __init__(self, target: torch.Tensor, axes: list[SliceAxis], changes: SparseChanges) -> None:
        self.target = target
        self._axes = axes
        self._changes = changes
        self._lane_type = LANE_TYPES[target.itemsize]
        self._index_type = np.dtype(np.int32 if len(target) < _INT32_LIMIT else np.int64)
        self._capacity = int(changes.rows[:, COUNT].sum())
        self._held = 0  # how many of those `fill` found in the slice
        self._values_start = aligned(self._capacity * self._index_type.itemsize)
        self.size = self._values_start + self._capacity * target.itemsize

    def fill(self, buffer: ByteArray) -> None:
        indices = buffer[: self._values_start].view(self._index_type)
        value_bytes = buffer[self._values_start :]
        if self._needs_no_mapping():
            gathering.gather(*self._changes, indices, value_bytes)
            self._held = self._capacity
            return
        in_source = np.empty(self._capacity, np.int64)
        gathering.gather(*self._changes, in_source, value_bytes)
        is_inside, offsets = _locate(in_source, self._axes)
        self._held = int(np.count_nonzero(is_inside))
        values = value_bytes.view(self._lane_type)
        indices[: self._held] = offsets[is_inside]
        values[: self._held] = values[is_inside]

    def write(self, load: torch.Tensor) -> None:
        if self._held:
            index_type = torch.int32 if self._index_type == np.int32 else torch.int64
            indices = load[: self._values_start].view(index_type)[: self._held]
            values = load[self._values_start :].view(self.target.dtype)[: self._held]
            self.target.index_copy_(0, indices.long(), values)

    def _needs_no_mapping(self) -> bool:
        """Whether the slice is one run in both tensors, and holds all of these segments."""
        _, starts, sizes = self._changes
        is_one_run = all(axis.source_stride == axis.target_stride == 1 for axis in self._axes)
        return is_one_run and starts.min() >= 0 and (starts + sizes).max() <= self.target.nbytes


def _locate(indices: Array, axes: list[SliceAxis]) -> tuple[Array, Array]:
    """Returns which of these elements lie in a slice, and where in its target. Both count from its first element."""
    rest = indices
    offsets = np.zeros_like(indices)
    is_inside = rest >= 0
    for axis in axes:
        steps = rest // axis.source_stride
        is_inside &= steps < axis.size
        rest = rest - steps * axis.source_stride
        offsets += steps * axis.target_stride
    is_inside &= rest == 0
    return is_inside, offsets


def write_slices(writes: Iterable[SliceWrite], threads: int) -> None:
    """Makes the writes in order, and returns once they are done. It needs little more than a slab on each device."""
    by_device: dict[torch.device, list[SliceWrite]] = defaultdict(list)
    for write in writes:
        by_device[write.target.device].append(write)
    with device.needing_memory("apply a version"):
        for target, own in by_device.items():
            _write_on(target, own, threads)


def _write_on(target: torch.device, writes: list[SliceWrite], threads: int) -> None:
    with torch.inference_mode():  # the only mode in which both inference tensors and ordinary ones can be written
        for write, load in zip(writes, Stager(writes, target).arrivals(threads), strict=True):
            write.write(load)
    device.wait_for([writes[0].target])
