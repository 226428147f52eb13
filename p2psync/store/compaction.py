"""Writing a new snapshot a few segments at a time, between commits."""

from p2psync.codec import dense
from p2psync.codec.manifest import hash_segment
from p2psync.codec.pool import for_each
from p2psync.errors import MismatchError
from p2psync.protocol.records import Seal
from p2psync.store.snapshot import SealedManifest, Snapshot
from p2psync.store.weights import Weights

_STEP_BYTES = 16 << 20  # a publish or a commit waits for one step at most


class Compaction:
    def __init__(self, weights: Weights, seal: Seal, snapshot: Snapshot, threads: int) -> None:
        self.weights, self._snapshot, self._threads = weights, snapshot, threads
        self._start = SealedManifest(seal, weights.manifest())
        self._next = 0
        snapshot.start_pack()

    def step(self) -> bool:
        """Whether that was the last. Until then the old snapshot and the log stay as they are."""
        segments, first, size = self.weights.table.segments, self._next, 0
        while self._next < len(segments) and size < _STEP_BYTES:
            size, self._next = size + segments[self._next].size, self._next + 1
        try:
            for_each(self._write, range(first, self._next), self._threads)
            self._snapshot.sync()
        except (MismatchError, OSError):
            self._snapshot.drop_newest_pack()
            raise
        if self._next < len(segments):
            return False
        self._snapshot.set_base(self._start)
        self._snapshot.drop_older_packs()
        return True

    def _write(self, index: int) -> None:
        content, digest, segment = (
            self.weights.read(index),
            self.weights.hashes[index],
            self.weights.table.segments[index],
        )
        if hash_segment(content) != digest:
            raise MismatchError(f"{segment.entry.name!r} is damaged in memory")
        if not self._snapshot.has_in_newest_pack(digest):
            self._snapshot.add(index, digest, dense.encode(content, segment.layout))
