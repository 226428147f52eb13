"""Measuring a home's files, and keeping them under a limit."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

from p2psync.codec.dtypes import Array
from p2psync.store.home.home import Home
from p2psync.system.files import RawFile

SMALL_FILE_BYTES = 128 << 10  # set aside for the keys, the invite and the like

_PAGE_BYTES = 8192  # that a write into a hole may take beyond its length
# A file only moves on to a later one of these, so one that moves during a count is not missed.
_FOLDERS = ("scratch", "log", "snapshot", "kept")


def measure(home: Home) -> int:
    """Count the bytes in the folders that hold weights. A file with several names counts once."""
    sizes: dict[int, int] = {}
    has_holes = home.has_share
    for name in _FOLDERS:
        sizes.update(_sizes_by_inode(str(home / name), has_holes))
    return sum(sizes.values())


def _sizes_by_inode(folder: str, has_holes: bool) -> Iterator[tuple[int, int]]:
    """Blocks are counted only where files have holes, since some file systems are slow to allot them."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False):
                    yield from _sizes_by_inode(entry.path, has_holes)
                else:
                    found = entry.stat(follow_symlinks=False)
                    yield found.st_ino, min(found.st_size, 512 * found.st_blocks) if has_holes else found.st_size


class Quota:
    """Keeps a home under `max_disk`, by evicting the files that it can do without before each write.

    It refuses no write: the store sees to it, with `disk_budget`, that the files which cannot be evicted fit. The store
    owns it, and any thread may call it.
    """

    def __init__(self, home: Home, limit: int | None = None) -> None:
        self._home = home
        self.limit = limit
        # Tried in order. Each removes about the given number of bytes, and returns whether it had any to remove.
        self.evictors: list[Callable[[int], bool]] = []
        self._at_most: int | None = None  # the last count, and all that was written since
        self._growing = threading.RLock()
        self._nameless = WeakKeyDictionary[RawFile, int]()  # the size that each may grow to
        self._mapped = WeakKeyDictionary[RawFile, int]()  # the files of weights that are kept on disk
        self.has_holes = False  # whether the files that are written may have
        self.used = 0  # bytes, as of the last `update_used`; reading it touches no disk

    def update_used(self) -> None:
        self.used = self._measure()

    @property
    def nameless_bytes(self) -> int:
        return sum(self._nameless.copy().values())

    @property
    def mapped_bytes(self) -> int:
        return sum(self._mapped.copy().values())

    def reserve_mapped(self, nameless: RawFile, size: int) -> None:
        """Count a mapped file of weights at this size, until it is closed."""
        self.grow(size, lambda: self._mapped.update({nameless: size}))

    def reserve(self, nameless: RawFile, size: int) -> None:
        """Count a file that no folder lists at this size, until it is released or closed."""
        self.grow(size - self._nameless.get(nameless, 0), lambda: self._nameless.update({nameless: size}))

    def release(self, nameless: RawFile) -> None:
        """Give a reserved file's blocks back at once, whoever else has it open."""
        with suppress(OSError):
            os.ftruncate(nameless.descriptor, 0)
        self._nameless.pop(nameless, None)

    def write(self, file: RawFile, offset: int, data: bytes | Array) -> None:
        growth = len(data) + _PAGE_BYTES if self.has_holes else offset + len(data) - file.size
        self.grow(growth, lambda: file.write(offset, data))

    def grow(self, size: int, write: Callable[[], object]) -> None:
        """Free up `size` bytes, and then call `write`, which may use them."""
        if self.limit is None:
            write()
            return
        with self._growing:  # or a count could miss bytes that were granted and not yet written
            self.free_up(max(size, 0))
            write()

    def free_up(self, size: int = 0) -> None:
        """Evict files until `size` more bytes fit or nothing is left to evict, and count those bytes as used."""
        if self.limit is None:
            return
        most = self.limit - SMALL_FILE_BYTES - size
        with self._growing:
            if self._at_most is None or self._at_most > most:
                self._at_most = self._measure()
                for evict in self.evictors:
                    while self._at_most > most and evict(self._at_most - most):
                        self._at_most = self._measure()
            self._at_most += size

    def _measure(self) -> int:
        return measure(self._home) + self.nameless_bytes + self.mapped_bytes
