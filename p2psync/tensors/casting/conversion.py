"""Casting floats that are held as bytes, to the very bits that torch gives. Dtypes have safetensors' names."""

import numpy as np
import torch

from p2psync.codec.dtypes import BITS, CASTABLE, Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.rounding import round_to_bf16

TORCH_FLOATS: dict[str, torch.dtype] = {dtype: getattr(torch, name) for dtype, name in CASTABLE.items()}


def converted(content: Array, dtype: str, target: str) -> Array:
    """Returns `content` in `target`, as new flat uint8. It works a segment at a time, so it needs little scratch."""
    result = np.empty(len(content) * BITS[target] // BITS[dtype], np.uint8)
    step = SEGMENT_BYTES * BITS[dtype] // BITS[target]
    for number, start in enumerate(range(0, len(content), step)):
        at = number * SEGMENT_BYTES
        result[at : at + SEGMENT_BYTES] = _converted_segment(content[start : start + step], dtype, target)
    return result


def _converted_segment(content: Array, dtype: str, target: str) -> Array:
    if (dtype, target) == ("F32", "BF16"):
        rounded = round_to_bf16(content)
        if rounded is not None:
            return rounded
    values = torch.from_numpy(content.copy()).view(TORCH_FLOATS[dtype])  # torch warns of a read-only array
    return values.to(TORCH_FLOATS[target]).view(torch.uint8).numpy()
