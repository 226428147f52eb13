"""Writing a new snapshot a few segments at a time, between commits."""

import threading
from collections.abc import Callable

import numpy as np

from p2psync.codec import dense
from p2psync.codec.dtypes import Array
from p2psync.codec.pool import for_each
from p2psync.errors import MismatchError
from p2psync.protocol.records import Position, Seal
from p2psync.store.disk.contents import Contents, Version
from p2psync.store.disk.disk_store import DiskStore
from p2psync.store.disk.snapshot import SealedManifest

_STEP_BYTES = 16 << 20  # a publish or a commit waits for one step at most


class Compaction:
    """One new snapshot in the making. It owns the new pack, which is removed if it fails or is dropped.

    The thread that changes the store calls `step` until that returns True. Until then the old snapshot and the log stay
    as they are.
    """

    def __init__(
        self,
        version: Version[Contents],
        read: Callable[[int], Array | None],
        disk: DiskStore,
        threads: int,
        cost: int = 1,
    ) -> None:
        """Begin a snapshot whose base is `version`.

        `read` returns a segment that it has checked, or None to leave it out. A higher `cost` makes the steps smaller.
        """
        self.weights = version.weights
        self.start = SealedManifest(version.seal, version.weights.manifest())
        self._read = read
        self._disk = disk
        self._threads = threads
        self._cost = cost
        self._indices: list[int] = np.flatnonzero(version.weights.selection.mask).tolist()
        self._next = 0
        self._pack = disk.snapshot.start_replacement()
        self._adding = threading.Lock()

    def step(self, tip: Seal, whole_from: Position) -> bool:
        """Write the next few segments, and return whether that finished the snapshot.

        If it does, the new pack leads to the versions from `whole_from` to `tip`.
        """
        segments = self.weights.table.segments
        first = self._next
        size = 0
        while self._next < len(self._indices) and size * self._cost < _STEP_BYTES:
            size += segments[self._indices[self._next]].size
            self._next += 1
        try:
            for_each(self._write, self._indices[first : self._next], self._threads)
            self._pack.sync()  # or the last step would wait for the whole model
            if self._next < len(self._indices):
                return False
            self._disk.replace_snapshot(self._pack, self.start, tip, whole_from)
        except (MismatchError, OSError):
            self._pack.discard()  # it may have failed for want of the very space that it takes
            raise
        return True

    def _write(self, index: int) -> None:
        content = self._read(index)
        digest = self.weights.hashes[index]
        if content is not None and digest not in self._pack.places:
            payload = dense.encode(content, self.weights.table.segments[index].layout)
            with self._adding:
                self._pack.add(index, digest, payload)
