"""A node's copy of the swarm's weights, in memory and on disk.

One thread at a time may call the methods that change it. Those that take `_switching` to read may run beside it.
"""

import logging
import shutil
import threading
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from p2psync.codec import dense
from p2psync.codec.manifest import Manifest, hash_segment
from p2psync.codec.pool import ordered_map
from p2psync.codec.table import Source, Table
from p2psync.errors import FormatError, MismatchError
from p2psync.protocol.events import Holding, Outcome
from p2psync.protocol.history import follows
from p2psync.protocol.messages import ManifestData, SegmentData
from p2psync.protocol.records import NOTHING, Position, Seal
from p2psync.store import memory
from p2psync.store.assembly import Assembly, cost_of_assembling
from p2psync.store.changeset import ChangeSet
from p2psync.store.compaction import Compaction
from p2psync.store.decoder import PatchDecoder
from p2psync.store.draft import Draft
from p2psync.store.home import Home
from p2psync.store.patchlog import PatchLog, StoredPatch
from p2psync.store.retention import needs_compaction, patches_to_keep
from p2psync.store.snapshot import SealedManifest, Snapshot
from p2psync.store.weights import Weights

logger = logging.getLogger(__name__)

MAX_RECENT_CHANGES = 16


class Version(NamedTuple):
    seal: Seal
    weights: Weights


