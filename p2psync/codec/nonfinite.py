"""Noticing NaNs and infinities among the values that a version changes."""

from typing import NamedTuple

import numpy as np

from p2psync.codec.dtypes import Array, LaneArray
from p2psync.codec.jit import helper, kernel, wide
from p2psync.codec.rows import (
    ADDRESS,
    COUNT,
    LANE_WIDTH,
    NOWHERE,
    POSITIONS,
    VALUES,
    WIDTH,
    ChangeRows,
    SegmentRows,
    lane_types_in,
)
from p2psync.codec.simd import array_at


class NonfiniteBits(NamedTuple):
    """A value of some dtype is not finite if, under the mask, its bits are the pattern."""

    mask: int
    pattern: int


_ALWAYS_FINITE = NonfiniteBits(0, 0)  # integers, and floats of under 8 bits
_DOUBLE_EXPONENT = 0x7FF0 << 48
_DOUBLE_BYTES = 8
_NONFINITE_BITS = {
    "BF16": NonfiniteBits(0x7F80, 0x7F80),
    "F16": NonfiniteBits(0x7C00, 0x7C00),
    **dict.fromkeys(["F32", "C64"], NonfiniteBits(0x7F80 << 16, 0x7F80 << 16)),
    "F64": NonfiniteBits(_DOUBLE_EXPONENT, _DOUBLE_EXPONENT),
    "F8_E4M3": NonfiniteBits(0x7F, 0x7F),
    "F8_E5M2": NonfiniteBits(0x7C, 0x7C),
    "F8_E8M0": NonfiniteBits(0xFF, 0xFF),
    **dict.fromkeys(["F8_E4M3FNUZ", "F8_E5M2FNUZ"], NonfiniteBits(0xFF, 0x80)),
}


def nonfinite_bits_of(dtype: str) -> NonfiniteBits:
    return _NONFINITE_BITS.get(dtype, _ALWAYS_FINITE)


def find_nonfinite(old: SegmentRows, changes: ChangeRows, bits: Array) -> Array:
    """Returns, as bool, whether each change puts a NaN or an infinity where its old segment had other bits.

    `bits` is int64, with a row of `NonfiniteBits` for each.
    """
    found = np.zeros(len(old), np.bool_)
    for lane_type in lane_types_in(old):
        _find_in_rows(old, changes, bits, np.empty(0, lane_type), found)
    return found


@kernel
def _find_in_rows(segments: SegmentRows, changes: ChangeRows, bits: Array, like: LaneArray, found: Array) -> None:
    """Fills `found` for the segments whose lanes have the type of `like`."""
    for row in range(len(segments)):
        if segments[row, LANE_WIDTH] == like.itemsize:
            found[row] = brings_nonfinite(segments[row, ADDRESS], changes[row], bits[row, 0], bits[row, 1], like)


@helper
def brings_nonfinite(old_address: int, change: Array, mask: int, pattern: int, like: LaneArray) -> bool:
    """`find_nonfinite` for one of `ChangeRows`, in a segment whose lanes have the type of `like`."""
    if mask == 0:
        return False
    if like.itemsize == 1 and mask == _DOUBLE_EXPONENT:
        return _brings_nonfinite_double(old_address, change)
    is_whole = change[WIDTH] == 0
    count = change[COUNT] // like.itemsize if is_whole else change[COUNT]
    new = array_at(change[VALUES], count, like.dtype)
    if not _any_match(new, like.dtype.type(mask), like.dtype.type(pattern)):
        return False
    if not is_whole or old_address == NOWHERE:
        return True
    return _any_new_match(array_at(old_address, count, like.dtype), new, mask, pattern)


@helper
def _brings_nonfinite_double(old_address: int, change: Array) -> bool:
    """Doubles have lanes of one byte, so a sparse change has only some of each one's bytes."""
    if change[WIDTH] == 0:
        new = array_at(change[VALUES], change[COUNT] // _DOUBLE_BYTES, np.int64)
        if old_address == NOWHERE:
            return _any_match(new, _DOUBLE_EXPONENT, _DOUBLE_EXPONENT)
        return _any_new_match(array_at(old_address, len(new), np.int64), new, _DOUBLE_EXPONENT, _DOUBLE_EXPONENT)
    positions = array_at(change[POSITIONS], change[COUNT], np.uint32)
    values = array_at(change[VALUES], change[COUNT], np.uint8)
    index = 0
    while index < len(positions):
        start = wide(positions[index]) // _DOUBLE_BYTES * _DOUBLE_BYTES
        double = array_at(old_address + start, 1, np.int64)[0]
        while index < len(positions) and positions[index] < start + _DOUBLE_BYTES:
            shift = 8 * (wide(positions[index]) % _DOUBLE_BYTES)
            double = double & ~(0xFF << shift) | wide(values[index]) << shift
            index += 1
        if double & _DOUBLE_EXPONENT == _DOUBLE_EXPONENT:
            return True
    return False


@helper
def _any_match(values: Array, mask: int, pattern: int) -> bool:
    found = False
    for index in range(len(values)):
        found |= (values[index] & mask) == pattern  # no early exit, which would keep the loop from being vectorised
    return found


@helper
def _any_new_match(old: Array, new: Array, mask: int, pattern: int) -> bool:
    for index in range(len(new)):  # noqa: SIM110  # numba has no generator expressions
        if wide(new[index]) & mask == pattern and new[index] != old[index]:
            return True
    return False
