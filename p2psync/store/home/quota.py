"""Measuring a home's files, and keeping them under a limit."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

from p2psync.codec.dtypes import Array
from p2psync.store.home.home import Home
from p2psync.system.files import RawFile

SMALL_FILE_BYTES = 128 << 10  # set aside for the keys, the invite and the like

# A file only moves on to a later one of these, so one that moves during a count is not missed.
_FOLDERS = ("scratch", "log", "snapshot", "kept")
_FRESH_SECONDS = 1.0


def measure(home: Home) -> int:
    """The bytes in the folders that hold weights. A file with several names counts once."""
    return sum(dict(found for name in _FOLDERS for found in _sizes_by_inode(str(home / name))).values())


def _sizes_by_inode(folder: str) -> Iterator[tuple[int, int]]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False):
                    yield from _sizes_by_inode(entry.path)
                else:
                    found = entry.stat(follow_symlinks=False)
                    yield found.st_ino, found.st_size


class Quota:
    """Before the home grows past the limit, spare files give way. The store sees to it that the others fit.

    Any thread may call these methods.
    """

    def __init__(self, home: Home, limit: int | None = None) -> None:
        self._home = home
        self.limit = limit
        # In the order in which they give way. Each removes about so many bytes, and says whether it had any.
        self.spares: list[Callable[[int], bool]] = []
        self._at_most: int | None = None  # the last count, and all that was written since
        self._growing = threading.RLock()
        self._nameless = WeakKeyDictionary[RawFile, int]()  # the size that each may grow to
        self._recent: tuple[float, int] | None = None

    @property
    def used(self) -> int:
        """Up to a second old, so that it can be polled."""
        recent = self._recent
        now = time.monotonic()
        if recent is None or now > recent[0] + _FRESH_SECONDS:
            recent = self._recent = now, self._measure()
        return recent[1]

    @property
    def nameless_bytes(self) -> int:
        return sum(self._nameless.copy().values())

    def reserve(self, nameless: RawFile, size: int) -> None:
        """No listing shows such a file, so it counts at this size until it is released or closed."""
        self.grow(size - self._nameless.get(nameless, 0), lambda: self._nameless.update({nameless: size}))

    def release(self, nameless: RawFile) -> None:
        """Gives its blocks back at once, whoever else has it open."""
        with suppress(OSError):
            os.ftruncate(nameless.descriptor, 0)
        self._nameless.pop(nameless, None)

    def write(self, file: RawFile, offset: int, data: bytes | Array) -> None:
        self.grow(offset + len(data) - file.size, lambda: file.write(offset, data))

    def grow(self, size: int, write: Callable[[], object]) -> None:
        if self.limit is None:
            write()
            return
        with self._growing:  # or a count could miss bytes that were granted and not yet written
            self.free_up(max(size, 0))
            write()

    def free_up(self, size: int = 0) -> None:
        if self.limit is None:
            return
        most = self.limit - SMALL_FILE_BYTES - size
        with self._growing:
            if self._at_most is None or self._at_most > most:
                self._at_most = self._measure()
                for give_way in self.spares:
                    while self._at_most > most and give_way(self._at_most - most):
                        self._at_most = self._measure()
            self._at_most += size

    def _measure(self) -> int:
        return measure(self._home) + self.nameless_bytes
