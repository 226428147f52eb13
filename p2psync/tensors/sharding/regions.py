"""Mapping a shard's bytes to their places in the whole tensor, and back."""

import math
from functools import lru_cache

import numpy as np

from p2psync.codec import checksum
from p2psync.codec.dtypes import Array, frozen
from p2psync.codec.jit import helper, kernel, unsigned, wide
from p2psync.codec.packing import Packed

_block_key = helper(checksum.block_key)


class Region(Packed, frozen=True):
    """The part of a tensor that a shard holds: for each axis, ascending ranges of indices. Ranks exchange these."""

    shape: tuple[int, ...]
    itemsize: int
    ranges: tuple[tuple[tuple[int, int], ...], ...]

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in axis) for axis in self.ranges)

    @property
    def size(self) -> int:
        return math.prod(self.local_shape) * self.itemsize

    @property
    def is_whole(self) -> bool:
        return self.local_shape == self.shape

    def indices(self, axis: int) -> Array:
        """Returns the indices that it holds on one axis, as ascending int64."""
        return np.concatenate([np.empty(0, np.int64), *(np.arange(start, stop) for start, stop in self.ranges[axis])])


def ranges_of(indices: Array) -> tuple[tuple[int, int], ...]:
    """Returns ascending indices as one axis of a `Region`."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))


def whole_region(shape: tuple[int, ...], itemsize: int) -> Region:
    return Region(shape, itemsize, tuple(((0, size),) for size in shape))


class Runs:
    """A region that is not empty, as runs of bytes, which come in the same order in the shard and in the tensor.

    It translates between the two for publishing and for writing. Contents are flat uint8 on the host, and offsets are
    int64 in bytes. It never changes, so `runs_of` shares one among all tensors with the same region.
    """

    def __init__(self, region: Region) -> None:
        shape = list(region.shape)
        ranges = list(region.ranges)
        unit = region.itemsize
        while ranges and ranges[-1] == ((0, shape[-1]),):  # inner axes that are held whole only lengthen each run
            unit *= shape.pop()
            ranges.pop()
        innermost = ranges.pop() if ranges else ((0, 1),)
        starts, stops = np.array(innermost, np.int64).T * unit
        sizes = stops - starts
        for axis in reversed(ranges):  # each outer axis repeats the runs so far
            unit *= shape.pop()
            indices = np.concatenate([np.arange(start, stop, dtype=np.int64) for start, stop in axis])
            starts = (indices[:, None] * unit + starts).ravel()
            sizes = np.tile(sizes, len(indices))
        self._starts = frozen(np.ascontiguousarray(starts))  # in the tensor
        self._sizes = frozen(sizes)
        self._shard_starts = np.cumsum(sizes) - sizes

    def within(self, start: int, stop: int) -> slice:
        """Returns the bytes of the shard that lie in this range of the tensor."""
        return slice(self._held_before(start), self._held_before(stop))

    def held_before(self, offsets: Array) -> Array:
        """Returns how many of the shard's bytes lie before each of these offsets in the tensor."""
        runs = np.maximum(np.searchsorted(self._starts, offsets, "right") - 1, 0)
        held: Array = self._shard_starts[runs] + np.clip(offsets - self._starts[runs], 0, self._sizes[runs])
        return held

    def start_if_unbroken(self, held: slice) -> int | None:
        """Returns where these bytes of the shard start in the tensor, unless other bytes lie between them there."""
        first, last = self.in_tensor(np.array([held.start, held.stop - 1])).tolist()
        return int(first) if last - first == held.stop - 1 - held.start else None

    def put_range(self, part: Array, held_start: int, slab: Array, start: int) -> None:
        """Like `put`, for the bytes of the shard from `held_start` on, which need not be all that it has of `slab`."""
        first, last = np.searchsorted(self._shard_starts, [held_start, held_start + len(part) - 1], "right") - 1
        runs = slice(first, last + 1)
        begins = np.maximum(self._shard_starts[runs], held_start)
        sizes = np.minimum(self._shard_starts[runs] + self._sizes[runs], held_start + len(part)) - begins
        places = begins - self._shard_starts[runs] + self._starts[runs] - start
        if places[0] < 0 or places[-1] + sizes[-1] > len(slab) or sizes.sum() != len(part):
            raise ValueError("a part of a shard lies outside its slab")
        _copy_runs(slab, frozen(places), frozen(part), frozen(begins - held_start), frozen(sizes))

    def in_tensor(self, offsets: Array) -> Array:
        """Returns where these offsets in the shard lie in the tensor."""
        runs = np.searchsorted(self._shard_starts, offsets, "right") - 1
        found: Array = offsets - self._shard_starts[runs] + self._starts[runs]
        return found

    def in_shard(self, offsets: Array) -> tuple[Array, Array]:
        """Returns which of these offsets in the tensor the shard holds, and where it holds those."""
        runs = np.searchsorted(self._starts, offsets, "right") - 1
        into = offsets - self._starts[runs]
        is_held = (runs >= 0) & (into < self._sizes[runs])
        return is_held, (self._shard_starts[runs] + into)[is_held]

    def take(self, whole: Array) -> Array:
        """Returns the shard's bytes from the tensor's: a view if they are one run, and otherwise a copy."""
        if len(self._starts) == 1:
            return whole[self._starts[0] : self._starts[0] + self._sizes[0]]
        shard = np.empty(self._sizes.sum(), np.uint8)
        _copy_runs(shard, frozen(self._shard_starts), frozen(whole), self._starts, self._sizes)
        return shard

    def put(self, part: Array, slab: Array, start: int) -> None:
        """Copies `part`, which is what the shard holds of `slab`, into `slab`. That lies at `start` in the tensor."""
        begins = np.clip(self._starts - start, 0, len(slab))
        sizes = np.clip(self._starts + self._sizes - start, 0, len(slab)) - begins
        if sizes.sum() != len(part):
            raise ValueError("a part of a shard has the wrong length")
        _copy_runs(slab, frozen(begins), frozen(part), frozen(np.cumsum(sizes) - sizes), frozen(sizes))

    def checksum(self, shard: Array) -> int:
        """Returns the shard's share of the tensor's checksum. The shares of all shards add up to that."""
        return int(_sum_runs(frozen(shard), self._starts, self._sizes, checksum.WORD_KEYS)) % checksum.MODULUS

    def _held_before(self, offset: int) -> int:
        run = max(int(np.searchsorted(self._starts, offset, "right")) - 1, 0)
        return int(self._shard_starts[run] + min(max(offset - self._starts[run], 0), self._sizes[run]))


