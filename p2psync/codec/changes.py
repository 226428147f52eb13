"""What changed in one segment, uncoded: finding it by comparing lanes, and writing it back."""

from typing import Any, NamedTuple

import numpy as np

from p2psync.codec.dtypes import ByteArray, LaneArray, Layout, PositionArray, frozen
from p2psync.codec.jit import helper, kernel, unsigned
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.scratch import for_each_thread, keep, scratch
from p2psync.codec.simd import WORD, count_ones, differing_lanes, read_ahead, trailing_zeros
from p2psync.errors import FormatError

POSITION_BYTES = 4

_STRETCH = 64 * WORD  # lanes to compare before their values are gathered, while those are still in the nearest cache


class Change(NamedTuple):
    """The new content of one segment: some lanes and their positions or, with no positions, all its bytes."""

    positions: PositionArray | None
    values: LaneArray | ByteArray

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.positions is None else self.positions.nbytes)

    def write_to(self, segment: ByteArray) -> None:
        if self.positions is None:
            segment[:] = self.values
        elif not scatter_lanes(segment.view(self.values.dtype), frozen(self.positions), frozen(self.values)):
            raise FormatError("a change lies outside its segment")

    def applied_to(self, old: ByteArray | None) -> ByteArray:
        """Returns the new segment, and leaves `old` as it is. The result is valid until this thread's next call."""
        if self.positions is None:
            return self.values
        assert old is not None
        new = scratch("applied", len(old))
        new[:] = old
        self.write_to(new)
        return new


def find_change(old: ByteArray, new: ByteArray, layout: Layout) -> Change:
    """Returns the lanes that differ, in ascending order, in memory of their own."""
    old_lanes = layout.read(old)
    positions, values = scratch_for_lanes(old_lanes.dtype)
    count = find_lanes(old_lanes, layout.read(new), positions, values)
    return Change(keep(positions[:count]), keep(values[:count]))


@for_each_thread
def scratch_for_lanes(lane_type: np.dtype[Any]) -> tuple[PositionArray, LaneArray]:
    """Buffers for the positions and values of any change to one segment, valid until this thread's next call."""
    positions = scratch("positions", SEGMENT_BYTES + WORD, np.uint32)
    values = scratch("values", SEGMENT_BYTES).view(lane_type)
    return positions, values


@kernel
def find_lanes(old: LaneArray, new: LaneArray, found: PositionArray, values: LaneArray) -> int:
    """Writes the positions that differ to `found` and their new lanes to `values`, and returns how many."""
    check_comparable(old, new, found, values)
    count = 0
    for start in range(0, len(old), _STRETCH):
        stop = min(start + _STRETCH, len(old))
        first = count
        for at in range(start, stop - WORD + 1, WORD):
            count = compare_word(old, new, at, found, count)
        count = compare_tail(old, new, stop, found, count)
        for index in range(first, count):
            values[unsigned(index)] = new[found[unsigned(index)]]
    return count


@helper
def check_comparable(old: LaneArray, new: LaneArray, found: PositionArray, values: LaneArray) -> None:
    if len(old) != len(new) or len(old) > min(len(found) - WORD, len(values)):
        raise ValueError("only two segments of one length can be compared")


@helper
def compare_word(old: LaneArray, new: LaneArray, at: int, found: PositionArray, count: int) -> int:
    """Appends the positions that differ in the word at `at` to the `count` in `found`, and returns the new count."""
    read_ahead(old, at)
    read_ahead(new, at)
    flags = differing_lanes(old, new, at)
    slot = count
    new_count: int = count + count_ones(flags)
    # Four at a time, needed or not: a branch for each change would mispredict about once a word.
    while True:
        for _ in range(4):
            found[unsigned(slot)] = at + trailing_zeros(flags)
            slot = slot + 1
            flags = flags & (flags - 1)
        if flags == 0:
            return new_count


@helper
def compare_tail(old: LaneArray, new: LaneArray, stop: int, found: PositionArray, count: int) -> int:
    """Like `compare_word`, for the lanes between the last whole word and `stop`."""
    for at in range(stop - stop % WORD, stop):
        found[unsigned(count)] = at
        count += old[unsigned(at)] != new[unsigned(at)]
    return count


@kernel
def scatter_lanes(lanes: LaneArray, positions: PositionArray, values: LaneArray) -> bool:
    """Writes each value at its position. Returns False, perhaps after some writes, if the change does not fit."""
    if len(positions) != len(values):
        return False
    for index in range(len(positions)):
        if positions[index] >= len(lanes):
            return False
        lanes[positions[index]] = values[index]
    return True
