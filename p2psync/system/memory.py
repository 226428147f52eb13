"""Memory that a node and its clients share by passing a file descriptor."""

import ctypes
import importlib
import mmap
import os
import secrets

import numpy as np
import psutil

from p2psync.codec.dtypes import Array
from p2psync.errors import NoRoomError
from p2psync.system.cgroups import free_under_limits
from p2psync.system.files import RawFile


def available_memory() -> int:
    """The bytes that this process can still take, by the host's memory and by every cgroup's limit."""
    on_host: int = psutil.virtual_memory().available
    return max(min([on_host, *free_under_limits()]), 0)


def require_memory(size: int, cure: str = "") -> None:
    """Raise `NoRoomError` unless `size` bytes are available.

    Pages are only claimed when written, so without this check the kernel would kill the node halfway.
    """
    if size > 0 and size > (available := available_memory()):
        shortage = f"the weights need {size / 1e9:.2f} GB of memory, and {available / 1e9:.2f} GB is available"
        raise NoRoomError(f"{shortage}: {cure}" if cure else shortage)


def release_freed_memory() -> None:
    """Give the system back what has been freed. glibc keeps tens of MB after a version that went whole."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


def growable_memory_file() -> RawFile | None:
    """Create a memfd, or return None off Linux. Unlike /dev/shm, which containers keep tiny, it has no own limit."""
    create = getattr(os, "memfd_create", None)
    return None if create is None else RawFile(create("p2psync"))


def shared_memory(size: int) -> RawFile:
    """Create a nameless file of this size in memory. Only the pages that are used take any."""
    file = growable_memory_file()
    if file is None:
        # multiprocessing.shared_memory wraps these two calls, but it starts a tracker process and hides the descriptor.
        posix = importlib.import_module("_posixshmem")
        name = f"/p2psync-{secrets.token_hex(8)}"
        file = RawFile(posix.shm_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode=0o600))
        posix.shm_unlink(name)
    os.ftruncate(file.descriptor, max(size, 1))
    return file


def map_memory(file: RawFile, size: int, writable: bool) -> Array:
    """Map a file as a flat uint8 array. The mapping lasts for as long as the array or any view of it."""
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    return np.frombuffer(mmap.mmap(file.descriptor, max(size, 1), access=access), np.uint8)[:size]
