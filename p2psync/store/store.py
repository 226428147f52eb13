"""A node's copy of the swarm's weights: which version it holds, and how that moves."""

import logging
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, cast

from p2psync.codec import dense
from p2psync.codec.dtypes import Array
from p2psync.codec.manifest import Manifest
from p2psync.codec.segment_set import SegmentSet
from p2psync.codec.shares import Selection, Share, select
from p2psync.codec.table import Source, Table
from p2psync.errors import Error, MismatchError
from p2psync.protocol.messages import ManifestData, SegmentData
from p2psync.protocol.records import NOTHING, Position, Seal
from p2psync.store.assembly import Assembly, copy_to_snapshot, cost_of_assembling, fill_in, gather, load_from_snapshot
from p2psync.store.compactors import DiskCompactor, MemoryCompactor
from p2psync.store.damage import DamageFinder
from p2psync.store.disk.contents import Contents, Version
from p2psync.store.disk.delta_chain import DeltaChain, FrameIndex
from p2psync.store.disk.disk_store import DiskStore
from p2psync.store.disk.disk_weights import DiskWeights
from p2psync.store.disk.kept_versions import copies_of
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.disk.patch_outline import PatchOutline, read_outline
from p2psync.store.disk.replay import replay
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.home.home import Home
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.decoder import PatchDecoder
from p2psync.store.memory.draft import Draft
from p2psync.store.memory.recent_changes import RecentChanges
from p2psync.store.memory.residence import Residence, WeightsAllocator
from p2psync.store.memory.weights import Weights
from p2psync.store.retention import ALWAYS_KEPT, NO_LIMITS, Limits, Retention
from p2psync.swarm.events import Outcome, ShareState, StoreState
from p2psync.system.files import RawFile

logger = logging.getLogger(__name__)


class VerifiedPatch(NamedTuple):
    """A patch that leads to its signed root. Once it is recorded, `commit` moves the tip."""

    sealed: SealedManifest
    commit: Callable[[], None]


