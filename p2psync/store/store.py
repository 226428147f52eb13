"""What a follower's replica and a relay's archive have in common: a home's snapshot and log, and a tip that moves.

One thread at a time may call the methods that change a store. Those that serve may run beside it.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

from p2psync.codec import dense
from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.manifest import Manifest
from p2psync.codec.table import Source, Table
from p2psync.errors import Error, FormatError
from p2psync.protocol.messages import ManifestData, SegmentData
from p2psync.protocol.records import NOTHING, Header, Position, Seal
from p2psync.store.assembly import Assembly, cost_of_assembling
from p2psync.store.disk.contents import Contents
from p2psync.store.disk.patch_log import PatchLog, StoredPatch
from p2psync.store.disk.replay import replay
from p2psync.store.disk.retained_versions import RetainedVersions
from p2psync.store.disk.snapshot import ReplacementPack, SealedManifest, Snapshot
from p2psync.store.home.disk_budget import (
    CompactionNeededError,
    DiskLimitError,
    DiskNeeds,
    bytes_for_next_patches,
    describe_refusal,
    require_disk,
)
from p2psync.store.home.home import Home
from p2psync.store.home.quota import Quota
from p2psync.store.retention import Limits, Retention, needs_compaction, patches_to_keep, versions_to_keep
from p2psync.swarm.events import Outcome, StoreState

logger = logging.getLogger(__name__)

W_co = TypeVar("W_co", bound=Contents, covariant=True)
PinUser: TypeAlias = Literal["peers", "mirror"]


class Version(NamedTuple, Generic[W_co]):
    seal: Seal
    weights: W_co


class Verified(NamedTuple):
    """A patch that leads to its signed root. Once it is recorded, `commit` moves the tip."""

    sealed: SealedManifest
    commit: Callable[[], None]


class Store(ABC):
    medium: str  # where its weights are, for messages

    def __init__(self, home: Home, root_key: bytes, threads: int, limits: Limits) -> None:
        home.clear_litter()
        self.home = home
        self.threads = threads
        self.limits = limits
        self.quota = Quota(home, limits.max_disk)
        self._shelves = RetainedVersions(home, root_key)
        self.log = PatchLog(home, root_key, self.quota)
        self._snapshot = Snapshot(home, root_key, self.quota)
        # Each says whether there were any. The mirror's goes last, or a slow bucket would never get a snapshot.
        self.drop_pins: dict[PinUser, Callable[[], bool]] = {"peers": lambda: False, "mirror": lambda: False}
        self.quota.evictors = [
            self._drop_old_patches,
            lambda _: self.drop_pins["peers"](),
            self._drop_shelf,
            lambda _: self.drop_pins["mirror"](),
        ]
        self.log.admit = self._admit
        self._whole: tuple[Seal, ...] = ()  # the versions that the snapshot and the log can rebuild
        self._has_slack = True  # a compaction may leave less on disk
        self._awaited_bytes = 0  # of a patch that needs room
        self.current: Version[Contents] | None = None  # whole
        self.tip: Version[Contents] | None = None  # the same, or a later version that is being assembled
        self.floor = max(home.position("floor"), self.log.newest_named, self._snapshot.newest_named)
        self.is_suspect = False  # a segment was seen not to match its hash
        self._assembly: Assembly | None = None  # of the tip, unless that is current
        self._switching = threading.Lock()
        self._scrubbed = 0
        self.retention = Retention()  # settled below, before anything is pruned by it
        self._restore()
        if self.tip is not None:
            self.require_disk(self.tip.weights.table.size)  # before anything gives way to a limit that is a mistake
        self.retention = self._settle_retention()
        self.quota.free_up()

    @property
    def held(self) -> Seal | None:
        return None if (current := self.current) is None else current.seal

    @property
    def kept(self) -> list[Position]:
        """Oldest first. It reads no file."""
        return sorted({seal.position for seal in (*self._whole, *self._shelves.seals)})

    @property
    def tip_segments(self) -> int:
        return 0 if (tip := self.tip) is None else len(tip.weights.hashes)

    @property
    def oldest_usable(self) -> Position:
        if self._assembly is not None:
            return self._assembly.oldest_usable
        return NOTHING if self.tip is None else self.tip.seal.position

    def state(self) -> StoreState:
        if self.tip is None:
            return StoreState()
        seal, weights = self.tip
        log = self.log.run_ending_at(seal)
        origin = self._snapshot.origin
        return StoreState(
            held=NOTHING if self.current is None else self.current.seal.position,
            tip=seal,
            table=weights.table.digest,
            segments=len(weights.hashes),
            missing=frozenset(weights.missing),
            oldest_usable=self.oldest_usable,
            log=log,
            has_origin=origin is not None and bool(log) and log[0].header.parent <= origin.seal.position,
        )

    def serve_segment(self, table: bytes, index: int) -> SegmentData:
        """From the tip if that has it, so that newcomers can feed each other, or else from the current version."""
        found = self._read_to_serve(table, index)
        if found is None:
            return SegmentData(table, index, NOTHING, b"")
        (seal, weights), content = found
        return SegmentData(table, index, seal.position, dense.encode(content, weights.table.segments[index].layout))

    def serve_manifest(self, origin: bool) -> ManifestData | None:
        with self._switching:
            current = self.current
            newest = None if current is None else SealedManifest(current.seal, current.weights.manifest())
        sealed = self._snapshot.origin if origin else newest
        return None if sealed is None else ManifestData(sealed.seal.raw, sealed.manifest.encode())

    def record(self, sealed: SealedManifest, patch: StoredPatch) -> None:
        """Put a verified version on disk. Its commit must follow."""
        if sealed.seal.header.parent == NOTHING:
            self._shelve(sealed.seal)
            self._snapshot.set_origin(sealed)
        self._snapshot.sync()  # now, so that the commit needs no disk and cannot stop halfway
        self.log.append(sealed.seal, patch)
        self._copy_floor(sealed.seal.position)
        self._has_slack = True
        self._awaited_bytes = 0

    def require_disk(self, model_bytes: int) -> None:
        """Raises `NoRoomError` if `max_disk` is too small for a model of this size."""
        require_disk(self.limits.max_disk, model_bytes)

    def compact_to_fit(self, patch_bytes: int) -> None:
        """Compact now, if a patch of this size would otherwise have to wait. A trainer's own cannot."""
        self._awaited_bytes = patch_bytes
        while self.tip is not None and not self._fits(self.tip, patch_bytes) and self.maintain():
            pass

    def scrub(self) -> None:
        """Check the next segment in turn, so that damage shows before anyone asks. It sets `is_suspect` if so."""
        if (tip := self.tip) is not None and tip.weights.hashes:
            self._read_to_serve(tip.weights.table.digest, self._scrubbed % len(tip.weights.hashes))
            self._scrubbed += 1

    def estimate_fetch(self, manifest: Manifest) -> int:
        return cost_of_assembling(manifest, self._local_sources(), self._snapshot, self.threads)

    def offer_segment(self, segment: SegmentData) -> Outcome:
        if self._assembly is None or segment.table != self._assembly.weights.table.digest:
            return Outcome.RETRY
        outcome = self._assembly.offer(segment.index, segment.position, segment.payload)
        self._promote_if_whole()
        return outcome

    @abstractmethod
    def require_memory(self, model_bytes: int) -> None:
        """Raises `NoRoomError` if a first version of this size would be refused after its download."""

    @abstractmethod
    def decode_ahead(self, patch: StoredPatch, last_part: int) -> None:
        """Do what can be done for `verify` with a patch's first parts. It follows the tip."""

    @abstractmethod
    def forget_decoded(self) -> None:
        """Free what `decode_ahead` made. That must happen whenever the tip moves."""

    @abstractmethod
    def verify(self, seal: Seal, patch: StoredPatch) -> Verified:
        """For a whole patch that follows the tip."""

    @abstractmethod
    def has_memory_to_assemble(self, table: Table) -> bool:
        """Without withdrawing the current version first."""

    @abstractmethod
    def assemble(self, sealed: SealedManifest, ready_at: Position = NOTHING) -> None:
        """Skip ahead. No version before `ready_at` becomes current."""

    @abstractmethod
    def find_damage(self) -> list[int]:
        """Segments of the tip that no longer match their hashes. Call it again while `is_suspect`."""

    @abstractmethod
    def withdraw(self, damaged: Iterable[int]) -> None:
        """Be not ready, and treat the tip as an assembly that lacks these segments. No client may be reading."""

    @abstractmethod
    def maintain(self) -> bool:
        """Do a short piece of housekeeping on disk. Whether there is more."""

    @abstractmethod
    def _start_from(self, base: SealedManifest) -> None:
        """Make the snapshot's base the tip, with the segments that the packs hold."""

    @abstractmethod
    def _read_to_serve(self, table: bytes, index: int) -> tuple[Version[Contents], Array] | None:
        """A copy that matches its hash, and the version that it is of."""

    def _version_with(self, table: bytes, index: int) -> Version[Contents] | None:
        """With `_switching` held."""
        for version in (self.tip, self.current):
            if version is not None and version.weights.table.digest == table and version.weights.has(index):
                return version
        return None

    def _local_sources(self) -> list[Source]:
        return list(dict.fromkeys(version.weights for version in (self.tip, self.current) if version is not None))

    def _rebase(self, sealed: SealedManifest) -> None:
        """From now on a restart begins at this version, and the log is of no use."""
        if sealed.seal.header.parent == NOTHING:
            self._snapshot.set_origin(sealed)
        if sealed.seal.position < self.floor:  # the names of the files will no longer show how far this node had come
            self.home.save_position("floor", self.floor)
        self._shelve(sealed.seal)
        self._snapshot.set_base(sealed)
        self._whole = ()
        self._has_slack = True
        self._copy_floor(sealed.seal.position)

    def _replace_snapshot(self, pack: ReplacementPack, base: SealedManifest, whole_from: Position) -> None:
        """The end of a compaction. The new pack leads to no version before `whole_from`."""
        assert self.tip is not None
        self._shelve(self.tip.seal, whole_from)
        self._snapshot.replace(pack, base)
        self._whole = tuple(seal for seal in self._whole if seal.position >= whole_from)
        self._has_slack = self.tip.seal.position > base.seal.position

    def _shelve(self, tip: Seal, staying_from: Position | None = None) -> None:
        """Before the snapshot and the log lose their versions, or those before `staying_from`."""
        wanted = self._prune_shelves(tip) - {seal.position for seal in self._shelves.seals}
        if any(staying_from is None or position < staying_from for position in wanted):
            seals = list(self._whole)
            base = self._snapshot.base_position
            patches = [seal for seal in self.log.run_ending_at(seals[-1]) if seal.position > base]
            self._snapshot.sync()
            self.quota.grow(sum(len(seal.raw) + 8 for seal in seals), lambda: self._shelves.add(seals, base, patches))

    def _prune_shelves(self, tip: Seal) -> set[Position]:
        """Returns the versions to keep that the snapshot and the log have."""
        own = {seal.position for seal in self._whole}
        wanted = versions_to_keep([*self._shelves.seals, *self._whole], tip, self.retention)
        self._shelves.keep_only(wanted - own)
        return wanted & own

    def _drop_old_patches(self, size: int) -> bool:
        return self.log.drop_oldest(size, self._snapshot.base_position)

    def _drop_shelf(self, _: int) -> bool:
        if seals := self._shelves.drop_oldest():
            level = logging.INFO if self.retention.number is None else logging.WARNING
            logger.log(level, "max_disk leaves no room to keep versions before %d", seals[-1].position.version)
        return bool(seals)

    def _needs(self, model_bytes: int) -> DiskNeeds:
        """From any thread."""
        tip = self.tip
        base = self._snapshot.base_position
        to_come = 0
        if tip is not None:
            model_bytes = max(model_bytes, tip.weights.table.size)
            to_come = min(len(tip.weights.missing) * SEGMENT_BYTES, tip.weights.table.size)
        replayed = sum(seal.patch_bytes for seal in self.log.seals if seal.position > base)
        return DiskNeeds(model_bytes, self._snapshot.size + replayed + to_come)

    def _fits(self, tip: Version[Contents], patch_bytes: int) -> bool:
        limit = self.limits.max_disk
        return limit is None or self._needs(tip.weights.table.size).with_patches(patch_bytes) <= limit

    def _admit(self, header: Header, size: int) -> None:
        """From any thread. Patches must leave room for a compaction, or the log could never shrink again."""
        if (limit := self.limits.max_disk) is None:
            return
        self.require_disk(header.model_bytes)
        others = sum(patch.file.size for it, patch in self.log.in_transit().items() if it != header.attempt)
        needs = self._needs(header.model_bytes)
        if needs.with_patches(size + others) <= limit:
            return
        self._awaited_bytes, version, tip = size + others, header.position.version, self.tip
        if needs.with_patches(size) <= limit or (tip is not None and (self._has_slack or tip.weights.missing)):
            raise CompactionNeededError(
                f"max_disk leaves no room for the patch of version {version} until a compaction"
            )
        raise DiskLimitError(describe_refusal(limit, version, needs.model_bytes))

    def _copy_floor(self, on_disk: Position) -> None:
        """Without it, a home that lost its newest file would pass for a whole one of the version before."""
        if on_disk >= self.floor:
            self.home.copy_position("floor", on_disk)

    def _is_compaction_due(self, tip: Version[Contents]) -> bool:
        log = self.log.run_ending_at(tip.seal)
        snapshot = self._snapshot
        size = tip.weights.table.size
        is_long = needs_compaction(log, snapshot.base_position, snapshot.size, size, self.retention.number)
        return is_long or self._is_cramped(tip)

    def _is_cramped(self, tip: Version[Contents]) -> bool:
        """Whether `max_disk` calls for a compaction."""
        ahead = bytes_for_next_patches(self.log.seals, tip.weights.table.size)
        return self._has_slack and not self._fits(tip, max(self._awaited_bytes, ahead))

    def _trim_log(self, tip: Version[Contents]) -> None:
        log = self.log.run_ending_at(tip.seal)
        base = self._snapshot.base_position
        self.log.keep_only(patches_to_keep(log, base, tip.weights.table.size, self.retention.number))
        self._prune_shelves(tip.seal)

    def _settle_retention(self) -> Retention:
        """The one that was given, or else the stored one, or else one that keeps what the home has."""
        given = self.limits.keep_versions
        stored = self.home.retention()
        if given is not None:
            retention = Retention(None if given == "default" else given)
        else:
            retention = stored or Retention.of_all([*self._shelves.seals, *self._whole])
        if retention != stored:
            with suppress(OSError):  # a node must start on a full disk, and the next start then keeps what it finds
                self.home.save_retention(retention)
        return retention

    def _restore(self) -> None:
        def apply(_: None, seal: Seal) -> None:
            patch = self.log.find(seal.attempt)
            if patch is None:
                raise FormatError("it cannot be opened")
            self.verify(seal, patch).commit()

        def warn(seal: Seal, error: Error) -> None:
            logger.warning("the patch of version %d is damaged on disk: %s", seal.position.version, error)

        logged = [seal for seal in self.log.seals if seal.position > self._snapshot.base_position]
        for _ in replay(self._snapshot.base(), logged, self._start_from, apply, warn):
            pass  # each step moves the tip
        if self.current is None and self.floor != NOTHING:
            logger.warning("the home does not hold all of version %d; peers will be asked", self.floor.version)
            try:
                self.home.save_position("floor", self.floor)
            except OSError:
                if self.home.position("floor") < self.floor:  # else its copy will do while the disk is full
                    raise
        self.log.keep_only(self.log.run_ending_at(None if self.tip is None else self.tip.seal))
        self.log.drop_unreadable()
        self._snapshot.drop_other_bases()

    def _promote_if_whole(self) -> None:
        """A damaged home may replay to an older version than it once reported. That one is never made current."""
        self._note_if_whole()
        if self.tip is not None and not self.tip.weights.missing and self.tip.seal.position >= self.floor:
            self._snapshot.sync()
            with self._switching:
                self._promote()
            self.floor = self.tip.seal.position

    def _note_if_whole(self) -> None:
        if (tip := self.tip) is not None and not tip.weights.missing and tip.seal not in self._whole[-1:]:
            self._whole = (tip.seal,) if tip.seal.header.parent == NOTHING else (*self._whole, tip.seal)

    def _promote(self) -> None:
        """With `_switching` held."""
        self.current = self.tip
        self._assembly = None
