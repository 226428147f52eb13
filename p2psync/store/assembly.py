"""Weights that are put together from segments: from the snapshot, from what is at hand, and from peers."""

from collections.abc import Sequence

from p2psync.checkpoint.cast_base import read_cast_counterpart
from p2psync.codec import dense
from p2psync.codec.dtypes import Array
from p2psync.codec.manifest import Manifest, hash_segment
from p2psync.codec.pool import for_each, ordered_map
from p2psync.codec.table import Segment, Source
from p2psync.errors import CheckpointError, FormatError, MismatchError
from p2psync.protocol.records import Position
from p2psync.store.disk.contents import Contents
from p2psync.store.disk.delta_chain import DeltaChain, roll
from p2psync.store.disk.snapshot import Snapshot
from p2psync.store.memory.weights import Weights
from p2psync.swarm.events import Outcome

_COST_SAMPLES = 8


def find_segment(sources: Sequence[Source], segment: Segment, digest: bytes) -> Array | None:
    """Return a segment with this hash from the first source that has it."""
    for source in sources:
        if isinstance(source, Contents) and not _claims(source, segment, digest):
            continue
        content = _read_if_possible(source, segment)
        if content is not None and hash_segment(content) == digest:
            return content
    return None


def _claims(weights: Contents, segment: Segment, digest: bytes) -> bool:
    index = weights.table.index_of(segment)
    return index is not None and weights.has(index) and weights.hashes[index] == digest


def _may_have(weights: Contents, segment: Segment) -> bool:
    index = weights.table.index_of(segment)
    return index is not None and weights.has(index)


def _read_if_possible(source: Source, segment: Segment) -> Array | None:
    if isinstance(source, Contents) and source.selection.share is not None and not _may_have(source, segment):
        return None
    try:
        return read_cast_counterpart(source, segment)
    except (CheckpointError, MismatchError, OSError):  # files that changed on disk are merely of no help
        return None


def cost_of_assembling(
    manifest: Manifest, indices: list[int], sources: Sequence[Source], snapshot: Snapshot, threads: int
) -> int:
    """Estimate the bytes to fetch of these segments. Similar local ones show how well they compress."""
    segments = manifest.table.segments
    own = [source for source in sources if isinstance(source, Contents)]  # their hashes will do for an estimate
    others = [source for source in sources if not isinstance(source, Contents)]

    def is_lacking(index: int) -> bool:
        segment = segments[index]
        digest = manifest.hashes[index]
        if snapshot.has(digest) or any(_claims(weights, segment, digest) for weights in own):
            return False
        return find_segment(others, segment, digest) is None

    flags = ordered_map(is_lacking, indices, threads)
    lacking = [segments[index] for index, flag in zip(indices, flags, strict=True) if flag]
    plain = 1
    packed = 1
    for segment in lacking[:: len(lacking) // _COST_SAMPLES + 1]:
        similar = _read_if_possible(sources[-1], segment) if sources else None
        if similar is not None:
            plain += len(similar)
            packed += len(dense.encode(similar, segment.layout))
    return sum(segment.size for segment in lacking) * packed // plain + len(lacking)


def gather(weights: Weights, manifest: Manifest, sources: Sequence[Source], snapshot: Snapshot, threads: int) -> None:
    """Give the weights the hashes of `manifest`, and fill in what the sources and the snapshot have.

    The weights may be one of the sources themselves.
    """

    def take(index: int) -> None:
        segment = weights.table.segments[index]
        digest = manifest.hashes[index]
        content = find_segment(sources, segment, digest)
        weights.hashes[index] = digest
        weights.missing.add(index)
        if content is not None:
            if not snapshot.has(digest):
                snapshot.add(index, digest, dense.encode(content, segment.layout))
            weights.fill(index, content)

    for_each(take, weights.selection.indices.tolist(), threads)
    weights.hashes = list(manifest.hashes)
    load_from_snapshot(weights, snapshot, threads)


def fill_in(weights: Contents, sources: Sequence[Source], snapshot: Snapshot, threads: int) -> None:
    """Fill in the missing segments that the sources have, and add them to the snapshot."""

    def take(index: int) -> None:
        segment = weights.table.segments[index]
        digest = weights.hashes[index]
        if (content := find_segment(sources, segment, digest)) is not None:
            snapshot.add(index, digest, dense.encode(content, segment.layout))
            weights.fill(index, content)

    for_each(take, sorted(weights.missing), threads)


def copy_to_snapshot(
    manifest: Manifest, indices: list[int], sources: Sequence[Source], snapshot: Snapshot, threads: int
) -> None:
    """Add those of these segments that the snapshot lacks and a source has."""

    def copy(index: int) -> None:
        segment = manifest.table.segments[index]
        digest = manifest.hashes[index]
        if snapshot.has(digest):
            return
        content = find_segment(sources, segment, digest)
        if content is not None:
            snapshot.add(index, digest, dense.encode(content, segment.layout))

    for_each(copy, indices, threads)


def load_from_snapshot(weights: Weights, snapshot: Snapshot, threads: int) -> None:
    """Fill in the missing segments that the snapshot has."""

    def load(index: int) -> None:
        if (content := snapshot.read(weights.hashes[index], weights.table.segments[index])) is not None:
            weights.fill(index, content)

    for_each(load, [index for index in sorted(weights.missing) if snapshot.has(weights.hashes[index])], threads)


class Assembly:
    """Fills in the missing segments of a store's tip, as they arrive from peers or a mirror.

    A segment may be of an older version than the tip, and is then rolled forward with frames from the log. Each one
    also goes to the snapshot, so a restart resumes where this stopped. `Store` owns it until the tip becomes current.
    """

    def __init__(self, weights: Contents, chain: DeltaChain, oldest_usable: Position, snapshot: Snapshot) -> None:
        """`chain` must have the missing segments' frames from `oldest_usable` on."""
        self.weights = weights
        self.chain = chain
        self.oldest_usable = oldest_usable
        self._snapshot = snapshot

    def offer(self, index: int, position: Position, payload: bytes) -> Outcome:
        """Take a segment as it was at `position`, which is not past the weights' own."""
        if index not in self.weights.missing:
            return Outcome.DONE
        if position < self.oldest_usable:
            return Outcome.RETRY
        segment = self.weights.table.segments[index]
        digest = self.weights.hashes[index]
        try:
            received = dense.decode(payload, segment.size)
        except FormatError:
            return Outcome.BAD
        received_digest = hash_segment(received)
        try:
            content = received if received_digest == digest else self._roll(index, position, received)
            if content is None and received_digest != self.chain.hash_at(index, position):
                return Outcome.BAD
        except FormatError:
            content = None
        if content is None:  # the log is damaged, which is not the peer's fault; a later segment needs none of it
            self.oldest_usable = max([self.oldest_usable, *(patch.position for patch in self.chain.patches)])
            return Outcome.RETRY
        self._snapshot.add(index, received_digest, payload)
        self.weights.fill(index, content)
        return Outcome.DONE

    def _roll(self, index: int, position: Position, content: Array) -> Array | None:
        weights = self.weights
        return roll(
            content, self.chain.frames_after(index, position), weights.table.segments[index], weights.hashes[index]
        )
