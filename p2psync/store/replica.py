"""A node's copy of the swarm's weights, in memory and on disk."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from p2psync.codec.dtypes import Array
from p2psync.codec.manifest import hash_segment
from p2psync.codec.pool import ordered_map
from p2psync.codec.table import Source, Table
from p2psync.errors import Error, MismatchError
from p2psync.protocol.records import NOTHING, Position, Seal
from p2psync.store.assembly import Assembly, gather, load_from_snapshot
from p2psync.store.disk.compaction import Compaction
from p2psync.store.disk.contents import Contents
from p2psync.store.disk.delta_chain import DeltaChain, FrameIndex
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.disk.snapshot import ReplacementPack, SealedManifest
from p2psync.store.home.home import Home
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.decoder import PatchDecoder
from p2psync.store.memory.draft import Draft
from p2psync.store.memory.weights import Weights
from p2psync.store.retention import NO_LIMITS, Limits
from p2psync.store.store import Store, Verified, Version
from p2psync.system import memory
from p2psync.system.files import RawFile

MAX_RECENT_CHANGES = 16


class Replica(Store):
    medium = "in memory"
    current: Version[Weights] | None  # whole and verified
    tip: Version[Weights] | None

    def __init__(
        self, home: Home, root_key: bytes, threads: int, base_model: Source | None = None, limits: Limits = NO_LIMITS
    ) -> None:
        self.has_readers = False  # whether any client has applied a version, and so may want changes
        self._base_model = base_model
        self._decoder: PatchDecoder | None = None
        self._compaction: Compaction | None = None
        self._recent: deque[tuple[bytes, ChangeSet]] = deque()  # each with the root that it starts from
        super().__init__(home, root_key, threads, limits)

    def current_and_changes_since(self, root: bytes) -> tuple[Version[Weights] | None, list[ChangeSet] | None]:
        """The changes lead from `root` to that version, and are None if they are no longer kept."""
        with self._switching:
            current = self.current
            recent = list(self._recent)
        if current is not None and root == current.seal.root:
            return current, []
        starts = [at for at, (start, _) in enumerate(recent) if start == root]
        return current, [changes for _, changes in recent[starts[-1] :]] if starts else None

    def require_memory(self, model_bytes: int) -> None:
        memory.require_memory(model_bytes)

    def require_capacity_to_publish(self, model_bytes: int) -> None:
        """For a version of at least this size, before the rest of it is read."""
        self.require_disk(model_bytes)
        if self.current is None or model_bytes > self.current.weights.table.size:  # so it needs memory of its own
            self.require_memory(model_bytes)

    def reserve_spill(self, file: RawFile, size: int, model_bytes: int) -> None:
        """For changes that do not fit in memory. They take the room that `max_disk` leaves free for a compaction."""
        self.require_disk(model_bytes)
        if not self._can_compact_beside_a_spill(model_bytes):
            self._compaction = None  # it starts again once the changes are committed
        self.quota.reserve(file, min(size, model_bytes))

    def reserve_own_spill(self, file: RawFile, size: int, model_bytes: int) -> None:
        """At a trainer. A compaction that its patch would need comes now, while the file is still small enough."""
        if self.limits.max_disk is not None:
            self.compact_to_fit(min(size, model_bytes))
        self.reserve_spill(file, size, model_bytes)

    def decode_ahead(self, patch: StoredPatch, last_part: int) -> None:
        try:
            self._decoder_for(patch).decode_through(last_part)
        except (Error, OSError):
            self._decoder = None  # `verify` meets the same fault again

    def forget_decoded(self) -> None:
        self._decoder = None

    def verify(self, seal: Seal, patch: StoredPatch) -> Verified:
        decoder = self._decoder_for(patch)
        self._decoder = None
        draft, sealed = decoder.finish(seal)
        return Verified(sealed, partial(self.commit, draft, sealed, decoder.skipped_frames(sealed)))

    def commit(self, draft: Draft, sealed: SealedManifest, skipped: FrameIndex | None = None) -> None:
        """Move the tip. If that is the current version, no client may be reading it."""
        seal = sealed.seal
        before = self.tip
        with self._switching:
            self.tip = Version(seal, draft.commit(sealed.manifest, self.threads))
            if before is not None and before is self.current and draft.is_in_place:
                self.current, self.floor = self.tip, max(self.floor, seal.position)
                self._note_if_whole()
                self._remember(before.seal.root, draft.changes() if draft.owns_changes and self.has_readers else None)
                return
        if self._assembly is None or not draft.is_in_place:
            self._assembly = self._new_assembly(self.tip)
        elif skipped is not None:
            self._assembly.chain = self._assembly.chain.then(skipped)
        load_from_snapshot(self.tip.weights, self._snapshot, self.threads)
        self._promote_if_whole()

    def has_memory_to_assemble(self, table: Table) -> bool:
        self.require_disk(table.size)  # now, before the current version is withdrawn for it
        return self._assembly_weights_for(table) is not None or table.padded_size <= memory.available_memory()

    def assemble(self, sealed: SealedManifest, ready_at: Position = NOTHING) -> None:
        """Skip ahead. Clients keep the current version meanwhile, and none gets one before `ready_at`."""
        seal = sealed.seal
        table = sealed.manifest.table
        weights = self._assembly_weights_for(table)
        has_room = self.has_memory_to_assemble(table)
        sources = self._local_sources() if has_room else []
        with self._switching:  # what stands if the rest fails; and weights that are used again must not be served
            self.tip = self.current
            self._assembly = None
            self._compaction = None
        version = Version(seal, weights or Weights(table))
        gather(version.weights, sealed.manifest, sources, self._snapshot, self.threads)
        self._rebase(sealed)
        self.tip, self._assembly, self.floor = version, self._new_assembly(version), max(self.floor, ready_at)
        self.log.keep_only(())
        self._promote_if_whole()
        if self._is_compaction_due(version):  # a slow node goes from one skip to the next, and is never tidied
            self._compact_at_once(version)

    def find_damage(self) -> list[int]:
        self.is_suspect = False
        if self.tip is None:
            return []
        weights = self.tip.weights
        present = [index for index in range(len(weights.hashes)) if index not in weights.missing]
        digests = ordered_map(lambda index: hash_segment(weights.read(index)), present, self.threads)
        return [index for index, digest in zip(present, digests, strict=True) if digest != weights.hashes[index]]

    def withdraw(self, damaged: Iterable[int]) -> None:
        assert self.tip is not None
        with self._switching:
            self.current = None
            self._compaction = None
            self.tip = Version(*self.tip)
            self.tip.weights.missing.update(damaged)
        self._assembly = self._new_assembly(self.tip)

    def maintain(self) -> bool:
        if self._is_spill_in_the_way():
            return False
        if self.current is None or self.tip is not self.current:
            if self.tip is not None and self._is_cramped(self.tip):
                self._compact_download(self.tip)
            return False
        weights = self.current.weights
        compaction, self._compaction = self._compaction, None  # one that fails is not taken up again
        if compaction is None or compaction.weights is not weights:
            is_due = self._is_compaction_due(self.current)
            read = partial(_read_checked, weights)
            compaction = self._new_compaction(self.current, read) if is_due else None
        try:
            if compaction is not None and not compaction.step():
                self._compaction = compaction
                return True
        except MismatchError:
            self.is_suspect = True
        self._trim_log(self.current)
        return False

    def _can_compact_beside_a_spill(self, model_bytes: int) -> bool:
        """With room for the largest spill, and for the largest patch that may come with it."""
        limit = self.limits.max_disk
        in_transit = sum(patch.file.size for patch in self.log.in_transit().values())
        return limit is None or self._needs(model_bytes).with_patches(in_transit + 2 * model_bytes) <= limit

    def _is_spill_in_the_way(self) -> bool:
        """Whether a compaction must wait for the commit of the patch that is being decoded."""
        if self._decoder is not None and self._decoder.patch not in self.log.in_transit().values():
            self._decoder = None  # its patch was given up
        if self._decoder is None or self.tip is None or not self.quota.nameless_bytes:
            return False
        return not self._can_compact_beside_a_spill(self.tip.weights.table.size)

    def _new_compaction(self, version: Version[Weights], read: Callable[[int], Array | None]) -> Compaction:
        def replace(pack: ReplacementPack, base: SealedManifest) -> None:
            assert self.tip is not None
            self._replace_snapshot(pack, base, self.tip.seal.position)  # the last segments were read from the tip

        return Compaction(version.weights, version.seal, read, self._snapshot, self.threads, replace)

    def _compact_download(self, tip: Version[Weights]) -> None:
        """Segments from before the tip are then of no use, as the frames that would move them on may go."""
        self._compact_at_once(tip)
        if self._snapshot.base_position == tip.seal.position:
            self._assembly = self._new_assembly(tip)

    def _compact_at_once(self, version: Version[Weights]) -> None:
        weights = version.weights

        def read(index: int) -> Array | None:
            return _read_checked(weights, index) if weights.has(index) else None

        with suppress(MismatchError, OSError):  # the old packs stay, and the next skip tries again
            compaction = self._new_compaction(version, read)
            while not compaction.step():
                pass

    def _read_to_serve(self, table: bytes, index: int) -> tuple[Version[Contents], Array] | None:
        with self._switching:
            if (version := self._version_with(table, index)) is None:
                return None
            content = version.weights.read(index).copy()
            digest = version.weights.hashes[index]
        if hash_segment(content) != digest:
            self.is_suspect = True
            return None
        return version, content

    def _decoder_for(self, patch: StoredPatch) -> PatchDecoder:
        if self._decoder is None or self._decoder.patch is not patch:
            base = None if self.tip is None else self.tip.weights
            self._decoder = PatchDecoder(patch, base, self.home.scratch, self.reserve_spill, self.threads)
        return self._decoder

    def _start_from(self, base: SealedManifest) -> None:
        self.tip = Version(base.seal, Weights(base.manifest.table))
        gather(self.tip.weights, base.manifest, [], self._snapshot, self.threads)
        self._assembly = self._new_assembly(self.tip)
        self._promote_if_whole()

    def _promote(self) -> None:
        super()._promote()
        self._recent = deque()
        self._base_model = None

    def _remember(self, root: bytes, changes: ChangeSet | None) -> None:
        # Changes on disk would keep the room that a compaction needs.
        if changes is None or self.current is None or (self.limits.max_disk and self.quota.nameless_bytes):
            self._recent.clear()
            return
        self._recent.append((root, changes))
        budget = max(self.current.weights.table.size // 12, 32 << 20)  # past it, a model is brought up by a copy
        while len(self._recent) > MAX_RECENT_CHANGES or sum(kept.file.size for _, kept in self._recent) > budget:
            self._recent.popleft()

    def _local_sources(self) -> list[Source]:
        return [*super()._local_sources(), *([] if self._base_model is None else [self._base_model])]

    def _assembly_weights_for(self, table: Table) -> Weights | None:
        weights = None if self._assembly is None or self.tip is None else self.tip.weights
        return weights if weights is not None and weights.table.digest == table.digest else None

    def _new_assembly(self, version: Version[Weights]) -> Assembly:
        seal, weights = version
        return Assembly(weights, DeltaChain(self.log, list(weights.hashes)), seal.position, self._snapshot)


def _read_checked(weights: Weights, index: int) -> Array:
    content = weights.read(index)
    if hash_segment(content) != weights.hashes[index]:
        raise MismatchError(f"{weights.table.segments[index].entry.name!r} is damaged in memory")
    return content
