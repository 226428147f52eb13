"""Turns a segment's changes into small numbers for `rice` to code, and back.

A lane's *level* is its old exponent, less a base, clamped to 0..15. Its *rank* counts the earlier lanes of that level.
Lanes of one level are about equally likely to change, so gaps in rank are close to geometric and cheap to code.

Each change is one column of four rows, and the columns are grouped by level:

- GAP: the unchanged lanes of its level since the change before.
- SIZE: how far the lane moves, as an integer, less one unless FLIP is set.
- FLIP: 1 if the float's sign bit flips.
- DOWN: 1 if the lane moves down.

To count ranks, the kernels go through the segment one *tile* of 256 *words* at a time, where a word is 64 lanes. For
the current tile, `levels` has each lane's level, and `tallies` has the count of each level before each word.
"""

from typing import TypeAlias

import numpy as np

from p2psync.codec.dtypes import Array, LaneArray, PositionArray
from p2psync.codec.jit import helper, kernel, unsigned, wide
from p2psync.codec.simd import LEVELS, WORD, copy_lanes, count_ones, lanes_at_level, nth_one, tally_levels

Scale = tuple[int, int, int]  # exponent shift, exponent mask, base

RankRows: TypeAlias = Array  # uint32, of shape (ROWS, changes)
LevelStarts: TypeAlias = Array  # int64, of LEVELS + 1: the first column of each level, and then the number of changes
_Levels: TypeAlias = Array  # uint8, one for each lane of a tile
_Tallies: TypeAlias = Array  # int32, flat: a row of LEVELS counts for each word of a tile, and one for the tile's end

GAP, SIZE, FLIP, DOWN = range(4)  # the rows
ROWS = 4

FLAT_BASE = 255  # puts every lane at level 0, where a rank is a position and nothing need be counted

_TILE_WORDS = 256  # a tile's levels and tallies take 32 KiB, about one first-level cache
_TILE = _TILE_WORDS * WORD


