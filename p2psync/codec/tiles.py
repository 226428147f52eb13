"""Turns a lane's position into its rank, and back, within one tile. `ranks` defines levels and ranks.

A *word* is 64 lanes, and a *tile* is up to 256 words. To *survey* a tile is to fill two tables, word by word:

- `planes` has four integers for each word. Bit i of the k-th is bit k of the level of the word's lane i.
- `tallies` has a row for each word, which counts the tile's earlier lanes at each level. A last row has the totals.

Ranks here count from the start of the tile.
"""

from typing import TypeAlias

from p2psync.codec.dtypes import Array, LaneArray
from p2psync.codec.jit import helper, unsigned, wide
from p2psync.codec.simd import (
    LEVELS,
    PLANES,
    WORD,
    count_at_most,
    count_ones,
    lanes_at_level,
    nth_one,
    pick,
    split_levels,
    tally_word,
)

Scale = tuple[int, int, int]  # exponent shift, exponent mask, base

Planes: TypeAlias = Array  # int64, of PLANE_ITEMS
Tallies: TypeAlias = Array  # int16, of TALLY_ITEMS: flat rows of LEVELS counts
Index: TypeAlias = Array  # int16, of INDEX_ITEMS: for each level, its tallies at the end of each stretch

TILE_WORDS = 256  # the two tables then take 16 KiB, half of a first-level cache
TILE = TILE_WORDS * WORD
PLANE_ITEMS = TILE_WORDS * PLANES
TALLY_ITEMS = (TILE_WORDS + 1) * LEVELS
PLANE_BYTES = 8 * PLANE_ITEMS
TALLY_BYTES = 2 * TALLY_ITEMS

_STRETCHES = 16  # a search first finds its stretch of the tile, and then its word in that stretch
_STRETCH_CELLS = TILE_WORDS // _STRETCHES * LEVELS
INDEX_ITEMS = LEVELS * _STRETCHES
INDEX_BYTES = 2 * INDEX_ITEMS

_PAST_EVERY_RANK = TILE


@helper
def level_of(lane: int, scale: Scale) -> int:
    shift, mask, base = scale
    above_base = (wide(lane) >> shift & mask) - base
    level: int = pick(above_base < LEVELS, max(above_base, 0), LEVELS - 1)
    return level


@helper
def survey_word(old: LaneArray, at: int, scale: Scale, planes: Planes) -> None:
    """Fill the planes of the whole word at `at`."""
    split_levels(old, at, scale, planes, (at & (TILE - 1)) // WORD)


@helper
def finish_survey(old: LaneArray, start: int, stop: int, scale: Scale, planes: Planes, tallies: Tallies) -> int:
    """Survey what `survey_word` left of the tile from `start` to `stop`, and return the index of the row of totals."""
    words = (stop - start) // WORD
    if stop % WORD:
        # The missing lanes get level 0. They come after all real ones, so no real rank moves.
        for bit in range(PLANES):
            plane = 0
            for at in range(start + words * WORD, stop):
                plane |= (level_of(old[unsigned(at)], scale) >> bit & 1) << (at & (WORD - 1))
            planes[unsigned(words * PLANES + bit)] = plane
        words += 1
    for level in range(LEVELS):
        tallies[level] = 0
    for word in range(words):
        tally_word(planes, tallies, word)
    return words * LEVELS


@helper
def rank_in_tile(planes: Planes, tallies: Tallies, offset: int, level: int) -> int:
    """The rank of the lane at `offset` of the tile, which has this level."""
    word = offset >> 6
    before = lanes_at_level(planes, word, level) & ((1 << (offset & 63)) - 1)
    rank: int = wide(tallies[unsigned(word * LEVELS + level)]) + count_ones(before)
    return rank


@helper
def prepare_search(tallies: Tallies, totals: int, index: Index) -> None:
    """Fill `index` for `make_query`. In a short tile, pad the tallies to the end of their stretch."""
    stretches = (totals + _STRETCH_CELLS - 1) // _STRETCH_CELLS
    for cell in range(totals + LEVELS, stretches * _STRETCH_CELLS + LEVELS):
        tallies[unsigned(cell)] = _PAST_EVERY_RANK
    index[:] = _PAST_EVERY_RANK
    for stretch in range(stretches):
        for level in range(LEVELS):
            index[unsigned(level * _STRETCHES + stretch)] = tallies[unsigned((stretch + 1) * _STRETCH_CELLS + level)]


@helper
def make_query(index: Index, level: int, rank: int) -> int:
    """Name a lane for `locate`, as its rank << 16 | the cell of `tallies` for its level at the start of its stretch.

    The rank must be below its level's total.
    """
    stretch: int = count_at_most(index, level * _STRETCHES, rank)
    return (rank << 16) + stretch * _STRETCH_CELLS + level


@helper
def locate(planes: Planes, tallies: Tallies, queries: Array) -> None:
    """Replace each of `queries` (uint32) with its lane's offset in the tile.

    The CPU overlaps many turns of a short loop, so two loops are faster than one.
    """
    for at in range(len(queries)):
        rank = wide(queries[at]) >> 16
        cell = wide(queries[at]) & 0xFFFF
        for halving in range(1, 5):
            further = cell + (_STRETCH_CELLS >> halving)
            cell = pick(tallies[unsigned(further)] <= rank, further, cell)
        queries[at] = (rank - tallies[unsigned(cell)]) << 16 | cell
    for at in range(len(queries)):
        rank_in_word = wide(queries[at]) >> 16
        cell = wide(queries[at]) & 0xFFFF
        word = cell >> 4
        queries[at] = word * WORD + nth_one(lanes_at_level(planes, word, cell & 15), rank_in_word)
