"""Noticing NaNs and infinities among the values that a version changes."""

import numpy as np

from p2psync.codec.changes import Change
from p2psync.codec.dtypes import Array, frozen
from p2psync.codec.jit import brief_kernel, helper, kernel

# A value is not finite if, under the mask, its bits are the pattern. Floats of under 8 bits are always finite.
_MASK_AND_PATTERN: dict[str, Array] = {
    "BF16": np.array([0x7F80] * 2, np.uint16),
    "F16": np.array([0x7C00] * 2, np.uint16),
    **dict.fromkeys(["F32", "C64"], np.array([0x7F80 << 16] * 2, np.uint32)),
    "F64": np.array([0x7FF0 << 48] * 2, np.uint64),
    "F8_E4M3": np.array([0x7F] * 2, np.uint8),
    "F8_E5M2": np.array([0x7C] * 2, np.uint8),
    "F8_E8M0": np.array([0xFF] * 2, np.uint8),
    **dict.fromkeys(["F8_E4M3FNUZ", "F8_E5M2FNUZ"], np.array([0xFF, 0x80], np.uint8)),
}


def brings_nonfinite(change: Change, old: Array | None, dtype: str) -> bool:
    """Whether the change puts a NaN or an infinity where the segment `old` had other bits."""
    test = _MASK_AND_PATTERN.get(dtype)
    if test is None or not len(change.values):
        return False
    if change.positions is not None and change.values.dtype == test.dtype:
        return bool(_any_of_few_match(frozen(change.values), test))
    new = change.applied_to(old).view(test.dtype)  # a whole segment; or doubles, which change byte by byte
    if not _any_match(frozen(new), test):
        return False
    if old is None:
        return True
    changed = new[new != old.view(test.dtype)]
    return bool(_any_match(frozen(changed), test))


# The same scan twice: for the few values of a sparse change, releasing the GIL would cost more than the scan.
@kernel
def _any_match(values: Array, test: Array) -> bool:
    return _scan(values, test)


@brief_kernel
def _any_of_few_match(values: Array, test: Array) -> bool:
    return _scan(values, test)


@helper
def _scan(values: Array, test: Array) -> bool:
    mask = test[0]
    pattern = test[1]
    found = False
    for index in range(len(values)):
        found |= (values[index] & mask) == pattern  # no early exit, which would keep the loop from being vectorised
    return found
