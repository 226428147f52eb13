"""Scales and rounding, in torch operations. Each step is exact or correctly rounded, so all devices give the same bits.

A *maximum* is the largest magnitude in a block, as the int32 bits of an fp32. Among those, NaN is the largest.
"""

import torch

from p2psync.tensors import views
from p2psync.tensors.quantising.formats import INT4_OFFSET

MAGNITUDE_MASK = 0x7FFFFFFF

_MANTISSA_BITS = 23
# An fp8 scale is the smallest power of two under which the maximum is at most 464, which rounds to e4m3's largest, 448.
# vLLM would pick the same one for the result. Adding this carries into the exponent from just above 464 / 256.
_FP8_CARRY = 0x7FFFFF - 0x680000
_FP8_TOP_EXPONENT = 8
_FP8_LEAST_EXPONENT = 127 - 22  # biased. It is vLLM's least scale, and that of a block of zeros

_INT4_HALF_RANGE = 7.5  # as compressed-tensors has it
_INT4_LEAST_SCALE = 2.0**-24  # which fp16 still holds


def scales_for(maxima: torch.Tensor, weights: torch.dtype, scales: torch.dtype, is_int4: bool) -> torch.Tensor:
    """Returns the scale of each block, once its weights are cast. It is NaN if one of those is not finite."""
    largest = maxima.view(torch.float32).to(weights).float()
    if is_int4:
        found = (largest * (1 / _INT4_HALF_RANGE)).clamp_(min=_INT4_LEAST_SCALE).to(scales)
    else:
        exponents = ((largest.view(torch.int32) + _FP8_CARRY) >> _MANTISSA_BITS) - _FP8_TOP_EXPONENT
        found = (exponents.clamp_(min=_FP8_LEAST_EXPONENT) << _MANTISSA_BITS).view(torch.float32)
    # Devices differ in which NaN their arithmetic gives.
    views.as_integers(found).masked_fill_(~largest.isfinite(), _NAN_BITS[scales])
    return found


_NAN_BITS = {torch.float32: 0x7FC00000, torch.bfloat16: 0x7FC0, torch.float16: 0x7E00}


def row_maxima(rows: torch.Tensor, places: torch.Tensor, width: int | None, blocks: int) -> torch.Tensor:
    """Returns the maximum of each row within each block. `places` and `width` are as in `AxisBlocks`."""
    magnitudes = rows.float().view(torch.int32) & MAGNITUDE_MASK
    if width is None:
        found = magnitudes.new_zeros(len(rows), blocks)
        return found.scatter_reduce_(1, places.expand_as(magnitudes), magnitudes, "amax")
    if blocks == 1:
        return magnitudes.amax(1, keepdim=True)
    padded = torch.nn.functional.pad(magnitudes, (0, blocks * width - rows.shape[1]))
    return padded.reshape(len(rows), blocks, width).amax(2)


def encode(rows: torch.Tensor, weights: torch.dtype, scales: torch.Tensor, is_int4: bool, out: torch.Tensor) -> None:
    """Fills the uint8 `out` with the rows' values. `scales` is fp32, with one for each element, and is overwritten."""
    is_lost = scales.isnan()
    scaled = torch.div(rows.to(weights).float(), scales, out=scales).masked_fill_(is_lost, 0)
    if is_int4:
        nibbles = scaled.round_().clamp_(-INT4_OFFSET, INT4_OFFSET - 1).add_(INT4_OFFSET).to(torch.uint8)
        torch.bitwise_or(nibbles[:, ::2], nibbles[:, 1::2] << 4, out=out)
    else:
        out.view(torch.float8_e4m3fn).copy_(scaled)
