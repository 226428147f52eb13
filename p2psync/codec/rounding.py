"""fp32 to bf16, the cast that nearly every trainer needs, without the fresh memory that torch takes for each result."""

import numpy as np

from p2psync.codec.dtypes import Array, frozen
from p2psync.codec.jit import kernel
from p2psync.codec.scratch import scratch

_INFINITY = 0x7F800000


def round_to_bf16(masters: Array) -> Array | None:
    """From bytes to bytes that last until this thread calls again. None if there is a NaN: torch casts those."""
    rounded = scratch("rounded", len(masters) // 2)
    return rounded if _round(frozen(masters.view(np.uint32)), rounded.view(np.uint16)) <= _INFINITY else None


@kernel
def _round(masters: Array, rounded: Array) -> int:
    """To nearest, ties to even. Returns the largest magnitude's bits."""
    largest = np.uint32(0)
    for index in range(len(masters)):
        bits = masters[index]
        largest = max(largest, np.uint32(bits & 0x7FFFFFFF))
        rounded[index] = np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return int(largest)
