"""Turns a segment's changes into small numbers for `rice` to code, and back.

A lane's *level* is its old exponent, less a base, clamped to 0..15. Its *rank* counts the earlier lanes of that level.
Lanes of one level are about equally likely to change, so gaps in rank are close to geometric and cheap to code.

Each change is one column of four rows, and the columns are grouped by level:

- GAP: the unchanged lanes of its level since the change before.
- SIZE: how far the lane moves, as an integer, less one unless FLIP is set.
- FLIP: 1 if the float's sign bit flips.
- DOWN: 1 if the lane moves down.

To count ranks, the kernels go through the segment one tile at a time: see `tiles`. They compare or copy each word in
the loop that surveys it, so that the CPU has work while it waits for memory.
"""

from typing import TypeAlias

import numpy as np

from p2psync.codec.changes import check_comparable, compare_tail, compare_word
from p2psync.codec.dtypes import Array, LaneArray, PositionArray
from p2psync.codec.jit import helper, kernel, unsigned, wide
from p2psync.codec.simd import LEVELS, WORD, array_at, copy_lanes, copy_word, read_ahead, stack_bytes
from p2psync.codec.tiles import (
    INDEX_BYTES,
    INDEX_ITEMS,
    PLANE_BYTES,
    PLANE_ITEMS,
    TALLY_BYTES,
    TALLY_ITEMS,
    TILE,
    Planes,
    Scale,
    Tallies,
    finish_survey,
    level_of,
    locate,
    make_query,
    prepare_search,
    rank_in_tile,
    survey_word,
)

RankRows: TypeAlias = Array  # uint32, of shape (ROWS, changes)
LevelStarts: TypeAlias = Array  # int64, of LEVELS + 1: the first column of each level, and then the number of changes
Notes: TypeAlias = Array  # int64: for each change, in order of position, its old lane << 32 | its rank << 4 | its level

GAP, SIZE, FLIP, DOWN = range(4)  # the rows
ROWS = 4

FLAT_BASE = 255  # puts every lane at level 0, where a rank is a position and nothing need be counted

_EXPONENTS = 256
_LEVEL_TABLE_BYTES = 8 * LEVELS  # an int64 for each level