class Store:
    """Holds the swarm's weights on disk, or its `share` of them, and decoded at their `residence` too.

    A worker or trainer keeps them decoded, as `Weights`, and decodes each patch into them. A relay does not:
    it checks a patch by its headers, and its `DiskWeights` rebuild a segment whenever it is read.

    The store is in one of three states:

    - Empty: there is no `tip`.
    - Assembling: the tip lacks segments, or is below `floor`. `current` is an earlier version in memory, or None.
    - Ready: the tip is `current`, the version that clients get.

    `verify`, `record` and a commit move the tip on by a patch, and `assemble` makes it skip ahead. `offer_segment`
    fills it in, and it becomes current as soon as it is whole. `withdraw` goes back to assembling.

    One thread at a time may call the methods that change the store, which the node does through `Jobs`. Those that
    serve may run beside it.
    """

    def __init__(
        self,
        home: Home,
        root_key: bytes,
        threads: int,
        residence: Residence,
        base_model: Source | None = None,
        limits: Limits = NO_LIMITS,
        share: Share | None = None,
    ) -> None:
        """Open a locked home, replay it, and remove what a crash or damage has made useless."""
        self.home = home
        self.threads = threads
        self.root_key = root_key
        self.residence = residence
        self.limits = limits
        self.disk = DiskStore(home, root_key, limits, residence is Residence.MAPPED_FILE)
        self.disk.change_share(share)
        self.quota = self.disk.quota
        self.allocator = WeightsAllocator(residence, home.scratch, self.disk)
        self.allocator.share = share
        self.allocator.is_trainers = home.position("reserved") != NOTHING or home.made_its_swarm()
        self.log = self.disk.log
        self.log.admit = lambda header, size: self.disk.admit(self.tip, header, size)
        self.current: Version[Contents] | None = None
        self.tip: Version[Contents] | None = None
        # The newest version that this node has held or reported. No earlier one becomes current.
        self.floor = max(home.position("floor"), self.log.newest_named, self.disk.snapshot.newest_named)
        self.has_readers = False  # whether any client has applied a version, and so may want changes
        self._base_model = base_model
        self._assembly: Assembly | None = None  # of the tip, unless that is current
        self._decoder: PatchDecoder | None = None
        self._recent = RecentChanges()
        self._damage = DamageFinder(threads)
        compactor = MemoryCompactor if self.is_in_memory else DiskCompactor
        self._compactor = compactor(self.disk, self._damage, threads)
        self._switching = threading.Lock()  # held while `tip`, `current` or the bytes in memory change
        self._scrubbed = 0
        self._replay()
        self._take_from_owners()
        self._repair_home()
        if self.tip is not None:
            # Before anything is evicted for a limit that is a mistake.
            self.require_disk(self.tip.weights.selection.footprint)
            self.disk.require_room_for_earlier_share(self.tip.seal)
        self.disk.settle_retention()
        self.quota.free_up()

    # What it holds

    @property
    def is_in_memory(self) -> bool:
        """Whether its versions are `Weights`, which clients can map, or else `DiskWeights`."""
        return self.residence is not Residence.NOWHERE

    @property
    def share(self) -> Share | None:
        return self.allocator.share

    @property
    def held(self) -> Seal | None:
        current = self.current
        return None if current is None else current.seal

    @property
    def current_in_memory(self) -> Version[Weights] | None:
        """`current`, for a caller that needs a store which `is_in_memory`."""
        return self._in_memory(self.current)

    @property
    def tip_in_memory(self) -> Version[Weights] | None:
        return self._in_memory(self.tip)

    @property
    def kept(self) -> list[Position]:
        return self.disk.kept

    @property
    def retention(self) -> Retention:
        return self.disk.retention

    @property
    def tip_segments(self) -> int:
        tip = self.tip
        return 0 if tip is None else len(tip.weights.selection.indices)

    @property
    def oldest_usable(self) -> Position:
        """The oldest version whose segments can be rolled forward to the tip."""
        if self._assembly is not None:
            return self._assembly.oldest_usable
        return NOTHING if self.tip is None else self.tip.seal.position

    def state(self) -> StoreState:
        """Describe the store to the swarm."""
        if self.tip is None:
            return StoreState()
        seal, weights = self.tip
        log = self.log.run_ending_at(seal)
        origin = self.disk.snapshot.origin
        share = None
        if self.share is not None:
            chunks = {logged.attempt: self.log.chunks_of(logged) for logged in log}
            share = ShareState(
                weights.selection.segments, SegmentSet.of(self._offered(weights)), weights.selection.size, chunks
            )
        elif holes := [at for at, logged in enumerate(log) if self.log.has_holes(logged)]:
            log = log[holes[-1] + 1 :]  # from when this home was partial; a whole node promises every chunk
        return StoreState(
            held=NOTHING if self.current is None else self.current.seal.position,
            tip=seal,
            table=weights.table.digest,
            segments=len(weights.hashes),
            missing=frozenset(weights.missing),
            oldest_usable=self.oldest_usable,
            log=log,
            has_origin=origin is not None and bool(log) and log[0].header.parent <= origin.seal.position,
            share=share,
        )

    def _offered(self, weights: Contents) -> Array:
        return weights.present()

    def _in_memory(self, version: Version[Contents] | None) -> Version[Weights] | None:
        assert self.is_in_memory
        return cast("Version[Weights] | None", version)

    # Serving, from any thread

    def serve_segment(self, table: bytes, index: int) -> SegmentData:
        """Serve from the tip if it has the segment, so that newcomers can feed each other, or else from `current`."""
        found = self._read_to_serve(table, index)
        if found is None:
            return SegmentData(table, index, NOTHING, b"")
        (seal, weights), content = found
        return SegmentData(table, index, seal.position, dense.encode(content, weights.table.segments[index].layout))

    def serve_manifest(self, origin: bool) -> ManifestData | None:
        """Serve the origin's manifest, or else that of the current version."""
        with self._switching:
            current = self.current
            newest = None if current is None else SealedManifest(current.seal, current.weights.manifest())
        sealed = self.disk.snapshot.origin if origin else newest
        return None if sealed is None else ManifestData(sealed.seal.raw, sealed.manifest.encode())

    def current_and_changes_since(self, root: bytes) -> tuple[Version[Weights] | None, list[ChangeSet] | None]:
        """Return the current version, and the changes that lead to it from `root`, or None if they are not kept."""
        with self._switching:
            current = self.current_in_memory
            if current is not None and root == current.seal.root:
                return current, []
            return current, self._recent.since(root)

    def _servable(self) -> list[Version[Contents] | None]:
        return [self.tip, self.current]

    def _read_to_serve(self, table: bytes, index: int) -> tuple[Version[Contents], Array] | None:
        """Return a version that has this segment, and a copy of it that matches its hash."""
        with self._switching:
            for version in self._servable():
                if version is not None and version.weights.table.digest == table and version.weights.has(index):
                    read = version.weights.prepare_read(index)
                    break
            else:
                return None
        try:
            return version, read()
        except MismatchError:
            self._damage.suspect([version.weights.table.segments[index]])
        except OSError:
            pass  # out of descriptors, say; the peer will ask again
        return None

    # Memory and disk space

    def require_disk(self, model_bytes: int) -> None:
        """Raise `NoRoomError` if `max_disk` is too small for a model of this size."""
        self.disk.require(model_bytes)

    def require_memory(self, model_bytes: int) -> None:
        """Raise `NoRoomError` if decoded weights of this size would not fit."""
        if self.is_in_memory:
            self.allocator.require(model_bytes)

    def require_capacity_to_publish(self, model_bytes: int) -> None:
        """Raise `NoRoomError` if a version of at least this size cannot be held, before the rest of it is read."""
        self.require_disk(model_bytes)
        if self.current is None or model_bytes > self.current.weights.selection.size:  # so it needs memory of its own
            self.require_memory(model_bytes)

    def has_memory_to_assemble(self, table: Table) -> bool:
        """Whether a version with this table fits in memory without the current one being withdrawn first."""
        if not self.is_in_memory or self._unfinished_weights_for(table) is not None:
            return True
        return self.allocator.fits(self.select(table).size)

    def admit_whole_patch(self, seal: Seal) -> None:
        """Raise at once if a patch will not fit. How much a partial node takes of an indexed one only shows later."""
        if self.share is None or not seal.is_indexed:
            self.log.admit(seal.header, seal.patch_bytes)

    def compact_to_fit(self, patch_bytes: int) -> None:
        """Compact now, if a patch of this size would otherwise have to wait. A trainer's own patch cannot wait."""
        self.disk.awaited_bytes = patch_bytes
        while self.tip is not None and not self.disk.fits(self.tip, patch_bytes) and self.maintain():
            pass

    def reserve_spill(self, file: RawFile, size: int, model_bytes: int) -> None:
        """Let a spill grow to `size`. It takes the space that `max_disk` leaves free for a compaction."""
        self.require_disk(model_bytes)
        if not self.disk.can_compact_beside_a_spill(self.tip, model_bytes):
            self._compactor.abandon()  # it starts again once the changes are committed
        self.quota.reserve(file, min(size, model_bytes))

    def reserve_own_spill(self, file: RawFile, size: int, model_bytes: int) -> None:
        """Let a trainer's spill grow. A compaction that its patch needs comes now, while the file is still small."""
        if self.limits.max_disk is not None:
            self.compact_to_fit(min(size, model_bytes))
        self.reserve_spill(file, size, model_bytes)

    # Applying a patch that follows the tip

    def select(self, table: Table) -> Selection:
        return select(table, self.share)

    def new_draft(self, base: Weights | None, table: Table, given: ChangeSet | None = None) -> Draft:
        return Draft(base, table, self.home.scratch, given, self.reserve_spill, self.allocator)

    def decode_ahead(self, patch: StoredPatch, last_part: int) -> None:
        """Decode a patch's first parts while the rest arrives, which leaves less for `verify`."""
        if not self.is_in_memory:
            return
        try:
            self._decoder_for(patch).decode_through(last_part)
        except (Error, OSError):
            self._decoder = None  # `verify` meets the same fault again

    def forget_decoded(self) -> None:
        """Free what `decode_ahead` made. That must happen whenever the tip moves."""
        self._decoder = None

    def verify(self, seal: Seal, patch: StoredPatch) -> VerifiedPatch:
        """Check that a whole patch leads to its signed root, or raise `FormatError` or `MismatchError`."""
        if self.is_in_memory:
            return self._verify_by_decoding(seal, patch)
        return self._verify_by_headers(seal, patch)

    def record(self, sealed: SealedManifest, patch: StoredPatch) -> None:
        """Put a verified version on disk. Its commit must follow."""
        self.disk.append(sealed, patch, self.floor)

    def commit(self, draft: Draft, sealed: SealedManifest, skipped: FrameIndex | None = None) -> None:
        """Write a draft to memory, and move the tip. If that is the current version, no client may be reading it.

        `skipped` has the frames of the segments that the tip lacks.
        """
        before = self.tip
        with self._switching:
            weights = draft.commit(sealed.manifest, self.threads)
            self.tip = Version(sealed.seal, weights)
            if before is not None and before is self.current and draft.is_in_place and weights.missing:
                self.current = None  # the patch was fetched for a smaller share
            elif before is not None and before is self.current and draft.is_in_place:
                self.current = self.tip
                self.floor = max(self.floor, sealed.seal.position)
                self._note_if_whole()
                self._remember_changes(before.seal.root, draft)
                return
        if self._assembly is None or not draft.is_in_place:
            self._assembly = self._new_assembly(weights, sealed.seal.position)
        elif skipped is not None:
            self._assembly.chain = self._assembly.chain.then(skipped)
        load_from_snapshot(weights, self.disk.snapshot, self.threads)
        self._promote_if_whole()

    def _verify_by_decoding(self, seal: Seal, patch: StoredPatch) -> VerifiedPatch:
        decoder = self._decoder_for(patch)
        self._decoder = None
        draft, sealed = decoder.finish(seal)
        return VerifiedPatch(sealed, partial(self.commit, draft, sealed, decoder.skipped_frames(sealed)))

    def _decoder_for(self, patch: StoredPatch) -> PatchDecoder:
        if self._decoder is None or self._decoder.patch is not patch:
            tip = self.tip_in_memory
            base = None if tip is None else tip.weights
            table = None if base is None else base.table
            self._decoder = PatchDecoder(patch, table, partial(self.new_draft, base), self.threads)
        return self._decoder

    def _remember_changes(self, from_root: bytes, draft: Draft) -> None:
        changes = draft.changes() if draft.owns_changes and self.has_readers else None
        takes_disk_budget = self.limits.max_disk and self.quota.nameless_bytes  # which a compaction needs
        if changes is None or takes_disk_budget:
            self._recent.clear()
        else:
            self._recent.add(from_root, changes, 0 if self.allocator.is_on_disk else draft.selection.size)

    def _verify_by_headers(self, seal: Seal, patch: StoredPatch) -> VerifiedPatch:
        base = None
        if self.tip is not None and seal.header.parent != NOTHING:
            base = cast(DiskWeights, self.tip.weights)
        outline = read_outline(patch, seal, base)
        return VerifiedPatch(SealedManifest(seal, outline.manifest), partial(self._commit_outline, seal, outline, base))

    def _commit_outline(self, seal: Seal, outline: PatchOutline, base: DiskWeights | None) -> None:
        if base is None:
            self._compactor.abandon()  # nothing before this patch is needed any more
        weights = DiskWeights.after_patch(outline, base, self.log, self.disk.snapshot, self.share)
        keeps_table = outline.frames.parents is None
        self._move_tip(Version(seal, weights), self.oldest_usable if keeps_table else seal.position)

    # Assembling a version from segments

    def estimate_fetch(self, manifest: Manifest) -> int:
        """Estimate the bytes that skipping ahead to this version would download."""
        indices = self.select(manifest.table).indices.tolist()
        return cost_of_assembling(manifest, indices, self._local_sources(), self.disk.snapshot, self.threads)

    def assemble(self, sealed: SealedManifest, ready_at: Position = NOTHING) -> None:
        """Skip ahead, beginning with the segments that are at hand. No version before `ready_at` becomes current."""
        self.require_disk(self.select(sealed.manifest.table).footprint)
        self._compactor.abandon()
        tip = Version(sealed.seal, self._gather(sealed.manifest))
        self.disk.rebase(sealed, self.floor)
        self.floor = max(self.floor, ready_at)
        self._move_tip(tip, tip.seal.position)
        self.log.keep_only(())
        self._compactor.note_skip(tip)

    def offer_segment(self, segment: SegmentData) -> Outcome:
        """Check a segment from a peer or a mirror, and add it to the tip."""
        if self._assembly is None or segment.table != self._assembly.weights.table.digest:
            return Outcome.RETRY
        outcome = self._assembly.offer(segment.index, segment.position, segment.payload)
        self._promote_if_whole()
        return outcome

    def _gather(self, manifest: Manifest) -> Contents:
        """Make the weights of a version from the local sources and the snapshot, as far as they have its segments."""
        snapshot = self.disk.snapshot
        if not self.is_in_memory:
            indices = self.select(manifest.table).indices.tolist()
            copy_to_snapshot(manifest, indices, self._local_sources(), snapshot, self.threads)
            return DiskWeights.at_base(manifest, self.log, snapshot, self.share)
        weights = self._unfinished_weights_for(manifest.table)
        sources = self._local_sources() if self.has_memory_to_assemble(manifest.table) else []
        with self._switching:  # what stands if the rest fails; and weights that are used again must not be served
            self.tip = self.current
            self._assembly = None
        if weights is None:
            weights = self.allocator.allocate(manifest.table)
        gather(weights, manifest, sources, snapshot, self.threads)
        return weights

    def _local_sources(self) -> list[Source]:
        own = [version.weights for version in (self.tip, self.current) if version is not None]
        sources: list[Source] = list(dict.fromkeys(own))
        if self._base_model is not None:
            sources.append(self._base_model)
        return sources

    def _unfinished_weights_for(self, table: Table) -> Weights | None:
        """Return the memory of the assembly that is under way, if it has this table and so can be used again."""
        tip = self.tip_in_memory
        if self._assembly is None or tip is None or tip.weights.table.digest != table.digest:
            return None
        return tip.weights

    def _new_assembly(self, weights: Contents, oldest_usable: Position) -> Assembly:
        chain = weights.chain if isinstance(weights, DiskWeights) else DeltaChain(self.log, list(weights.hashes))
        return Assembly(weights, chain, oldest_usable, self.disk.snapshot)

    def _move_tip(self, tip: Version[Contents], oldest_usable: Position) -> None:
        self._assembly = self._new_assembly(tip.weights, oldest_usable)
        with self._switching:
            self.tip = tip
            # In memory, clients keep the current version meanwhile. On disk, it ends with its files.
            if not self.is_in_memory and not self._may_become_current(tip):
                self.current = None
        self._promote_if_whole()

    def _may_become_current(self, tip: Version[Contents]) -> bool:
        """A damaged home may replay to an older version than it once reported. That one is never made current."""
        return not tip.weights.missing and tip.seal.position >= self.floor

    def _promote_if_whole(self) -> None:
        self._note_if_whole()
        if self.tip is not None and self._may_become_current(self.tip):
            self.disk.snapshot.sync()
            with self._switching:
                self._promote()
            self.floor = self.tip.seal.position

    def _note_if_whole(self) -> None:
        if self.tip is not None and not self.tip.weights.missing:
            self.disk.note_whole(self.tip.seal)

    def _promote(self) -> None:
        """Make the tip current. The caller holds `_switching`."""
        self.current = self.tip
        self._assembly = None
        self._recent.clear()
        self._base_model = None

    # Maintenance

    @property
    def is_suspect(self) -> bool:
        """Whether there is a sign of damage that `find_damage` has not looked into. Any thread may set it."""
        return self._damage.is_suspect

    @is_suspect.setter
    def is_suspect(self, value: bool) -> None:
        self._damage.is_suspect = value

    def scrub(self) -> None:
        """Check the next segment in turn, so that damage shows before anyone asks. Any thread may call it."""
        tip = self.tip
        if tip is not None and len(indices := tip.weights.selection.indices):
            self._read_to_serve(tip.weights.table.digest, int(indices[self._scrubbed % len(indices)]))
            self._scrubbed += 1

    def find_damage(self) -> list[int]:
        """Return segments of the tip that no longer match their hashes. Call it again while `is_suspect`."""
        return self._damage.find(None if self.tip is None else self.tip.weights)

    def withdraw(self, damaged: Iterable[int]) -> None:
        """Give up the current version, and assemble the tip without these segments. No client may be reading."""
        assert self.tip is not None
        seal, weights = self.tip
        with self._switching:
            self.current = None
            self.tip = Version(seal, weights)  # a new object, by which `Jobs` sees that the tip changed
            weights.missing.update(damaged)
        self._compactor.note_withdrawal()
        self._assembly = self._new_assembly(weights, seal.position)

    def maintain(self) -> bool:
        """Do a short piece of compacting or pruning, and return whether there is more."""
        if self._decoder is not None and self._decoder.patch not in self.log.in_transit().values():
            self._decoder = None  # its patch was given up
        if self.tip is None or self._is_spill_in_the_way(self.tip):
            return False
        return self._compactor.step(self.tip, self._assembly)

    def _is_spill_in_the_way(self, tip: Version[Contents]) -> bool:
        """Whether a compaction must wait for the commit of the patch that is being decoded."""
        if self._decoder is None or not self.quota.nameless_bytes:
            return False
        return not self.disk.can_compact_beside_a_spill(tip, tip.weights.selection.footprint)

    # Starting

    def _replay(self) -> None:
        def start(base: SealedManifest) -> None:
            self._move_tip(Version(base.seal, self._load(base.manifest)), base.seal.position)

        def apply(_: None, seal: Seal) -> None:
            self.verify(seal, self.log.open_logged(seal.position)).commit()

        def warn(seal: Seal, error: Error) -> None:
            logger.warning("the patch of version %d is damaged on disk: %s", seal.position.version, error)

        for _ in replay(self.disk.snapshot.base(), self.disk.patches_after_base(), start, apply, warn):
            pass  # each step moves the tip

    def _load(self, manifest: Manifest) -> Contents:
        """Make the weights of a version from the snapshot alone."""
        if not self.is_in_memory:
            return DiskWeights.at_base(manifest, self.log, self.disk.snapshot, self.share)
        weights = self.allocator.allocate(manifest.table)
        gather(weights, manifest, [], self.disk.snapshot, self.threads)
        return weights

    def _take_from_owners(self) -> None:
        """Make up for what a trainer's home lacks from the folders of the owners that it has had."""
        folders = self.home.owner_homes()
        if not folders or self.tip is None:
            return
        # The job may have died before these had spread, and come back with fewer owners.
        self.log.borrow([folder / "log" for folder in folders], self.log.seals[-ALWAYS_KEPT:])
        if self.tip.weights.missing:
            fill_in(
                self.tip.weights, copies_of(self.tip.seal, self.home, self.root_key), self.disk.snapshot, self.threads
            )
            self._promote_if_whole()

    def _repair_home(self) -> None:
        """Remove the files that the replay could not use. Their names may be all that shows the floor, so save that."""
        if self.current is None and self.floor != NOTHING:
            logger.warning("the home does not hold all of version %d; peers will be asked", self.floor.version)
            try:
                self.home.save_position("floor", self.floor)
            except OSError:
                if self.home.position("floor") < self.floor:  # else its copy will do while the disk is full
                    raise
        self.log.keep_only(self.log.run_ending_at(None if self.tip is None else self.tip.seal))
        self.log.drop_unreadable()
        self.disk.snapshot.drop_other_bases()
