"""The decorators that compile kernels with numba.

Python raises KeyboardInterrupt in whatever Python code the main thread runs next, and numba loses or garbles one that
is raised in its own Python code. So the main thread runs none of that code:

- It never compiles, or loads from the cache.
- A kernel that Python calls returns only numbers, and writes arrays into its arguments. To hand an array back, numba
  calls a Python function and does not check whether it raised.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar, cast

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

# Casts for kernels. numba turns a mix of signed and unsigned into floats, so arithmetic is all in `wide` integers.
# It also checks each signed index for Python's negative indexing, so hot loops index with `unsigned`.
wide = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)

_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # they take long to compile


def kernel(function: F, nogil: bool = True) -> F:
    """Compile on first use, release the GIL, and keep the machine code on disk."""
    try:
        dispatcher = numba.njit(nogil=nogil, cache=True, error_model="numpy")(function)
    except RuntimeError:  # neither the install nor the user's cache folder can be written
        dispatcher = numba.njit(nogil=nogil, error_model="numpy")(function)
    if numba.extending.is_jitted(dispatcher):  # it is not under NUMBA_DISABLE_JIT
        dispatcher.compile = partial(_compile_off_the_main_thread, dispatcher.compile)
    return cast(F, dispatcher)


def _compile_off_the_main_thread(compile_for: Callable[[object], object], signature: object) -> object:
    if threading.current_thread() is not threading.main_thread():
        return compile_for(signature)
    compiler = ThreadPoolExecutor(1, "p2psync-compiler")
    try:
        return compiler.submit(compile_for, signature).result()
    finally:
        compiler.shutdown(wait=False)  # after Ctrl-C it finishes alone, and the next call uses its work


def brief_kernel(function: F) -> F:
    """A kernel that keeps the GIL, for a microsecond of work. Winning the GIL back can take longer than that."""
    return kernel(function, nogil=False)


def helper(function: F) -> F:
    """A function that only kernels call. LLVM inlines it."""
    return cast(F, numba.njit(error_model="numpy", forceinline=True, **_NO_WRAPPERS)(function))


def kernel_part(function: F) -> F:
    """A part of one kernel, which numba pastes into it. As a `helper`, all that it calls would be compiled twice."""
    return cast(F, numba.njit(error_model="numpy", inline="always")(function))


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that emits LLVM code. Kernels call it without its first argument."""
    return cast(Callable[..., Any], numba.extending.intrinsic(function))
