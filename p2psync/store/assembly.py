"""Weights that are put together from segments: from the snapshot, from what is at hand, and from peers."""

from collections.abc import Sequence

from p2psync.codec import dense
from p2psync.codec.dtypes import Array
from p2psync.codec.frames import open_frame
from p2psync.codec.manifest import Manifest, hash_segment
from p2psync.codec.pool import for_each, ordered_map
from p2psync.codec.table import Segment, Source, read_counterpart
from p2psync.errors import CheckpointError, FormatError, MismatchError
from p2psync.protocol.events import Outcome
from p2psync.protocol.records import Position, Seal
from p2psync.store.patchlog import PatchLog
from p2psync.store.snapshot import Snapshot, read_frame_at
from p2psync.store.weights import Weights

_COST_SAMPLES = 8


def _find(sources: Sequence[Source], segment: Segment, digest: bytes, rehash: bool) -> Array | None:
    """A local segment with this hash. A node's own weights come with hashes, which `rehash` does not take on trust."""
    for source in sources:
        index = source.table.index_of(segment)
        if index is None:
            continue
        is_own = isinstance(source, Weights)
        if isinstance(source, Weights) and (index in source.missing or source.hashes[index] != digest):
            continue
        content = _read_if_possible(source, segment)
        if content is not None and ((is_own and not rehash) or hash_segment(content) == digest):
            return content
    return None


def _read_if_possible(source: Source, segment: Segment) -> Array | None:
    try:
        return read_counterpart(source, segment)
    except CheckpointError:  # a base model that changed on disk is merely of no help
        return None


def cost_of_assembling(manifest: Manifest, sources: Sequence[Source], snapshot: Snapshot, threads: int) -> int:
    """About how many bytes would have to be fetched. Local look-alikes show how well the segments compress."""
    segments = manifest.table.segments

    def is_lacking(index: int) -> bool:
        digest = manifest.hashes[index]
        return not snapshot.has(digest) and _find(sources, segments[index], digest, rehash=False) is None

    flags = ordered_map(is_lacking, range(len(segments)), threads)
    lacking = [segment for segment, flag in zip(segments, flags, strict=True) if flag]
    plain = packed = 1
    for segment in lacking[:: len(lacking) // _COST_SAMPLES + 1]:
        if sources and (similar := _read_if_possible(sources[-1], segment)) is not None:
            plain, packed = plain + len(similar), packed + len(dense.encode(similar, segment.layout))
    return sum(segment.size for segment in lacking) * packed // plain + len(lacking)


class Assembly:
    """Every segment that it takes in also goes to the snapshot, so a restart resumes where this stopped."""

    def __init__(self, weights: Weights, position: Position, snapshot: Snapshot, log: PatchLog, threads: int) -> None:
        self.weights, self.oldest_usable = weights, position
        self._snapshot, self._log, self._threads = snapshot, log, threads
        self._frames: dict[int, list[tuple[Seal, int, int]]] = {}  # that missing segments have missed

    def gather(self, manifest: Manifest, sources: Sequence[Source]) -> None:
        """Aim the weights at `manifest`. They may be one of the sources themselves."""
        weights = self.weights

        def take(index: int) -> None:
            segment, digest = weights.table.segments[index], manifest.hashes[index]
            content = _find(sources, segment, digest, rehash=True)
            weights.hashes[index] = digest
            weights.missing.add(index)
            if content is not None:
                if not self._snapshot.has(digest):
                    self._snapshot.add(index, digest, dense.encode(content, segment.layout))
                weights.fill(index, content)

        for_each(take, range(len(manifest.hashes)), self._threads)
        self.load_from_snapshot()

    def load_from_snapshot(self) -> None:
        weights = self.weights

        def load(index: int) -> None:
            if (content := self._snapshot.read(weights.hashes[index], weights.table.segments[index])) is not None:
                weights.fill(index, content)

        stored = [index for index in sorted(weights.missing) if self._snapshot.has(weights.hashes[index])]
        for_each(load, stored, self._threads)

    def note_skipped(self, seal: Seal, frames: dict[int, tuple[int, int]]) -> None:
        for index, (offset, length) in frames.items():
            self._frames.setdefault(index, []).append((seal, offset, length))

    def offer(self, index: int, position: Position, payload: bytes) -> Outcome:
        """Take a segment as it was at `position`, which is not past the weights' own."""
        if index not in self.weights.missing:
            return Outcome.DONE
        if position < self.oldest_usable:
            return Outcome.RETRY
        segment = self.weights.table.segments[index]
        try:
            content = dense.decode(payload, segment.size)
            digest = received_digest = hash_segment(content)
            for seal, offset, length in self._frames.get(index, []):
                if seal.position > position:
                    if (patch := self._log.find(seal.attempt)) is None:
                        return Outcome.RETRY
                    frame = read_frame_at(patch.file, offset, length)
                    digest, content = frame.digest, open_frame(frame, segment, content)[1].copy()
        except (FormatError, MismatchError):
            return Outcome.BAD
        if digest != self.weights.hashes[index]:
            return Outcome.BAD
        self._snapshot.add(index, received_digest, payload)
        self.weights.fill(index, content)
        self._frames.pop(index, None)
        return Outcome.DONE
