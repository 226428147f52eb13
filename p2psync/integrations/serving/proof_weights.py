"""The altered weights that the proof writes. They move the logprobs, but every kernel can still compute with them."""

import re

import numpy as np

from p2psync.codec.dtypes import Array, Layout, layout_of
from p2psync.codec.table import Entry

# The first that matches a tensor's name is its part. Engines pack and fuse each of them with code of its own.
_PARTS = {
    "experts": re.compile(r"(?<!shared_)experts?\."),
    "attention layers": re.compile(r"(attn|attention|mixer)\."),
    "feed-forward layers": re.compile(r"(mlp|ffn|feed_forward)\."),
    "other tensors": re.compile(""),
}
_PACKED_WEIGHTS = re.compile(r"(weight|weight_packed|_blocks)$")
_PACKED_DTYPES = ("U8", "I8", "U32", "I32", "F4")
_STRIDE = 17  # odd, so that every row and column of a matrix gets its share
_F64 = Layout(8, 52, 0x7FF)


def part_of(entry: Entry) -> str | None:
    """The part of the model that a tensor belongs to. None for one that must stay as it is, like a table of indices."""
    is_packed = entry.dtype in _PACKED_DTYPES and len(entry.shape) > 1 and _PACKED_WEIGHTS.search(entry.name)
    if entry.is_file or not entry.size or not (is_packed or _float_layout(entry)):
        return None
    return next(part for part, pattern in _PARTS.items() if pattern.search(entry.name))


def altered(entry: Entry, content: Array) -> Array:
    """Returns a copy of some of a tensor's bytes, as uint8, with one value in `_STRIDE` changed.

    The tensor must belong to a part of the model.
    """
    content = content.copy()
    layout = _float_layout(entry)
    if layout is None:
        content[::_STRIDE] ^= 0x88  # the top bit of a quantised value, whether it has 4 bits or 8
        return content
    values = content.view(f"u{layout.width}")[::_STRIDE]
    exponents = (values >> layout.exponent_shift) & layout.exponent_mask
    is_ordinary = (exponents > 1) & (exponents < layout.exponent_mask)
    if len(entry.shape) > 1 and "scale" not in entry.name:
        values[is_ordinary] ^= 1 << (8 * layout.width - 1)  # the sign, so activations keep their size
    else:
        values[is_ordinary] -= 1 << layout.exponent_shift  # halved, since a scale or a variance must keep its sign
    # A new adapter is all zeros on one side, and then nothing on its other side shows.
    small = (layout.exponent_mask // 2 - 4) << layout.exponent_shift  # about 1/16
    values[exponents == 0] = np.array(small, values.dtype)
    return content


def _float_layout(entry: Entry) -> Layout | None:
    layout = _F64 if entry.dtype == "F64" else layout_of(entry.dtype)
    return layout if layout.exponent_mask else None
