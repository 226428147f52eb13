"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

# Casts for kernels. numba turns a mix of signed and unsigned into floats, so arithmetic is all in `wide` integers.
# It also checks each signed index for Python's negative indexing, so hot loops index with `unsigned`.
wide = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)


def kernel(function: F, nogil: bool = True) -> F:
    """Compile on first use, release the GIL, and keep the machine code on disk."""
    try:
        return cast(F, numba.njit(nogil=nogil, cache=True, error_model="numpy")(function))
    except RuntimeError:  # neither the install nor the user's cache folder can be written
        return cast(F, numba.njit(nogil=nogil, error_model="numpy")(function))


def brief_kernel(function: F) -> F:
    """For a microsecond of work, which is less than it can take to get the GIL back."""
    return kernel(function, nogil=False)


def helper(function: F) -> F:
    """A function that only kernels call. LLVM inlines it."""
    return cast(F, numba.njit(error_model="numpy", forceinline=True)(function))


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that emits LLVM code. Kernels call it without its first argument."""
    return cast(Callable[..., Any], numba.extending.intrinsic(function))