@kernel
def choose_base(old: LaneArray, shift: int, mask: int) -> int:
    """Put the top level just above nine tenths of the weights: the levels below it then tell the rest apart."""
    seen = np.zeros(256, np.int32)
    samples = 0
    for at in range(0, len(old), len(old) // 64 | 1):
        exponent = wide(old[at]) >> shift & mask
        seen[exponent] += 1
        samples += exponent != 0
    above = 0
    top = 255
    while top > 0 and (above + seen[top]) * 10 <= samples:
        above = above + seen[top]
        top = top - 1
    return max(top + 1 - (LEVELS - 1), 0)


@helper
def _level_of(lane: int, scale: Scale) -> int:
    shift, mask, base = scale
    return min(max((wide(lane) >> shift & mask) - base, 0), LEVELS - 1)


@kernel
def _survey(old: LaneArray, start: int, scale: Scale, levels: _Levels, tallies: _Tallies) -> None:
    """Fill `levels` and `tallies` for the tile at `start`. Tiles go in order, since each adds to the last's tallies."""
    for level in range(LEVELS):
        tallies[level] = tallies[_TILE_WORDS * LEVELS + level]
    words = min(len(old) - start, _TILE) // WORD
    tally_levels(old, start, scale, levels, tallies, 0, words)
    if words < _TILE_WORDS:
        # The padding adds lanes after all real ones, so no real rank moves.
        tail = np.zeros(WORD, old.dtype)
        for at in range(start + words * WORD, len(old)):
            tail[at % WORD] = old[at]
        tally_levels(tail, 0, scale, levels, tallies, words, 1)
        for at in range((words + 2) * LEVELS, len(tallies)):
            tallies[at] = tallies[at - LEVELS]


@helper
def _tile_scratch() -> tuple[_Levels, _Tallies]:
    return np.empty(_TILE, np.uint8), np.zeros((_TILE_WORDS + 1) * LEVELS, np.int32)


@helper
def _describe_step(old: LaneArray, position: int, value: int, scale: Scale, rows: RankRows, slot: int) -> None:
    """Fill SIZE, FLIP and DOWN of column `slot`, for the step from the old lane at `position` to `value`."""
    was = wide(old[position])
    now = wide(value)
    top_bit = 8 * old.itemsize - 1
    # A float that crosses zero keeps about its size, so the sign bit is coded apart from the step.
    flip = (was ^ now) >> top_bit & wide(scale[1] != 0)
    step = ((now ^ flip << top_bit) - was) << (63 - top_bit) >> (63 - top_bit)
    rows[SIZE, slot] = abs(step) - 1 + flip
    rows[FLIP, slot] = flip
    rows[DOWN, slot] = step < 0


@helper
def _take_step(old: LaneArray, position: int, rows: RankRows, slot: int) -> int:
    """Undo `_describe_step`: return the new lane."""
    flip = wide(rows[FLIP, slot]) & 1
    down = -wide(rows[DOWN, slot])
    step = ((wide(rows[SIZE, slot]) + 1 - flip) ^ down) - down
    return (wide(old[unsigned(position)]) + step) ^ flip << (8 * old.itemsize - 1)


@kernel
def to_ranks(
    old: LaneArray, positions: PositionArray, values: LaneArray, scale: Scale, starts: LevelStarts, rows: RankRows
) -> None:
    """Describe changes, given in ascending order, in `starts` and `rows`."""
    if scale[2] == FLAT_BASE:
        starts[0] = 0
        starts[1:] = len(positions)
        next_position = 0
        for index in range(len(positions)):
            gap = positions[index] - next_position
            next_position = wide(positions[index]) + 1
            rows[GAP, index] = gap
            _describe_step(old, positions[index], values[index], scale, rows, index)
        return
    starts[:] = 0
    for index in range(len(positions)):
        starts[_level_of(old[positions[index]], scale) + 1] += 1
    for level in range(LEVELS):
        starts[level + 1] += starts[level]
    slots = starts[:LEVELS].copy()
    next_ranks = np.zeros(LEVELS, np.int64)
    levels, tallies = _tile_scratch()
    index = 0
    for start in range(0, len(old), _TILE):
        if index == len(positions):
            break
        _survey(old, start, scale, levels, tallies)
        while index < len(positions) and positions[unsigned(index)] < start + _TILE:
            position = positions[unsigned(index)]
            offset = wide(position) - start
            word = offset >> 6
            level = wide(levels[unsigned(offset)])
            before = lanes_at_level(levels, word, level) & ((1 << (offset & 63)) - 1)
            rank = tallies[unsigned(word * LEVELS + level)] + count_ones(before)
            group = unsigned(level)
            slot = unsigned(slots[group])
            rows[GAP, slot] = rank - next_ranks[group]
            _describe_step(old, position, values[unsigned(index)], scale, rows, slot)
            slots[group] = wide(slot) + 1
            next_ranks[group] = rank + 1
            index += 1


@kernel
def _locate(levels: _Levels, tallies: _Tallies, cells: Array, ranks: Array, offsets: PositionArray) -> None:
    """Write to `offsets` where in the tile the lanes of these ranks are.

    Each of `cells` (uint32) starts as the level of one of `ranks` (int32), and ends as its index in `tallies`. All the
    searches take each step together, since one search at a time would leave the CPU waiting on its loads.
    """
    for halving in range(0, 8, 2):
        stride = (_TILE_WORDS * LEVELS // 4) >> halving
        for index in range(len(ranks)):
            cell = wide(cells[index])
            rank = ranks[index]
            passed = 0
            for quarter in (1, 2, 3):
                passed += tallies[unsigned(cell + quarter * stride)] <= rank
            cells[index] = cell + passed * stride
    for index in range(len(ranks)):
        cell = wide(cells[index])
        word = cell >> 4
        within = ranks[index] - tallies[unsigned(cell)]
        offsets[index] = word * WORD + nth_one(lanes_at_level(levels, word, cell & 15), within)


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
    """Undo `to_ranks`: fill `positions` and `values`, and write the whole new segment to `new`.

    The positions ascend from tile to tile, but not within one. Returns False if a rank names no lane of `old`.
    """
    if scale[2] == FLAT_BASE:
        copy_lanes(new, old, 0, len(old))
        position = -1
        for index in range(len(positions)):
            position += wide(rows[GAP, index]) + 1
            if position >= len(old):
                return False
            value = _take_step(old, position, rows, index)
            positions[index] = position
            values[index] = value
            new[unsigned(position)] = values[index]
        return wide(starts[1]) == len(positions)
    slots = starts[:LEVELS].copy()
    next_ranks = np.zeros(LEVELS, np.int64)
    levels, tallies = _tile_scratch()
    most = min(len(positions), _TILE)
    cells = np.empty(most, np.uint32)
    ranks = np.empty(most, np.int32)
    sources = np.empty(most, np.uint32)
    found = 0
    for start in range(0, len(old), _TILE):
        if found == len(positions):
            copy_lanes(new, old, start, len(old) - start)
            break
        _survey(old, start, scale, levels, tallies)
        copy_lanes(new, old, start, min(len(old) - start, _TILE))
        count = 0
        for level in range(LEVELS):
            slot = slots[level]
            stop = starts[level + 1]
            next_rank = next_ranks[level]
            ranks_so_far = tallies[_TILE_WORDS * LEVELS + level]
            while slot < stop:
                rank = next_rank + rows[GAP, unsigned(slot)]
                if rank >= ranks_so_far:
                    break
                cells[unsigned(count)] = level
                ranks[unsigned(count)] = rank
                sources[unsigned(count)] = slot
                slot = slot + 1
                next_rank = rank + 1
                count = count + 1
            slots[level] = slot
            next_ranks[level] = next_rank
        tile_positions = positions[found : found + count]
        tile_values = values[found : found + count]
        _locate(levels, tallies, cells, ranks[:count], tile_positions)
        for index in range(count):
            position = start + wide(tile_positions[index])
            if position >= len(old):
                return False
            value = _take_step(old, position, rows, sources[index])
            tile_positions[index] = position
            tile_values[index] = value
            new[unsigned(position)] = tile_values[index]
        found += count
    return found == len(positions)
