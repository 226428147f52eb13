"""When a store compacts, and where it reads the new snapshot's segments.

There are two ways, since weights in memory change in place and weights on disk do not. Both write the same files,
through `disk.compaction`.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial

from p2psync.codec.dtypes import Array
from p2psync.codec.table import Segment
from p2psync.errors import MismatchError
from p2psync.store.assembly import Assembly
from p2psync.store.damage import DamageFinder
from p2psync.store.disk.compaction import Compaction
from p2psync.store.disk.contents import Contents, Version
from p2psync.store.disk.delta_chain import DeltaChain
from p2psync.store.disk.disk_store import DiskStore
from p2psync.store.disk.disk_weights import DiskWeights
from p2psync.store.disk.snapshot import SealedManifest

_ROLL_COST = 4  # of compacting a segment from disk, after a long log, against one from memory


class Compactor(ABC):
    """Owns the compaction that is under way, if any. `Store` calls it from the thread that changes the store."""

    def __init__(self, disk: DiskStore, damage: DamageFinder, threads: int) -> None:
        self._disk = disk
        self._damage = damage
        self._threads = threads
        self._compaction: Compaction | None = None

    def abandon(self) -> None:
        """Drop the compaction that is under way, which removes its pack."""
        self._compaction = None

    @abstractmethod
    def step(self, tip: Version[Contents], assembly: Assembly | None) -> bool:
        """Do a short piece of compacting or pruning, and return whether there is more.

        `assembly` is None if the tip is the current version.
        """

    @abstractmethod
    def note_withdrawal(self) -> None:
        """Take note that the current version was withdrawn."""

    @abstractmethod
    def note_skip(self, tip: Version[Contents]) -> None:
        """Take note that the store has begun to skip ahead to `tip`."""


class MemoryCompactor(Compactor):
    """Reads each segment from the weights in memory as they are at that step, so a snapshot may mix versions.

    Damage stops the compaction, since the old files are then the better copy.
    """

    def step(self, tip: Version[Contents], assembly: Assembly | None) -> bool:
        if assembly is not None:
            if self._disk.is_short_of_space(tip):
                self._compact_download(tip, assembly)
            return False
        compaction = self._compaction
        self._compaction = None  # one that fails is not taken up again
        if compaction is None or compaction.weights is not tip.weights:
            compaction = self._start(tip) if self._disk.is_compaction_due(tip) else None
        try:
            # The last segments are read from the tip, so the new pack leads to no earlier version.
            if compaction is not None and not compaction.step(tip.seal, whole_from=tip.seal.position):
                self._compaction = compaction
                return True
        except MismatchError:
            self._damage.is_suspect = True
        self._disk.prune(tip)
        return False

    def note_withdrawal(self) -> None:
        self.abandon()

    def note_skip(self, tip: Version[Contents]) -> None:
        if self._disk.is_compaction_due(tip):  # a slow node goes from one skip to the next, with no time between
            self._compact_at_once(tip)

    def _start(self, tip: Version[Contents]) -> Compaction:
        return Compaction(tip, tip.weights.read_checked, self._disk, self._threads)

    def _compact_download(self, tip: Version[Contents], assembly: Assembly) -> None:
        self._compact_at_once(tip)
        if self._disk.snapshot.base_position == tip.seal.position:
            # Segments from before the tip are now of no use, as the frames that would move them on may go.
            assembly.chain = DeltaChain(self._disk.log, list(tip.weights.hashes))
            assembly.oldest_usable = tip.seal.position

    def _compact_at_once(self, tip: Version[Contents]) -> None:
        def read(index: int) -> Array | None:
            return tip.weights.read_checked(index) if tip.weights.has(index) else None

        with suppress(MismatchError, OSError):  # the old packs stay, and the next skip tries again
            compaction = Compaction(tip, read, self._disk, self._threads)
            while not compaction.step(tip.seal, whole_from=tip.seal.position):
                pass


class DiskCompactor(Compactor):
    """Rebuilds one fixed version from the files, so neither new patches nor a new table make it start again.

    It also runs while segments are missing, or a slow download would let the log grow without end. A damaged segment is
    left out, and fetched again.
    """

    def __init__(self, disk: DiskStore, damage: DamageFinder, threads: int) -> None:
        super().__init__(disk, damage, threads)
        self._has_seen_damage = False
        self._left_out: set[Segment] = set()  # the end of the compaction may leave these with no dense form

    def step(self, tip: Version[Contents], assembly: Assembly | None) -> bool:
        is_repaired = self._has_seen_damage and assembly is None
        if self._compaction is None and (is_repaired or self._disk.is_compaction_due(tip)):
            self._start(tip, assembly)
        compaction = self._compaction
        if compaction is not None:
            has_more = False
            try:
                has_more = not compaction.step(tip.seal, whole_from=compaction.start.seal.position)
            finally:
                if not has_more:
                    self._end(compaction.start, tip, assembly)
            if has_more:
                return True
        self._disk.prune(tip)
        return False

    def note_withdrawal(self) -> None:
        # Damage seldom comes alone. After the repair, a compaction finds the rest and retires the damaged files.
        if self._compaction is None:
            self._has_seen_damage = True

    def note_skip(self, tip: Version[Contents]) -> None:
        """Do nothing, since `step` also compacts during a download."""

    def _start(self, tip: Version[Contents], assembly: Assembly | None) -> None:
        self._compaction = Compaction(tip, partial(self._read, tip.weights), self._disk, self._threads, _ROLL_COST)
        self._has_seen_damage = False
        self._left_out = set()
        if assembly is not None:
            assembly.oldest_usable = tip.seal.position  # the frames before it are about to go

    def _end(self, start: SealedManifest, tip: Version[Contents], assembly: Assembly | None) -> None:
        self._compaction = None
        if self._disk.snapshot.base_position == start.seal.position:  # it finished, so the older packs are gone
            weights = tip.weights
            assert isinstance(weights, DiskWeights)
            weights.chain = weights.chain.since(start.seal.position, start.manifest.hashes)
            if assembly is not None:
                assembly.chain = weights.chain
        self._damage.suspect(self._left_out)

    def _read(self, weights: Contents, index: int) -> Array | None:
        segment = weights.table.segments[index]
        if weights.has(index):
            try:
                return weights.read_checked(index)
            except MismatchError:
                self._damage.suspect([segment])
        self._left_out.add(segment)
        return None
