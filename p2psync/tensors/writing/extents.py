"""Extents of live tensors, which are what backends write and checksum. A whole tensor's extents are its segments."""

from typing import NamedTuple

import numpy as np

from p2psync.codec.checksum import BLOCK_WORDS
from p2psync.codec.dtypes import Array
from p2psync.codec.rows import ADDRESS, SIZE, START, SegmentRows
from p2psync.codec.runs import cut_into_segments

BLOCK_BYTES = 4 * BLOCK_WORDS  # of the checksum


class Extents(NamedTuple):
    """Runs of live tensors' bytes, in row-major order, each of 1 byte to 1 MiB. A tensor's extents lie together.

    Every array is int64, with an element for each extent.
    """

    tensors: Array  # the live tensor's number in its `DescribedTensors`
    starts: Array  # in bytes, within the live tensor
    sizes: Array
    key_starts: Array  # the offset at which the checksum takes the extent to lie: a multiple of `BLOCK_BYTES`

    @classmethod
    def of_whole(cls, tensors: Array, sizes: Array) -> "Extents":
        """Cuts tensors of these sizes in bytes as a table cuts them into segments."""
        owners, starts, extent_sizes = cut_into_segments(sizes)
        return cls(tensors[owners], starts, extent_sizes, starts)

    def select(self, chosen: Array | slice) -> "Extents":
        return Extents(*(column[chosen] for column in self))

    def firsts(self) -> Array:
        """Returns the index of each tensor's first extent."""
        return np.flatnonzero(np.diff(self.tensors, prepend=-1))

    def rows_at(self, addresses: Array) -> SegmentRows:
        """Returns rows for `codec.bulk`, given where each extent lies on the host."""
        rows = np.zeros((len(addresses), 6), np.int64)
        rows[:, ADDRESS] = addresses
        rows[:, SIZE] = self.sizes
        rows[:, START] = self.key_starts
        return rows


def blocks_in(sizes: Array) -> Array:
    """Returns how many of the checksum's blocks each of these sizes takes."""
    return -(-sizes // BLOCK_BYTES)