@kernel
def choose_base(old: LaneArray, shift: int, mask: int) -> int:
    """Put the top level just above nine tenths of the weights: the levels below it then tell the rest apart."""
    seen = array_at(stack_bytes(_EXPONENTS), _EXPONENTS, np.uint8)  # there are under 128 samples
    seen[:] = 0
    samples = 0
    top = 0
    for at in range(0, len(old), len(old) // 64 | 1):
        exponent = wide(old[unsigned(at)]) >> shift & mask
        seen[unsigned(exponent)] += 1
        samples += exponent != 0
        top = max(top, exponent)
    above = 0
    while top > 0 and (above + seen[top]) * 10 <= samples:
        above = above + seen[top]
        top = top - 1
    return max(top + 1 - (LEVELS - 1), 0)


@kernel
def compare_and_rank(
    old: LaneArray, new: LaneArray, positions: PositionArray, values: LaneArray, scale: Scale
) -> tuple[int, Notes]:
    """Do `find_lanes` and `rank_changes` in one pass. Returns the count and the notes. Only kernels may call it."""
    check_comparable(old, new, positions, values)
    notes = np.empty(len(old), np.int64)  # only the pages that get written take memory
    planes = array_at(stack_bytes(PLANE_BYTES), PLANE_ITEMS, np.int64)
    tallies = array_at(stack_bytes(TALLY_BYTES), TALLY_ITEMS, np.int16)
    earlier = array_at(stack_bytes(_LEVEL_TABLE_BYTES), LEVELS, np.int64)
    earlier[:] = 0
    count = 0
    for start in range(0, len(old), TILE):
        stop = min(start + TILE, len(old))
        first = count
        for at in range(start, stop - WORD + 1, WORD):
            survey_word(old, at, scale, planes)
            count = compare_word(old, new, at, positions, count)
        count = compare_tail(old, new, stop, positions, count)
        totals = finish_survey(old, start, stop, scale, planes, tallies)
        for index in range(first, count):
            position = positions[unsigned(index)]
            values[unsigned(index)] = new[position]
            notes[unsigned(index)] = _note(old, position, scale, planes, tallies, earlier)
        for level in range(LEVELS):
            earlier[level] += tallies[unsigned(totals + level)]
    return count, notes


@kernel
def rank_changes(old: LaneArray, positions: PositionArray, scale: Scale) -> Notes:
    """Returns the notes for positions that ascend. Only kernels may call it."""
    notes = np.zeros(len(positions), np.int64)
    planes = array_at(stack_bytes(PLANE_BYTES), PLANE_ITEMS, np.int64)
    tallies = array_at(stack_bytes(TALLY_BYTES), TALLY_ITEMS, np.int16)
    earlier = array_at(stack_bytes(_LEVEL_TABLE_BYTES), LEVELS, np.int64)
    earlier[:] = 0
    index = 0
    for start in range(0, len(old), TILE):
        if index == len(positions):
            break
        stop = min(start + TILE, len(old))
        for at in range(start, stop - WORD + 1, WORD):
            read_ahead(old, at)
            survey_word(old, at, scale, planes)
        totals = finish_survey(old, start, stop, scale, planes, tallies)
        while index < len(positions) and positions[unsigned(index)] < stop:
            notes[unsigned(index)] = _note(old, positions[unsigned(index)], scale, planes, tallies, earlier)
            index += 1
        for level in range(LEVELS):
            earlier[level] += tallies[unsigned(totals + level)]
    return notes


@helper
def _note(old: LaneArray, position: int, scale: Scale, planes: Planes, tallies: Tallies, earlier: Array) -> int:
    """Describe a lane of the surveyed tile. `earlier` counts the lanes at each level in the tiles before it."""
    lane = wide(old[position])
    level = level_of(lane, scale)
    rank: int = earlier[unsigned(level)] + rank_in_tile(planes, tallies, wide(position) & (TILE - 1), level)
    return lane << 32 | rank << 4 | level


@kernel
def group_by_level(notes: Notes, values: LaneArray, scale: Scale) -> tuple[LevelStarts, RankRows]:
    """Sort the changes into rows. `values` has their new lanes. Only kernels may call it."""
    count = len(values)
    starts = np.zeros(LEVELS + 1, np.int64)
    for index in range(count):
        starts[unsigned((notes[index] & 15) + 1)] += 1
    slots = array_at(stack_bytes(_LEVEL_TABLE_BYTES), LEVELS, np.int64)
    for level in range(LEVELS):
        slots[level] = starts[level]
        starts[level + 1] += starts[level]
    rows = np.empty((ROWS, count), np.uint32)
    # Sorting indices and then gathering is faster than writing to 16 places in each of three rows.
    order = rows[GAP]
    for index in range(count):
        group = unsigned(notes[index] & 15)
        order[unsigned(slots[group])] = index
        slots[group] += 1
    for slot in range(count):
        source = order[slot]
        note = notes[source]
        rows[DOWN, slot] = (note & 0xFFFFFFFF) >> 4
        rows[SIZE, slot] = note >> 32
        rows[FLIP, slot] = values[source]
    _describe(starts, rows, 8 * values.itemsize, scale)
    return starts, rows


@kernel
def flat_rows(
    old: LaneArray, positions: PositionArray, values: LaneArray, scale: Scale
) -> tuple[LevelStarts, RankRows]:
    """Like `group_by_level`, for FLAT_BASE. Only kernels may call it."""
    starts = np.full(LEVELS + 1, len(positions), np.int64)
    starts[0] = 0
    rows = np.empty((ROWS, len(positions)), np.uint32)
    for index in range(len(positions)):
        rows[DOWN, index] = positions[index]
        rows[SIZE, index] = old[positions[index]]
        rows[FLIP, index] = values[index]
    _describe(starts, rows, 8 * values.itemsize, scale)
    return starts, rows


@kernel
def _describe(starts: LevelStarts, rows: RankRows, lane_bits: int, scale: Scale) -> None:
    """Finish rows that hold each change's rank in DOWN, its old lane in SIZE and its new lane in FLIP.

    The loops over the columns do 32-bit arithmetic with no branch, so that LLVM makes them vector code.
    """
    gaps = rows[GAP]
    sizes = rows[SIZE]
    flips = rows[FLIP]
    downs = rows[DOWN]
    for slot in range(len(gaps) - 1):
        gaps[slot + 1] = downs[slot + 1] - downs[slot] - 1
    for level in range(LEVELS):
        if starts[level] < starts[level + 1]:
            gaps[starts[level]] = downs[starts[level]]
    unused_bits = (32 - lane_bits) & 31
    # A float that crosses zero keeps about its size, so the sign bit is coded apart from the step.
    sign_bit = np.uint32(1 << 31 if scale[1] else 0)
    for slot in range(len(gaps)):
        was = np.uint32(sizes[slot] << unused_bits)
        now = np.uint32(flips[slot] << unused_bits)
        flip = np.uint32((was ^ now) & sign_bit)
        step = np.int32((now ^ flip) - was)
        sizes[slot] = (np.uint32(abs(step)) >> unused_bits) - 1 + (flip >> 31)
        flips[slot] = flip >> 31
        downs[slot] = step < 0


@helper
def _steps_of(rows: RankRows, lane_bits: int) -> Array:
    """Overwrite SIZE with what each change adds to its lane, and return that row. To flip the top bit is to add it."""
    sizes = rows[SIZE]
    flips = rows[FLIP]
    downs = rows[DOWN]
    for slot in range(len(sizes)):
        flip = wide(flips[slot]) & 1
        down = -wide(downs[slot])
        step = ((wide(sizes[slot]) + 1 - flip) ^ down) - down
        sizes[slot] = step + (flip << (lane_bits - 1))
    steps: Array = sizes
    return steps


@kernel
def from_ranks(
    old: LaneArray,
    scale: Scale,
    starts: LevelStarts,
    rows: RankRows,
    positions: PositionArray,
    values: LaneArray,
    new: LaneArray,
) -> bool:
    """Fill `positions` and `values` from the rows, which it overwrites, and write the whole new segment to `new`.

    The positions ascend from tile to tile, but not within one. Returns False if a rank names no lane of `old`.
    """
    gaps = rows[GAP]
    steps = _steps_of(rows, 8 * old.itemsize)
    if scale[2] == FLAT_BASE:
        copy_lanes(new, old, 0, len(old))
        position = -1
        for index in range(len(positions)):
            position += wide(gaps[index]) + 1
            if position >= len(old):
                return False
            value = old[unsigned(position)] + steps[index]
            positions[index] = position
            values[index] = value
            new[unsigned(position)] = value
        return wide(starts[1]) == len(positions)
    planes = array_at(stack_bytes(PLANE_BYTES), PLANE_ITEMS, np.int64)
    tallies = array_at(stack_bytes(TALLY_BYTES), TALLY_ITEMS, np.int16)
    search_index = array_at(stack_bytes(INDEX_BYTES), INDEX_ITEMS, np.int16)
    # For each level: its next column, and the rank in the current tile from which that column's gap counts.
    slots = array_at(stack_bytes(_LEVEL_TABLE_BYTES), LEVELS, np.int64)
    next_ranks = array_at(stack_bytes(_LEVEL_TABLE_BYTES), LEVELS, np.int64)
    for level in range(LEVELS):
        slots[level] = starts[level]
        next_ranks[level] = 0
    count = 0
    for start in range(0, len(old), TILE):
        if count == len(positions):
            copy_lanes(new, old, start, len(old) - start)
            break
        stop = min(start + TILE, len(old))
        for at in range(start, stop - WORD + 1, WORD):
            read_ahead(old, at)
            read_ahead(new, at)
            copy_word(new, old, at)
            survey_word(old, at, scale, planes)
        copy_lanes(new, old, stop - stop % WORD, stop % WORD)
        totals = finish_survey(old, start, stop, scale, planes, tallies)
        prepare_search(tallies, totals, search_index)
        # This tile's changes go to `positions` as queries and to `values` as steps, and are then finished in place.
        first = count
        for level in range(LEVELS):
            slot = slots[level]
            last_slot = starts[level + 1]
            next_rank = next_ranks[level]
            total = wide(tallies[unsigned(totals + level)])
            while slot < last_slot:
                rank = next_rank + gaps[unsigned(slot)]
                if rank >= total:
                    break
                positions[unsigned(count)] = make_query(search_index, level, rank)
                values[unsigned(count)] = steps[unsigned(slot)]
                slot = slot + 1
                next_rank = rank + 1
                count = count + 1
            slots[level] = slot
            next_ranks[level] = next_rank - total
        locate(planes, tallies, positions[first:count])
        for index in range(first, count):
            position = start + wide(positions[unsigned(index)])
            if position >= len(old):
                return False
            value = old[unsigned(position)] + values[unsigned(index)]
            positions[unsigned(index)] = position
            values[unsigned(index)] = value
            new[unsigned(position)] = value
    return count == len(positions)
