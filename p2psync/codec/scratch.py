"""Buffers that each thread uses again and again. Fresh ones would cost a page fault for every 4 KiB."""

import mmap
import threading
from collections.abc import Callable, Hashable
from functools import cache
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from p2psync.codec.dtypes import Array, ByteArray

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_local = threading.local()

_BRIEF_COPY_BYTES = 1 << 17  # a few microseconds


def scratch(purpose: str, size: int, dtype: DTypeLike = np.uint8) -> Array:
    """Returns `size` uninitialised items, valid until this thread asks for the same purpose again.

    A purpose must always be asked for with the same dtype.
    """
    buffer: Array | None = getattr(_local, purpose, None)
    if buffer is None or len(buffer) < size:
        buffer = untouched_bytes(size * np.dtype(dtype).itemsize).view(dtype)
        setattr(_local, purpose, buffer)
    return buffer[:size]


def for_each_thread(make: Callable[[K], T]) -> Callable[[K], T]:
    """Like `functools.cache`, but each thread has its own results. It is quicker than `scratch` for fixed sizes."""

    class ThreadCache(threading.local):
        """Each thread that uses it runs `__init__` anew."""

        def __init__(self) -> None:
            self.get = cache(make)

    caches = ThreadCache()
    return lambda key: caches.get(key)


def untouched_bytes(size: int) -> ByteArray:
    """Returns a buffer of which only the pages that get written take memory. NumPy's own would take 2 MiB at a time."""
    return np.frombuffer(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE), np.uint8)[:size]


def keep(part: Array) -> Array:
    """Copies part of a scratch buffer. NumPy's copy releases the GIL, and winning it back outlasts a small copy."""
    if part.nbytes > _BRIEF_COPY_BYTES:
        return part.copy()
    return np.frombuffer(bytearray(part.data), part.dtype)
