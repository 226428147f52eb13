"""Which blocks of a quantised layer a shard reaches into. A whole tensor is a shard too."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.tensors.sharding.regions import Region, ranges_of


class AxisBlocks(NamedTuple):
    """The blocks along one axis that a shard has elements of. All arrays are int64, but for `is_partial`."""

    numbers: Array  # of those blocks, ascending
    places: Array  # for each of the shard's indices, its block's place in `numbers`
    is_partial: Array  # for each block, whether other ranks hold some of it
    width: int | None  # if the shard starts at a block's start and has no gaps, so that `places` is index // width
    owned: tuple[tuple[int, int], ...]  # the scales that this shard publishes: those of which it has the first element
    owned_places: Array  # for each of those, the place in `numbers` of the block that gives it


@lru_cache(1024)  # a model's layers repeat a few shapes
def blocks_along(region: Region, axis: int, block: int) -> AxisBlocks:
    size = region.shape[axis]
    span = _span_of_a_scale(size, block)
    indices = region.indices(axis)
    numbers, places, counts = np.unique(indices // span, return_inverse=True, return_counts=True)
    is_partial = counts < np.minimum(span, size - numbers * span)
    is_regular = np.array_equal(places, np.arange(len(places)) // span)
    is_first = indices % block == 0
    owned = ranges_of(indices[is_first] // block)
    return AxisBlocks(numbers, places, is_partial, span if is_regular else None, owned, places[is_first])


def _span_of_a_scale(size: int, block: int) -> int:
    """Returns how many elements along an axis must have the same scale.

    On a CPU, Transformers works a block's size out from the number of scales, so it takes 192 rows for two blocks of
    96, without a word. Where it would, the blocks along that axis all get one scale, which is right for any reader.
    """
    is_misread = size % block and size % -(-size // block) == 0
    return size if is_misread else block
