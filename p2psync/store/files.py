"""Files that survive a crash whole or not at all, and files that several threads read and write."""

import fcntl
import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from p2psync.codec.dtypes import Array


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
    with replacing(path) as file:
        file.write(data)


class RawFile:
    """An open file with no position of its own. It closes when its last user lets go, so none can lose it mid-read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def open(cls, path: Path, flags: int = os.O_RDONLY, mode: int = 0o600) -> "RawFile":
        return cls(os.open(path, flags, mode))

    @classmethod
    def create(cls, path: Path, mode: int = 0o600) -> "RawFile":
        return cls.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, mode)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        """Fewer bytes if the file ends first."""
        return os.pread(self.descriptor, length, offset)

    def read_array(self, offset: int, length: int) -> Array:
        data = self.read(offset, length)
        if len(data) != length:
            raise EOFError(f"a file ends {length - len(data):,} bytes early")
        return np.frombuffer(data, np.uint8)

    def write(self, offset: int, data: bytes | Array) -> None:
        written = os.pwrite(self.descriptor, data if isinstance(data, bytes) else data.data, offset)
        if written == (len(data) if isinstance(data, bytes) else data.nbytes):
            return
        view, offset = memoryview(bytes(data))[written:], offset + written
        while view:
            written = os.pwrite(self.descriptor, view, offset)
            view, offset = view[written:], offset + written

    def try_lock(self) -> bool:
        """Held until the file closes, or its process ends."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def sync(self) -> None:
        sync_descriptor(self.descriptor)
