"""`arithmetic`'s two passes over the weights, for a CPU, where torch converts to fp8 one value at a time.

`rows` is a contiguous matrix: uint16 for bf16, or uint32 for fp32 that is rounded to bf16 first. The other matrices
have as many rows. Each block is `width` columns wide, but for the last.
"""

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.jit import helper, kernel, unsigned

_SIGNLESS = 0x7FFFFFFF
_LEAST_NORMAL = (127 - 6) << 23  # of e4m3, as the bits of an fp32
_SUBNORMAL_SHIFTER = (127 + 14) << 23  # adding this fp32 rounds to a multiple of e4m3's least value, 2**-9
_REBIAS = (127 - 7) << 23
_INT4_ZEROS = 0x88


@helper
def _fp32_bits(lane: int, lane_bytes: int) -> np.uint32:
    """Returns a lane as the bits of an fp32 that bf16 can hold."""
    if lane_bytes == 2:
        return np.uint32(np.uint32(lane) << 16)
    return np.uint32(np.uint32(lane + 0x7FFF + (lane >> 16 & 1)) & 0xFFFF0000)


@kernel
def find_row_maxima(rows: Array, width: int, maxima: Array) -> None:
    shift = 32 - 8 * rows.itemsize
    mask = _SIGNLESS >> shift
    for row in range(len(rows)):
        for block in range(maxima.shape[1]):
            lanes = rows[row, block * width : (block + 1) * width]
            largest = rows.dtype.type(0)
            for index in range(len(lanes)):
                largest = max(largest, rows.dtype.type(lanes[index] & mask))
            maxima[row, block] = largest << shift


@kernel
def encode_fp8(rows: Array, width: int, scales: Array, out: Array) -> None:
    for row in range(len(rows)):
        for block in range(scales.shape[1]):
            lanes = rows[row, block * width : (block + 1) * width]
            codes = out[row, block * width : (block + 1) * width]
            inverse = np.float32(1) / scales[row, block]  # exact, since it is a power of two
            if np.isnan(inverse):
                codes[:] = 0
                continue
            for index in range(len(lanes)):
                codes[index] = _e4m3(_fp32_bits(lanes[index], rows.itemsize), inverse)


@helper
def _e4m3(bits: np.uint32, inverse: np.float32) -> np.uint8:
    """Returns the nearest value to the product, with ties to even. The product's magnitude must be at most 464."""
    magnitude = np.float32(np.uint32(bits & _SIGNLESS).view(np.float32) * inverse)
    own = magnitude.view(np.uint32)
    normal = np.uint32(own + (0x7FFFF - _REBIAS) + (own >> 20 & 1)) >> 20
    shifted = np.float32(magnitude + np.uint32(_SUBNORMAL_SHIFTER).view(np.float32)).view(np.uint32)
    code = np.uint32(shifted) if own < np.uint32(_LEAST_NORMAL) else np.uint32(normal)
    return np.uint8(code | np.uint32(bits >> 24 & 0x80))


@kernel
def encode_int4(rows: Array, width: int, scales: Array, out: Array) -> None:
    for row in range(len(rows)):
        for block in range(scales.shape[1]):
            lanes = rows[row, block * width : (block + 1) * width]
            pairs = out[row, block * width // 2 : (block + 1) * width // 2]
            scale = scales[row, block]
            if np.isnan(scale):
                pairs[:] = _INT4_ZEROS
                continue
            for index in range(len(pairs)):
                low = _nibble(_fp32_bits(lanes[unsigned(2 * index)], rows.itemsize), scale)
                high = _nibble(_fp32_bits(lanes[unsigned(2 * index + 1)], rows.itemsize), scale)
                pairs[index] = low | high << 4


@helper
def _nibble(bits: np.uint32, scale: np.float32) -> np.int32:
    value = np.int32(np.rint(np.uint32(bits).view(np.float32) / scale))
    return np.int32(min(max(value, np.int32(-8)), np.int32(7)) + 8)
