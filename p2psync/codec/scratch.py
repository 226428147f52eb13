"""Buffers that each thread uses again and again. Fresh ones would cost a page fault for every 4 KiB."""

import threading

import numpy as np
from numpy.typing import DTypeLike

from p2psync.codec.dtypes import Array

_local = threading.local()

_BRIEF_COPY_BYTES = 1 << 17  # a few microseconds


def scratch(purpose: str, size: int, dtype: DTypeLike = np.uint8) -> Array:
    """`size` items, good until this thread asks for the same purpose again."""
    buffer: Array | None = getattr(_local, purpose, None)
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size, dtype)
        setattr(_local, purpose, buffer)
    return buffer[:size]


def keep(part: Array) -> Array:
    """A copy of a part of a buffer. numpy's own lets go of the GIL, which takes longer to win back than a small one."""
    if part.nbytes > _BRIEF_COPY_BYTES:
        return part.copy()
    return np.frombuffer(bytearray(part.data), part.dtype)
