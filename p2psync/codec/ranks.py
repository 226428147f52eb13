"""Between positions in a segment and ranks within a level.

A lane's level is its old exponent, less a base, clamped to 0..15. Its rank counts the lanes of that level before it.
Lanes of one level are about equally likely to change, so gaps in rank are close to geometric and cheap to code.

Changes are described by four rows of numbers, grouped by level: `starts[level]` is where a level's group begins.
"""

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.jit import helper, kernel, unsigned, wide
from p2psync.codec.simd import LEVELS, WORD, copy_lanes, count_ones, lanes_at_level, nth_one, tally_levels

Scale = tuple[int, int, int]  # exponent shift, exponent mask, base

GAP, SIZE, FLIP, DOWN = range(4)  # the rows
ROWS = 4

FLAT_BASE = 255  # puts every lane at level 0, where a rank is a position and nothing need be counted

_TILE_WORDS = 256  # a tile's levels and tallies take 32 KiB, about one first-level cache
_TILE = _TILE_WORDS * WORD


@kernel
def choose_base(old: Array, shift: int, mask: int) -> int:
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
def _survey(old: Array, start: int, scale: Scale, levels: Array, tallies: Array) -> None:
    """Describe the tile at `start`. Row w of `tallies` counts each level in the segment before the tile's word w."""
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
def _tile_scratch() -> tuple[Array, Array]:
    return np.empty(_TILE, np.uint8), np.zeros((_TILE_WORDS + 1) * LEVELS, np.int32)


@helper
def _describe_step(old: Array, position: int, value: int, scale: Scale, rows: Array, slot: int) -> None:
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
def _take_step(old: Array, position: int, rows: Array, slot: int) -> int:
    flip = wide(rows[FLIP, slot]) & 1
    down = -wide(rows[DOWN, slot])
    step = ((wide(rows[SIZE, slot]) + 1 - flip) ^ down) - down
    return (wide(old[unsigned(position)]) + step) ^ flip << (8 * old.itemsize - 1)


@kernel
def to_ranks(old: Array, positions: Array, values: Array, scale: Scale, starts: Array, rows: Array) -> None:
    """Describe changes, given in ascending order, in `starts` and `rows`."""
    if scale[2] == FLAT_BASE:
        starts[0], starts[1:], next_position = 0, len(positions), 0
        for index in range(len(positions)):
            rows[GAP, index], next_position = positions[index] - next_position, wide(positions[index]) + 1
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
def _locate(levels: Array, tallies: Array, cells: Array, ranks: Array, offsets: Array) -> None:
    """Find the lanes of a tile that have these ranks. Each cell starts as a level, and ends as its place in `tallies`.

    All the binary searches take each step together. One search at a time would leave the CPU waiting on its loads.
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
    old: Array, scale: Scale, starts: Array, rows: Array, positions: Array, values: Array, new: Array
) -> bool:
    """Undo `to_ranks`, in tile order, and fill `new` with the result. False if a rank names no lane of `old`."""
    if scale[2] == FLAT_BASE:
        copy_lanes(new, old, 0, len(old))
        position = -1
        for index in range(len(positions)):
            position += wide(rows[GAP, index]) + 1
            if position >= len(old):
                return False
            positions[index], values[index] = position, _take_step(old, position, rows, index)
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
            tile_positions[index], tile_values[index] = position, _take_step(old, position, rows, sources[index])
            new[unsigned(position)] = tile_values[index]
        found += count
    return found == len(positions)
