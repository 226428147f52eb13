"""A relay's copy of the swarm's weights: the snapshot and the log, and nothing in memory but hashes and offsets."""

from collections import deque
from collections.abc import Iterable
from functools import partial

from p2psync.codec import dense
from p2psync.codec.dtypes import Array
from p2psync.codec.pool import for_each
from p2psync.codec.table import Segment, Table
from p2psync.errors import MismatchError
from p2psync.protocol.records import NOTHING, Position, Seal
from p2psync.store.assembly import Assembly, find_segment
from p2psync.store.disk.compaction import Compaction
from p2psync.store.disk.contents import Contents
from p2psync.store.disk.delta_chain import DeltaChain
from p2psync.store.disk.disk_weights import DiskWeights
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.disk.patch_outline import PatchOutline, read_outline
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.home.home import Home
from p2psync.store.retention import NO_LIMITS, Limits
from p2psync.store.store import Store, Verified, Version

_SUSPECTS_AT_ONCE = 8
_ROLL_COST = 4  # compacting a segment here against one in memory, after a long log


class Archive(Store):
    """It holds a version once its files should lead to every segment. Each is hashed whenever it is read."""

    medium = "on disk"
    current: Version[DiskWeights] | None
    tip: Version[DiskWeights] | None

    def __init__(self, home: Home, root_key: bytes, threads: int, limits: Limits = NO_LIMITS) -> None:
        self._compaction: Compaction | None = None
        self._has_seen_damage = False
        # As segments and not as indices, because the table may change while they wait.
        self._suspects: deque[Segment] = deque()
        self._at_risk: set[Segment] = set()  # those that the end of the compaction may leave with no dense form
        super().__init__(home, root_key, threads, limits)

    def require_memory(self, model_bytes: int) -> None:
        """A model of any size fits its memory."""

    def has_memory_to_assemble(self, table: Table) -> bool:
        return True

    def decode_ahead(self, patch: StoredPatch, last_part: int) -> None:
        """Reading the headers is too quick to be worth starting early."""

    def forget_decoded(self) -> None:
        """There is nothing to forget."""

    def verify(self, seal: Seal, patch: StoredPatch) -> Verified:
        base = None if self.tip is None or seal.header.parent == NOTHING else self.tip.weights
        outline = read_outline(patch.file, seal, base)
        return Verified(SealedManifest(seal, outline.manifest), partial(self._commit, seal, outline, base))

    def assemble(self, sealed: SealedManifest, ready_at: Position = NOTHING) -> None:
        """The version before ends with its log, so the archive holds none until this one is whole."""
        manifest = sealed.manifest
        sources = self._local_sources()
        self.require_disk(manifest.table.size)

        def rescue(index: int) -> None:
            segment = manifest.table.segments[index]
            digest = manifest.hashes[index]
            if not self._snapshot.has(digest) and (content := find_segment(sources, segment, digest)) is not None:
                self._snapshot.add(index, digest, dense.encode(content, segment.layout))

        for_each(rescue, range(len(manifest.hashes)), self.threads)
        self._rebase(sealed)
        self._compaction, self.floor = None, max(self.floor, ready_at)
        self._start_from(sealed)
        self.log.keep_only(())

    def find_damage(self) -> list[int]:
        """A read also fails if a compaction takes its files away meanwhile, so each suspect is read again here."""
        self.is_suspect = False
        indices: set[int] = set()
        while self._suspects and len(indices) < _SUSPECTS_AT_ONCE:
            segment = self._suspects.popleft()
            index = None if self.tip is None else self.tip.weights.table.index_of(segment)
            if self.tip is not None and index is not None and self.tip.weights.has(index):
                indices.add(index)
        if self._suspects:
            self.is_suspect = True
        return [index for index in sorted(indices) if self._is_damaged(index)]

    def withdraw(self, damaged: Iterable[int]) -> None:
        assert self.tip is not None
        with self._switching:
            self.current = None
            self.tip.weights.missing.update(damaged)
        # Damage seldom comes alone. After the repair, a compaction finds the rest and retires the damaged files.
        self._has_seen_damage |= self._compaction is None
        self._move_tip(Version(*self.tip), self.tip.seal.position)

    def maintain(self) -> bool:
        """It also compacts while segments are missing, or a slow download would let the log grow without end."""
        if self.tip is None:
            return False
        is_repaired = self._has_seen_damage and self.current is not None
        if self._compaction is None and (is_repaired or self._is_compaction_due(self.tip)):
            self._start_compaction(self.tip)
        if (compaction := self._compaction) is not None:
            has_more = False
            try:
                has_more = not compaction.step()
            finally:
                if not has_more:
                    self._end_compaction(compaction.start, self.tip)
            if has_more:
                return True
        self._trim_log(self.tip)
        return False

    def _start_compaction(self, tip: Version[DiskWeights]) -> None:
        """It keeps to this version, so that neither new patches nor a new table make it start again."""
        seal, weights = tip

        def read(index: int) -> Array | None:
            content = self._read_or_suspect(weights, index) if weights.has(index) else None
            if content is None:
                self._at_risk.add(weights.table.segments[index])
            return content

        replace = partial(self._replace_snapshot, whole_from=seal.position)
        self._compaction = Compaction(weights, seal, read, self._snapshot, self.threads, replace, _ROLL_COST)
        self._has_seen_damage = False
        self._at_risk = set()
        if self._assembly is not None:
            self._assembly.oldest_usable = seal.position  # the frames before it are about to go

    def _end_compaction(self, start: SealedManifest, tip: Version[DiskWeights]) -> None:
        """If it was finished, the older packs are gone."""
        self._compaction = None
        if self._snapshot.base_position == start.seal.position:
            tip.weights.chain = tip.weights.chain.since(start.seal.position, start.manifest.hashes)
            if self._assembly is not None:
                self._assembly.chain = tip.weights.chain
        self._suspect(self._at_risk)

    def _commit(self, seal: Seal, outline: PatchOutline, base: DiskWeights | None) -> None:
        if base is None:
            self._compaction = None  # nothing before this patch is needed any more
        chain = (DeltaChain(self.log, ()) if base is None else base.chain).then(outline.frames)
        weights = DiskWeights(outline.manifest, chain, self._snapshot, outline.missing)
        keeps_table = outline.frames.parents is None
        self._move_tip(Version(seal, weights), self.oldest_usable if keeps_table else seal.position)

    def _start_from(self, base: SealedManifest) -> None:
        weights = DiskWeights(base.manifest, DeltaChain(self.log, base.manifest.hashes), self._snapshot)
        self._move_tip(Version(base.seal, weights), base.seal.position)

    def _move_tip(self, tip: Version[DiskWeights], oldest_usable: Position) -> None:
        self._assembly = Assembly(tip.weights, tip.weights.chain, oldest_usable, self._snapshot)
        with self._switching:
            self.tip = tip
            if tip.weights.missing or tip.seal.position < self.floor:
                self.current = None
        self._promote_if_whole()

    def _read_to_serve(self, table: bytes, index: int) -> tuple[Version[Contents], Array] | None:
        with self._switching:
            version = self._version_with(table, index)
        try:
            if version is not None and (content := self._read_or_suspect(version.weights, index)) is not None:
                return version, content
        except OSError:
            pass  # out of descriptors, say; the peer will ask again
        return None

    def _read_or_suspect(self, weights: Contents, index: int) -> Array | None:
        try:
            return weights.read(index)
        except MismatchError:
            self._suspect([weights.table.segments[index]])
            return None

    def _suspect(self, segments: Iterable[Segment]) -> None:
        """From any thread."""
        self._suspects.extend(segments)
        if self._suspects:
            self.is_suspect = True

    def _is_damaged(self, index: int) -> bool:
        assert self.tip is not None
        try:
            self.tip.weights.read(index)
        except MismatchError:
            return True
        except OSError:
            pass  # that says nothing about the files
        return False