class Replica:
    def __init__(self, home: Home, root_key: bytes, threads: int, base_model: Source | None = None) -> None:
        shutil.rmtree(home.scratch, ignore_errors=True)
        home.scratch.mkdir(0o700)
        self.home, self.threads, self._base_model = home, threads, base_model
        self.log, self._snapshot = PatchLog(home, root_key), Snapshot(home, root_key)
        self.current: Version | None = None  # whole and verified
        self.tip: Version | None = None  # the same, or a later version that is being assembled
        self.floor = max(home.position("floor"), self.log.newest_named, self._snapshot.base_position)
        self.has_readers = False  # whether any client has applied a version, and so may want changes
        self.is_suspect = False  # a segment in memory was seen not to match its hash
        self._assembly: Assembly | None = None
        self._compaction: Compaction | None = None
        self._recent: deque[tuple[bytes, ChangeSet]] = deque()  # each with the root that it starts from
        self._switching = threading.Lock()
        self._restore()

    def holding(self) -> Holding:
        if self.tip is None:
            return Holding()
        seal, weights = self.tip
        log, origin = self.log.run_ending_at(seal), self._snapshot.origin
        return Holding(
            held=NOTHING if self.current is None else self.current.seal.position,
            tip=seal,
            table=weights.table.digest,
            missing=frozenset(weights.missing),
            oldest_usable=seal.position if self._assembly is None else self._assembly.oldest_usable,
            log=log,
            has_origin=origin is not None and bool(log) and log[0].header.parent <= origin.seal.position,
        )

    def current_and_changes_since(self, root: bytes) -> tuple[Version | None, list[ChangeSet] | None]:
        """The changes lead from `root` to that version, and are None if they are no longer kept."""
        with self._switching:
            current, recent = self.current, list(self._recent)
        if current is not None and root == current.seal.root:
            return current, []
        starts = [at for at, (start, _) in enumerate(recent) if start == root]
        return current, [changes for _, changes in recent[starts[-1] :]] if starts else None

    def decoder_for(self, patch: StoredPatch) -> PatchDecoder:
        return PatchDecoder(patch, None if self.tip is None else self.tip.weights, self.home.scratch, self.threads)

    def record(self, sealed: SealedManifest, patch: StoredPatch) -> None:
        """Put a verified version on disk. `commit` must follow."""
        if sealed.seal.header.parent == NOTHING:
            self._snapshot.set_origin(sealed)
        self.log.append(sealed.seal, patch)

    def commit(self, draft: Draft, sealed: SealedManifest, decoder: PatchDecoder | None = None) -> None:
        """Move the tip. If that is the current version, no client may be reading it."""
        seal, before = sealed.seal, self.tip
        with self._switching:
            self.tip = Version(seal, draft.commit(sealed.manifest, self.threads))
            if before is not None and before is self.current and draft.is_in_place:
                self.current, self.floor = self.tip, max(self.floor, seal.position)
                self._remember(before.seal.root, draft.changes() if draft.owns_changes and self.has_readers else None)
                return
        if self._assembly is None or not draft.is_in_place:
            self._assembly = self._new_assembly(self.tip)
        elif decoder is not None:
            self._assembly.note_skipped(seal, decoder.skipped)
        self._assembly.load_from_snapshot()
        self._promote_if_whole()

    def appraise(self, manifest: Manifest) -> int:
        return cost_of_assembling(manifest, self._local_sources(), self._snapshot, self.threads)

    def has_room_to_assemble(self, table: Table) -> bool:
        return self._assembly_weights_for(table) is not None or table.padded_size <= memory.available_memory()

    def assemble(self, sealed: SealedManifest, ready_at: Position = NOTHING) -> None:
        """Skip ahead. Clients keep the current version meanwhile, and none gets one before `ready_at`."""
        seal, table = sealed.seal, sealed.manifest.table
        weights, has_room = self._assembly_weights_for(table), self.has_room_to_assemble(table)
        sources = self._local_sources() if has_room else []
        self.tip, self._assembly, self._compaction = self.current, None, None  # what stands if the rest fails
        version = Version(seal, weights or Weights(table))
        assembly = self._new_assembly(version)
        assembly.gather(sealed.manifest, sources)
        if seal.header.parent == NOTHING:
            self._snapshot.set_origin(sealed)
        if seal.position < self.floor:  # the names of the files will no longer show how far this node had come
            self.home.save_position("floor", self.floor)
        self._snapshot.set_base(sealed)
        self.tip, self._assembly, self.floor = version, assembly, max(self.floor, ready_at)
        self.log.keep_only(())
        self._promote_if_whole()

    def find_damage(self) -> list[int]:
        """The tip's segments that no longer match their hashes."""
        self.is_suspect = False
        if self.tip is None:
            return []
        weights = self.tip.weights
        present = [index for index in range(len(weights.hashes)) if index not in weights.missing]
        digests = ordered_map(lambda index: hash_segment(weights.read(index)), present, self.threads)
        return [index for index, digest in zip(present, digests, strict=True) if digest != weights.hashes[index]]

    def withdraw(self, damaged: Iterable[int]) -> None:
        """Be not ready, and treat the tip as an assembly that lacks these segments. No client may be reading."""
        assert self.tip is not None
        with self._switching:
            self.current = self._compaction = None
        self.tip = Version(*self.tip)
        self.tip.weights.missing.update(damaged)
        self._assembly = self._new_assembly(self.tip)

    def offer_segment(self, segment: SegmentData) -> Outcome:
        if self._assembly is None or segment.table != self._assembly.weights.table.digest:
            return Outcome.RETRY
        outcome = self._assembly.offer(segment.index, segment.position, segment.payload)
        self._promote_if_whole()
        return outcome

    def tidy(self) -> bool:
        """Do a short piece of housekeeping on disk. Whether there is more."""
        if self.current is None or self.tip is not self.current:
            return False
        seal, weights = self.current
        log, snapshot = self.log.run_ending_at(seal), self._snapshot
        compaction, self._compaction = self._compaction, None  # one that fails is not taken up again
        if compaction is None or compaction.weights is not weights:
            is_due = needs_compaction(log, snapshot.base_position, snapshot.size, weights.table.size)
            compaction = Compaction(weights, seal, snapshot, self.threads) if is_due else None
        try:
            if compaction is not None and not compaction.step():
                self._compaction = compaction
                return True
        except MismatchError:
            self.is_suspect = True
        self.log.keep_only(patches_to_keep(log, snapshot.base_position, weights.table.size))
        return False

    def serve_segment(self, table: bytes, index: int) -> SegmentData:
        with self._switching:
            current = self.current
            if current is None or table != current.weights.table.digest or index >= len(current.weights.hashes):
                return SegmentData(table, index, NOTHING, b"")
            content, digest = current.weights.read(index).copy(), current.weights.hashes[index]
        segment = current.weights.table.segments[index]
        if hash_segment(content) != digest:
            self.is_suspect = True
            return SegmentData(table, index, NOTHING, b"")
        return SegmentData(table, index, current.seal.position, dense.encode(content, segment.layout))

    def serve_manifest(self, origin: bool) -> ManifestData | None:
        with self._switching:
            newest = (
                None if self.current is None else SealedManifest(self.current.seal, self.current.weights.manifest())
            )
        sealed = self._snapshot.origin if origin else newest
        return None if sealed is None else ManifestData(sealed.seal.raw, sealed.manifest.encode())

    def _restore(self) -> None:
        seals = [seal for seal in self.log.seals if seal.position > self._snapshot.base_position]
        starts = [at for at, seal in enumerate(seals) if seal.header.parent == NOTHING]
        if starts:
            seals = seals[starts[-1] :]
        elif (base := self._snapshot.base()) is not None:
            self.tip = Version(base.seal, Weights(base.manifest.table))
            self._assembly = self._new_assembly(self.tip)
            self._assembly.gather(base.manifest, [])
            self._promote_if_whole()
        for seal in seals:
            patch = self.log.find(seal.attempt)
            if patch is None or not follows(seal.header, None if self.tip is None else self.tip.seal):
                break
            decoder = self.decoder_for(patch)
            try:
                self.commit(*decoder.finish(seal), decoder)
            except (FormatError, MismatchError) as error:
                logger.warning("the patch of version %d is damaged on disk: %s", seal.position.version, error)
                break
        if self.current is None and self.floor != NOTHING:
            logger.warning("the home does not hold all of version %d; peers will be asked", self.floor.version)
            self.home.save_position("floor", self.floor)
        self.log.keep_only(self.log.run_ending_at(None if self.tip is None else self.tip.seal))

    def _promote_if_whole(self) -> None:
        """A damaged home may replay to an older version than it once reported. That one is never made current."""
        if self.tip is not None and not self.tip.weights.missing and self.tip.seal.position >= self.floor:
            self._snapshot.sync()
            with self._switching:
                self.current, self._assembly, self._recent = self.tip, None, deque()
            self.floor, self._base_model = self.tip.seal.position, None

    def _remember(self, root: bytes, changes: ChangeSet | None) -> None:
        if changes is None or self.current is None:
            self._recent.clear()
            return
        self._recent.append((root, changes))
        budget = max(self.current.weights.table.size // 12, 32 << 20)  # past it, a model is brought up by a copy
        while len(self._recent) > MAX_RECENT_CHANGES or sum(kept.file.size for _, kept in self._recent) > budget:
            self._recent.popleft()

    def _local_sources(self) -> list[Source]:
        own = dict.fromkeys(version.weights for version in (self.tip, self.current) if version is not None)
        return [*own, *([] if self._base_model is None else [self._base_model])]

    def _assembly_weights_for(self, table: Table) -> Weights | None:
        is_reusable = self._assembly is not None and self._assembly.weights.table.digest == table.digest
        return self._assembly.weights if self._assembly is not None and is_reusable else None

    def _new_assembly(self, version: Version) -> Assembly:
        return Assembly(version.weights, version.seal.position, self._snapshot, self.log, self.threads)
