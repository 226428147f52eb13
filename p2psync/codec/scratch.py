"""Buffers that each thread uses again and again. Fresh ones would cost a page fault for every 4 KiB."""

import threading

import numpy as np
from numpy.typing import DTypeLike

from p2psync.codec.dtypes import Array

_local = threading.local()

_BRIEF_COPY_BYTES = 1 << 17  # a few microseconds


def scratch(purpose: str, size: int, dtype: DTypeLike = np.uint8) -> Array:
    """Returns `size` uninitialised items, valid until this thread asks for the same purpose again.

    A purpose must always be asked for with the same dtype.
    """
    buffer: Array | None = getattr(_local, purpose, None)
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size, dtype)
        setattr(_local, purpose, buffer)
    return buffer[:size]


def keep(part: Array) -> Array:
    """Copies part of a scratch buffer. NumPy's copy releases the GIL, and winning it back outlasts a small copy."""
    if part.nbytes > _BRIEF_COPY_BYTES:
        return part.copy()
    return np.frombuffer(bytearray(part.data), part.dtype)
