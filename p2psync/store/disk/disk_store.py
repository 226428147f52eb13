"""The files that hold a node's weights: adding to them, dropping them, and keeping them within `max_disk`."""

import math
from contextlib import suppress

from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.shares import Share
from p2psync.protocol.records import NOTHING, Header, Position, Seal
from p2psync.store.disk.contents import Contents, Version
from p2psync.store.disk.eviction import Eviction
from p2psync.store.disk.home_reader import HomeReader
from p2psync.store.disk.patch_log import PatchLog, StoredPatch
from p2psync.store.disk.retained_versions import RetainedVersions
from p2psync.store.disk.snapshot import ReplacementPack, SealedManifest, Snapshot
from p2psync.store.home.disk_budget import (
    CompactionNeededError,
    DiskLimitError,
    DiskNeeds,
    bytes_for_next_patches,
    describe_refusal,
    least_disk,
    require_disk,
)
from p2psync.store.home.home import Home, StoredShare
from p2psync.store.home.quota import SMALL_FILE_BYTES, Quota, measure
from p2psync.store.retention import Limits, Retention, needs_compaction, patches_to_keep, versions_to_keep


class DiskStore:
    """Owns a home's snapshot, log, retained versions and quota, and decides which of their files stay.

    Every node has the same files, whatever it holds in memory. `Store` and its compactor call this from the thread that
    changes the store, and pass in the tip and the floor. Any thread may call `admit` and read `kept`.
    """

    def __init__(self, home: Home, root_key: bytes, limits: Limits, has_mapped_file: bool = False) -> None:
        home.clear_leftovers()
        self._home = home
        self._root_key = root_key
        self._limits = limits
        self._has_mapped_file = has_mapped_file
        self._stored_share = home.share()
        self.quota = Quota(home, limits.max_disk)
        self._retained = RetainedVersions(home, root_key)
        self.log = PatchLog(home, root_key, self.quota)
        self.snapshot = Snapshot(home, root_key, self.quota)
        self.retention = Retention()  # until `settle_retention`, which comes before anything is pruned by it
        self.eviction = Eviction(self.log, self.snapshot, self._retained, lambda: self.retention)
        self.quota.evictors = self.eviction.steps()
        self.awaited_bytes = 0  # of a patch that is waiting for space
        self._whole: tuple[Seal, ...] = ()  # the versions that the snapshot and the log can rebuild
        self._can_shrink = True  # whether a compaction may leave less on disk

    @property
    def kept(self) -> list[Position]:
        """The versions that the disk can rebuild, oldest first. It reads no file."""
        return sorted({seal.position for seal in (*self._whole, *self._retained.seals)})

    def patches_after_base(self) -> list[Seal]:
        return [seal for seal in self.log.seals if seal.position > self.snapshot.base_position]

    def change_share(self, share: Share | None) -> None:
        """Hold another part of the weights from now on. The versions so far are kept with the part that they had."""
        old = self._stored_share
        self.quota.has_holes = share is not None
        if share == old.share:
            return
        reader = HomeReader(self._home / "snapshot", self._home / "log", self._root_key, old.share)
        seals = [it.seal for it in reader.whole_versions() if old.since < it.seal.position <= reader.newest_named]
        if seals:
            self._link_into_kept(seals)
        self._whole = ()
        since = seals[-1].position if seals else old.since
        self._stored_share = StoredShare(share, NOTHING if share is None else since)
        self._home.save_share(self._stored_share)

    # Adding versions

    def append(self, sealed: SealedManifest, patch: StoredPatch, floor: Position) -> None:
        """Make a verified patch durable."""
        self._allow(sealed.seal)
        if sealed.seal.header.parent == NOTHING:
            self._retain(sealed.seal)
            self.snapshot.set_origin(sealed)
        self.snapshot.sync()  # now, so that the commit needs no disk and cannot stop halfway
        self.log.append(sealed.seal, patch)
        self._copy_floor(sealed.seal.position, floor)
        self._can_shrink = True
        self.awaited_bytes = 0

    def prepare(self, seal: Seal, patch: StoredPatch) -> None:
        """Make an owner's verified share of a patch durable, without logging it."""
        self._allow(seal)
        self.snapshot.sync()
        self.log.prepare(seal, patch)

    def rebase(self, sealed: SealedManifest, floor: Position) -> None:
        """Make a restart begin at this version, to which the node is skipping. The log is then of no use."""
        self._allow(sealed.seal)
        if sealed.seal.header.parent == NOTHING:
            self.snapshot.set_origin(sealed)
        if sealed.seal.position < floor:  # the names of the files will no longer show how far this node had come
            self._home.save_position("floor", floor)
        self._retain(sealed.seal)
        self.snapshot.set_base(sealed)
        self._whole = ()
        self._can_shrink = True
        self._copy_floor(sealed.seal.position, floor)

    def note_whole(self, seal: Seal) -> None:
        """Count a version as one that the files can rebuild."""
        if seal in self._whole[-1:] or seal.position <= self._stored_share.since:
            return
        earlier = () if seal.header.parent == NOTHING else self._whole
        self._whole = (*earlier, seal)

    def _allow(self, seal: Seal) -> None:
        if seal.is_indexed:
            self._home.raise_format()

    def _copy_floor(self, on_disk: Position, floor: Position) -> None:
        """Record the newest version, or a home that lost its file would pass for a whole one of the version before."""
        if on_disk >= floor:
            self._home.copy_position("floor", on_disk)

    # Dropping versions

    def is_compaction_due(self, tip: Version[Contents]) -> bool:
        log = self.log.run_ending_at(tip.seal)
        snapshot = self.snapshot
        size = tip.weights.selection.footprint
        is_long = needs_compaction(
            log, snapshot.base_position, snapshot.size, size, self.retention.number, self.log.bytes_of
        )
        return is_long or self.is_short_of_space(tip)

    def replace_snapshot(self, pack: ReplacementPack, base: SealedManifest, tip: Seal, whole_from: Position) -> None:
        """End a compaction. The new pack leads to no version before `whole_from`."""
        self._retain(tip, whole_from)
        self.snapshot.replace(pack, base)
        self._whole = tuple(seal for seal in self._whole if seal.position >= whole_from)
        self._can_shrink = tip.position > base.seal.position

    def prune(self, tip: Version[Contents]) -> None:
        """Remove the patches and the retained versions that are no longer to be kept."""
        log = self.log.run_ending_at(tip.seal)
        base = self.snapshot.base_position
        size = tip.weights.selection.footprint
        self.log.keep_only(patches_to_keep(log, base, size, self.retention.number, self.log.bytes_of))
        self._prune_retained(tip.seal)

    def settle_retention(self) -> None:
        """Adopt the retention that was given, or else the stored one, or else one that keeps what the home has."""
        given = self._limits.keep_versions
        stored = self._home.retention()
        if given is not None:
            self.retention = Retention(None if given == "default" else given)
        else:
            self.retention = stored or Retention.of_all([*self._retained.seals, *self._whole])
        if self.retention != stored:
            with suppress(OSError):  # a node must start on a full disk, and the next start then keeps what it finds
                self._home.save_retention(self.retention)

    def _retain(self, tip: Seal, staying_from: Position | None = None) -> None:
        """Link the snapshot and the log into `kept/`, if they are about to lose a version that is to be kept.

        They lose those before `staying_from`, or all if that is None.
        """
        wanted = self._prune_retained(tip) - {seal.position for seal in self._retained.seals}
        if any(staying_from is None or position < staying_from for position in wanted):
            self._link_into_kept(list(self._whole))

    def _link_into_kept(self, seals: list[Seal]) -> None:
        base = self.snapshot.base_position
        patches = [seal for seal in self.log.run_ending_at(seals[-1]) if seal.position > base]
        list_bytes = sum(len(seal.raw) + 8 for seal in seals)
        self.snapshot.sync()
        self.quota.grow(list_bytes, lambda: self._retained.add(seals, base, patches))

    def _prune_retained(self, tip: Seal) -> set[Position]:
        """Remove the kept folders that are not needed. Returns the versions to keep that the snapshot and log have."""
        own = {seal.position for seal in self._whole}
        wanted = versions_to_keep([*self._retained.seals, *self._whole], tip, self.retention)
        self._retained.keep_only(wanted - own)
        return wanted & own

    # The disk budget

    def require(self, model_bytes: int) -> None:
        """Raise `NoRoomError` if `max_disk` is too small for weights of this size."""
        require_disk(self._limits.max_disk, model_bytes, model_bytes if self._has_mapped_file else 0)

    def require_room_for_earlier_share(self, tip: Seal) -> None:
        """Raise if the limit would evict a trainer's last version before its new nodes have taken it over."""
        limit = self._limits.max_disk
        share = self._stored_share.share
        if limit is None or share is None or share.globs or tip.position > self._stored_share.since:
            return
        if (used := measure(self._home) + SMALL_FILE_BYTES) > limit:
            raise DiskLimitError(
                f"max_disk is {limit:,} bytes, but {self._home} needs {used:,} until the trainer's other nodes have "
                f"their shares of version {tip.position.version}: publish one version with a higher limit"
            )

    def spare_for_mapping(self, model_bytes: int) -> float:
        """Return how many more bytes of mapped files the limit allows, beside what such weights need at the least."""
        limit = self._limits.max_disk
        return math.inf if limit is None else limit - least_disk(model_bytes) - self.quota.mapped_bytes

    def admit(self, tip: Version[Contents] | None, header: Header, size: int) -> None:
        """Raise unless a patch may grow to `size`. It must leave space for a compaction, or the log cannot shrink."""
        limit = self._limits.max_disk
        if limit is None:
            return
        model_bytes = header.model_bytes if self._stored_share.share is None else 0  # a share's size is the tip's
        self.require(model_bytes)
        in_transit = self.log.in_transit()
        others = sum(patch.written for attempt, patch in in_transit.items() if attempt != header.attempt)
        needs = self._needs(tip, model_bytes)
        if needs.with_patches(size + others) <= limit:
            return
        self.awaited_bytes = size + others
        version = header.position.version
        fits_alone = needs.with_patches(size) <= limit
        may_fit_later = tip is not None and (self._can_shrink or bool(tip.weights.missing))
        if fits_alone or may_fit_later:
            raise CompactionNeededError(
                f"max_disk leaves no room for the patch of version {version} until a compaction"
            )
        raise DiskLimitError(describe_refusal(limit, version, needs.model_bytes, self.quota.mapped_bytes))

    def fits(self, tip: Version[Contents], patch_bytes: int) -> bool:
        limit = self._limits.max_disk
        return limit is None or self._needs(tip, 0).with_patches(patch_bytes) <= limit

    def is_short_of_space(self, tip: Version[Contents]) -> bool:
        """Whether `max_disk` calls for a compaction."""
        ahead = bytes_for_next_patches(self.log.seals, tip.weights.selection.footprint, self.log.bytes_of)
        return self._can_shrink and not self.fits(tip, max(self.awaited_bytes, ahead))

    def can_compact_beside_a_spill(self, tip: Version[Contents] | None, model_bytes: int) -> bool:
        """Whether a compaction fits beside the largest spill, and the largest patch that may come with it."""
        limit = self._limits.max_disk
        if limit is None:
            return True
        in_transit = sum(patch.written for patch in self.log.in_transit().values())
        return self._needs(tip, model_bytes).with_patches(in_transit + 2 * model_bytes) <= limit

    def _needs(self, tip: Version[Contents] | None, model_bytes: int) -> DiskNeeds:
        to_come = 0
        if tip is not None:
            model_bytes = max(model_bytes, tip.weights.selection.footprint)
            to_come = min(len(tip.weights.missing) * SEGMENT_BYTES, tip.weights.selection.size)
        replayed = sum(map(self.log.bytes_of, self.patches_after_base()))
        mapped = self.quota.mapped_bytes or (model_bytes if self._has_mapped_file else 0)
        return DiskNeeds(model_bytes, self.snapshot.size + replayed + to_come + mapped)