runs_of = lru_cache(1024)(Runs)  # a model's layers repeat a few shapes


@kernel
def _copy_runs(target: Array, target_starts: Array, source: Array, source_starts: Array, sizes: Array) -> None:
    for run in range(len(sizes)):
        to = target[target_starts[run] : target_starts[run] + sizes[run]]
        origin = source[source_starts[run] : source_starts[run] + sizes[run]]
        for index in range(len(to)):
            to[index] = origin[index]


@kernel
def _sum_runs(shard: Array, starts: Array, sizes: Array, keys: Array) -> int:
    """Sums the shard as `codec.checksum` does, but with each word's key taken from its place in the tensor."""
    total = 0
    first = 0  # in the shard, where `at` is in the tensor
    for run in range(len(starts)):
        at = starts[run]
        stop = starts[run] + sizes[run]
        while at < stop:
            block = at // 4 // len(keys)
            word = at // 4 % len(keys)
            count = 0 if at % 4 else min((stop - at) // 4, len(keys) - word)
            if count:
                words = shard[first : first + 4 * count].view(np.uint32)
                own_keys = keys[word:]
                partial = unsigned(0)
                for index in range(count):
                    partial += unsigned(words[index]) * unsigned(own_keys[index])
                total += wide(partial) * _block_key(block)
            else:  # a word that two shards share: each counts its own bytes
                total += (wide(shard[first]) << 8 * (at % 4)) * wide(keys[word]) * _block_key(block)
            summed = max(4 * count, 1)
            at += summed
            first += summed
    return total
