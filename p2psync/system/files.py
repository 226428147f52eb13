"""Files that survive a crash whole or not at all, and files that several threads read and write."""

import errno
import fcntl
import os
import re
import resource
import secrets
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.system.closing import close_descriptor

_TEMPORARY = re.compile(r"\..+\.[0-9a-f]{8}\.tmp")


def is_shortage(error: Exception) -> bool:
    """Whether an error is a lack of descriptors or memory. That passes, and says nothing about a file."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def sync_descriptor(descriptor: int) -> None:
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops at the drive's cache
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError:
            pass
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    RawFile.open(folder, os.O_RDONLY).sync()


def make_folder(folder: Path) -> None:
    """Make a folder and its parents durably. What is synced inside one is lost unless its name is on disk too."""
    for made in reversed([folder, *takewhile(lambda parent: not parent.exists(), folder.parents)]):
        made.mkdir(0o700 if made == folder else 0o777, exist_ok=True)
        try:
            sync_folder(made.parent)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL):  # a parent that is not ours
                raise


def remove_temporaries(folder: Path) -> None:
    """Remove the temporary files that a crash left. Nobody may be replacing a file in the folder."""
    for path in folder.iterdir():
        if _TEMPORARY.fullmatch(path.name) and path.is_file():
            path.unlink(missing_ok=True)


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` only if the block ends well."""
    temporary = temporary_beside(path)
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            sync_descriptor(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file durably, so that a crash leaves either the old content or the new."""
    with replacing(path) as file:
        RawFile(os.dup(file.fileno())).write(0, data)


class RawFile:
    """An open file that is read and written by offset, so that threads can share it.

    It owns its descriptor, and closes it when the last reference goes, so no thread can lose it during a read.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, close_descriptor, descriptor)

    @classmethod
    def open(cls, path: Path, flags: int = os.O_RDONLY, mode: int = 0o600) -> "RawFile":
        return cls(os.open(path, flags, mode))

    @classmethod
    def create(cls, path: Path, mode: int = 0o600) -> "RawFile":
        return cls.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, mode)

    @classmethod
    def nameless(cls, folder: Path) -> "RawFile":
        """Create a file that no folder lists, so that its space is freed however this process ends."""
        with tempfile.TemporaryFile(dir=folder) as file:
            return cls(os.dup(file.fileno()))

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        """Read `length` bytes, or fewer if the file ends first."""
        return os.pread(self.descriptor, length, offset)

    def read_array(self, offset: int, length: int) -> Array:
        """Read exactly `length` bytes into a new, read-only uint8 array."""
        data = self.read(offset, length)
        if len(data) != length:
            raise EOFError(f"a file ends {length - len(data):,} bytes early")
        return np.frombuffer(data, np.uint8)

    def write(self, offset: int, data: bytes | Array) -> None:
        written = os.pwrite(self.descriptor, data if isinstance(data, bytes) else data.data, offset)
        if written == (len(data) if isinstance(data, bytes) else data.nbytes):
            return
        view = memoryview(bytes(data))[written:]
        offset += written
        while view:
            written = os.pwrite(self.descriptor, view, offset)
            view = view[written:]
            offset += written

    def allocate(self, offset: int, length: int) -> None:
        """Claim disk space now, where the system can. A mapped file that meets a full disk later kills its writer."""
        if length and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.descriptor, offset, length)

    def try_lock(self) -> bool:
        """Take an exclusive lock if it is free. It is held until the file closes, or its process ends."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def sync(self) -> None:
        sync_descriptor(self.descriptor)


def allow_open_files(count: int) -> None:
    """Raise the soft limit on open files. The usual one, 1024 on Linux and 256 on macOS, is too low for a server."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
