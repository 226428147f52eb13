"""Writing changes to many segments in one kernel call."""

from collections.abc import Sequence

import numpy as np

from p2psync.codec.changes import scatter_lanes
from p2psync.codec.checksum import WORD_KEYS, sum_bytes
from p2psync.codec.dtypes import Array
from p2psync.codec.jit import kernel
from p2psync.codec.pool import for_each
from p2psync.codec.rows import (
    ADDRESS,
    COUNT,
    POSITIONS,
    SIZE,
    START,
    VALUES,
    WIDTH,
    ChangeRows,
    SegmentRows,
)
from p2psync.codec.simd import array_at, copy_lanes
from p2psync.errors import FormatError

_TASKS_PER_THREAD = 16


def write_rows(segments: SegmentRows, steps: Sequence[ChangeRows], threads: int, with_checksums: bool) -> Array:
    """Applies the steps in order. Each has one change for each of the segments.

    Returns each segment's checksum after the last step, as uint64, or an empty array without `with_checksums`.
    """
    changes = np.array(steps, np.int64).reshape(len(steps), len(segments), 4)
    sums = np.zeros(len(segments) if with_checksums else 0, np.int64)
    tasks = 1 if threads == 1 else threads * _TASKS_PER_THREAD
    share = len(segments) // tasks + 1

    def write(first: int) -> None:
        if not _write(segments, changes, first, min(first + share, len(segments)), sums, WORD_KEYS):
            raise FormatError("a change lies outside its segment")

    for_each(write, range(0, len(segments), share), threads)
    return sums.view(np.uint64)


@kernel
def _write(segments: SegmentRows, changes: Array, first: int, stop: int, sums: Array, keys: Array) -> bool:
    """Writes the segments from `first` to `stop`, and returns False if a change does not fit.

    `changes` is the steps' `ChangeRows`, stacked. `sums` is int64, and `keys` is `WORD_KEYS`.
    """
    for row in range(first, stop):
        address = segments[row, ADDRESS]
        size = segments[row, SIZE]
        content = array_at(address, size, np.uint8)
        for step in range(len(changes)):
            change = changes[step, row]
            count = change[COUNT]
            width = change[WIDTH]
            source = change[VALUES]
            positions = array_at(change[POSITIONS], count, np.uint32)
            if width == 2:
                fits = scatter_lanes(
                    array_at(address, size // 2, np.uint16), positions, array_at(source, count, np.uint16)
                )
            elif width == 4:
                fits = scatter_lanes(
                    array_at(address, size // 4, np.uint32), positions, array_at(source, count, np.uint32)
                )
            elif width == 1:
                fits = scatter_lanes(content, positions, array_at(source, count, np.uint8))
            else:
                fits = count == 0 or count == size
                copy_lanes(content, array_at(source, count, np.uint8), 0, count if fits else 0)
            if not fits:
                return False
        if len(sums):
            sums[row] = sum_bytes(content, segments[row, START], keys)
    return True
