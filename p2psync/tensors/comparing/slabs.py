"""Cutting tensors into slabs of whole segments."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from p2psync.codec.dtypes import Array, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.runs import cut_into_segments, starts_of
from p2psync.codec.table import Entry

Group = TypeVar("Group", bound=Hashable)

# Each tensor starts at a multiple of this, after zeros. So it does in the node's memory, which lets one copy fetch
# a run of tensors from there.
BLOCK_BYTES = 64
_LEAST_COST = 1024  # of a segment, in bytes, which bounds the arrays that describe a slab


class SlabPart(NamedTuple):
    """The bytes of one tensor that a slab holds."""

    tensor: int  # an index into the entries that were cut
    start: int  # within the tensor
    size: int


class Slab(NamedTuple):
    """Where some segments lie in one buffer. It holds no bytes. Each array is int64, with an element per segment."""

    width: int  # of a lane in bytes, which is the same for all
    segments: Array  # counted through the segments of all the entries that were cut, in their given order
    tensors: Array  # indices into those entries
    starts: Array  # in bytes, within the tensor
    sizes: Array
    offsets: Array  # in bytes, within the slab
    padded_sizes: Array  # with the zeros that follow

    @property
    def size(self) -> int:
        return int(self.offsets[-1] + self.padded_sizes[-1])

    def parts(self) -> list[SlabPart]:
        firsts = np.flatnonzero(np.diff(self.tensors, prepend=-1))
        sizes = np.add.reduceat(self.sizes, firsts)
        return list(map(SlabPart, self.tensors[firsts].tolist(), self.starts[firsts].tolist(), sizes.tolist()))


def padded(size: int) -> int:
    return size + -size % BLOCK_BYTES


def cut_into_slabs(entries: Sequence[Entry], groups: Sequence[Group], slab_bytes: int) -> dict[Group, list[Slab]]:
    """Returns the slabs of each group. `groups` has a key for each entry, such as its device.

    Tensors are taken in order of name, as the node stores them. An empty one is in no slab.
    """
    sizes = [entry.size for entry in entries]
    members: dict[tuple[Group, int], list[int]] = defaultdict(list)
    for number in sorted(range(len(entries)), key=lambda number: entries[number].name):
        if sizes[number]:
            members[groups[number], layout_of(entries[number].dtype).width].append(number)
    slabs: dict[Group, list[Slab]] = defaultdict(list)
    for (group, width), numbers in members.items():
        slabs[group] += _cut(np.array(sizes, np.int64), np.array(numbers, np.int64), width, slab_bytes)
    return slabs


def _cut(tensor_sizes: Array, chosen: Array, width: int, slab_bytes: int) -> Iterator[Slab]:
    owners, starts, sizes = cut_into_segments(tensor_sizes[chosen])
    tensors = chosen[owners]
    first_segments = starts_of(-(-tensor_sizes // SEGMENT_BYTES))
    segments = first_segments[tensors] + starts // SEGMENT_BYTES
    padded_sizes = sizes + -sizes % BLOCK_BYTES
    for run in _runs_within(np.maximum(padded_sizes, _LEAST_COST), slab_bytes):
        offsets = starts_of(padded_sizes[run])
        yield Slab(width, segments[run], tensors[run], starts[run], sizes[run], offsets, padded_sizes[run])


def _runs_within(costs: Array, limit: int) -> Iterator[slice]:
    """Yields the longest runs within `limit`. Pinned memory comes in powers of two, so a byte more would double it."""
    ends = np.cumsum(costs)
    first = 0
    while first < len(costs):
        spent = ends[first] - costs[first]
        stop = max(int(ends.searchsorted(spent + limit, "right")), first + 1)
        yield slice(first, stop)
        first = stop
