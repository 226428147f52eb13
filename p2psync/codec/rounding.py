"""Casts fp32 to bf16, as nearly every trainer must, without the fresh memory that torch takes for each result."""

import numpy as np

from p2psync.codec.dtypes import ByteArray, LaneArray, frozen
from p2psync.codec.jit import kernel
from p2psync.codec.scratch import scratch

FP32_INFINITY = 0x7F800000


def round_to_bf16(masters: ByteArray) -> ByteArray | None:
    """Returns the bf16 bytes for fp32 bytes, valid until this thread's next call.

    Returns None if there is a NaN, and the caller then leaves the cast to torch.
    """
    rounded = scratch("rounded", len(masters) // 2)
    largest = round_lanes(frozen(masters.view(np.uint32)), rounded.view(np.uint16))
    return rounded if largest <= FP32_INFINITY else None


@kernel
def round_lanes(masters: LaneArray, rounded: LaneArray) -> int:
    """Rounds uint32 lanes into uint16 lanes, to nearest with ties to even. Returns the largest magnitude's bits."""
    largest = np.uint32(0)
    for index in range(len(masters)):
        bits = masters[index]
        largest = max(largest, np.uint32(bits & 0x7FFFFFFF))
        rounded[index] = np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return int(largest)
