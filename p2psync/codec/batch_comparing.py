"""Finding what changed in a batch of segments, uncoded, as a trainer must before it may go on.

One kernel call rounds fp32 to bf16 where asked, compares, and looks for NaNs and infinities, without the GIL.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from p2psync.codec.change_batch import OFFSET, SEGMENT, ChangeBatch
from p2psync.codec.changes import POSITION_BYTES, find_lanes, scratch_for_lanes
from p2psync.codec.dtypes import Array, ByteArray, LaneArray, PositionArray
from p2psync.codec.jit import helper, kernel, wide
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.nonfinite import brings_nonfinite
from p2psync.codec.rounding import FP32_INFINITY, round_lanes
from p2psync.codec.rows import (
    ADDRESS,
    BATCH_BYTES,
    COUNT,
    LANE_WIDTH,
    NOWHERE,
    POSITIONS,
    SIZE,
    VALUES,
    WIDTH,
    SegmentRows,
    lane_types_in,
    read_only,
)
from p2psync.codec.scratch import scratch
from p2psync.codec.simd import array_at, copy_lanes

# int64, of shape (segments, 4): the address of a segment's new bytes, 1 if those are fp32 that must be rounded to bf16
# and so twice as many, and the two fields of the `NonfiniteBits` of the segment's dtype.
NewRows: TypeAlias = Array
NEW_ADDRESS, NEEDS_ROUNDING, NONFINITE_MASK, NONFINITE_PATTERN = range(4)

SPACE_BYTES = BATCH_BYTES + SEGMENT_BYTES  # enough for the changes to any batch of `cut_into_batches`

# The kernel's results have the columns of `Slots`, and then these.
_LANES, _IS_NONFINITE, _IS_SKIPPED = range(4, 7)


class ComparedBatch(NamedTuple):
    """How a batch of segments differs from the old ones. Segments are numbered by their row."""

    changes: ChangeBatch
    lanes_changed: Array  # int64, for each slot; 0 where there was no old segment
    is_nonfinite: Array  # bool, for each slot: it puts a NaN or an infinity where there were other bits
    skipped: list[int]  # those with a NaN to round, whose bits only torch can say. They were not compared


def compare_batch(old: SegmentRows, new: NewRows, space: ByteArray) -> ComparedBatch:
    """Compares each old segment, which may be `NOWHERE`, with its new bytes.

    A change has the lanes that differ, or all the new bytes where that is smaller. The changes' data lies in `space`,
    which must have room for every segment whole, with its size rounded up to a multiple of 4.
    """
    results = np.zeros((len(old), 7), np.int64)
    rounded = scratch("rounded in batch", SEGMENT_BYTES // 2, np.uint16)
    used = 0
    for lane_type in lane_types_in(old):
        positions, values = scratch_for_lanes(lane_type)
        used = _compare_rows(old, new, rounded, positions, values, space, used, results)
    changed = results[results[:, COUNT] > 0]
    changes = ChangeBatch(changed[:, :_LANES], space[:used])
    skipped = results[:, _IS_SKIPPED].nonzero()[0].tolist()
    return ComparedBatch(changes, changed[:, _LANES], changed[:, _IS_NONFINITE] > 0, skipped)


@kernel
def _compare_rows(
    segments: SegmentRows,
    news: NewRows,
    rounded: LaneArray,
    positions: PositionArray,
    values: LaneArray,
    space: ByteArray,
    used: int,
    results: Array,
) -> int:
    """Fills `results` for the segments whose lanes have the type of `values`, and returns the bytes of `space` used."""
    change = np.empty(4, np.int64)  # one of `ChangeRows`
    for row in range(len(segments)):
        if segments[row, LANE_WIDTH] != values.itemsize:
            continue
        size = segments[row, SIZE]
        if size > SEGMENT_BYTES or used + _padded(size) > len(space):
            raise ValueError("there is no room for a batch's changes")
        lanes = size // values.itemsize
        old_address = segments[row, ADDRESS]
        new_address = news[row, NEW_ADDRESS]
        if values.itemsize == 2 and news[row, NEEDS_ROUNDING]:
            if round_lanes(read_only(array_at(new_address, lanes, np.uint32)), rounded) > FP32_INFINITY:
                results[row, _IS_SKIPPED] = 1
                continue
            new_address = wide(rounded.ctypes.data)
        new = read_only(array_at(new_address, lanes, values.dtype))
        count = 0
        if old_address != NOWHERE:
            count = find_lanes(read_only(array_at(old_address, lanes, values.dtype)), new, positions, values)
            if count == 0:
                continue
        taken = _write_change(new, positions, values, count, wide(space.ctypes.data) + used, change)
        results[row, SEGMENT] = row
        results[row, OFFSET] = used
        results[row, COUNT] = change[COUNT]
        results[row, WIDTH] = change[WIDTH]
        results[row, _LANES] = count
        mask = news[row, NONFINITE_MASK]
        results[row, _IS_NONFINITE] = brings_nonfinite(old_address, change, mask, news[row, NONFINITE_PATTERN], values)
        used += _padded(taken)
    return used


@helper
def _write_change(
    new: LaneArray, positions: PositionArray, values: LaneArray, count: int, address: int, change: Array
) -> int:
    """Writes the first `count` positions and values at `address`, or all of `new` if `count` is 0 or that is smaller.

    It describes them in `change`, and returns the bytes that they take.
    """
    size = len(new) * new.itemsize
    sparse_size = count * (POSITION_BYTES + new.itemsize)
    change[POSITIONS] = address
    if count == 0 or sparse_size >= size:
        change[VALUES] = address
        change[COUNT] = size
        change[WIDTH] = 0
        copy_lanes(array_at(address, len(new), values.dtype), new, 0, len(new))
        return size
    change[VALUES] = address + count * POSITION_BYTES
    change[COUNT] = count
    change[WIDTH] = new.itemsize
    copy_lanes(array_at(address, count, np.uint32), positions, 0, count)
    copy_lanes(array_at(change[VALUES], count, values.dtype), values, 0, count)
    return sparse_size


@helper
def _padded(size: int) -> int:
    return size + -size % POSITION_BYTES
