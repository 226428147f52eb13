"""Downloading one patch, or one snapshot's segments, from the mirror into the node."""

import random
from collections.abc import Callable
from functools import partial

from p2psync.bounded import BoundedDict
from p2psync.codec.manifest import Manifest
from p2psync.errors import Error, FormatError
from p2psync.node.mirror.async_bucket import AsyncBucket
from p2psync.node.mirror.concurrency import for_each_concurrently
from p2psync.node.storage.executor import StoreExecutor
from p2psync.node.storage.threads import in_thread
from p2psync.protocol.messages import SegmentData
from p2psync.protocol.mirror import object_bodies
from p2psync.protocol.mirror.object_bodies import MAX_BLOCK_BYTES, MAX_SNAPSHOT_BYTES, ChunkPlace
from p2psync.protocol.mirror.object_names import name_of
from p2psync.protocol.records import Position, Seal
from p2psync.swarm.actions import CheckSegment
from p2psync.swarm.events import Event, MirroredChunks, MirroredParts, MirroredSnapshot, Outcome, SegmentChecked
from p2psync.swarm.status import PatchProgress
from p2psync.swarm.swarm import Swarm

_SOURCE = "the mirror"  # in place of a peer's id
_CACHED_MANIFESTS = 2


class MirrorDownloader:
    """Downloads the patch or the snapshot that `MirrorReader` has chosen, and passes it to the swarm or the store.

    It owns only a cache of manifests. A download asks `should_continue` before each block, and what has arrived is kept
    if it stops early. An object that is missing, damaged or forged raises `FormatError`.
    """

    def __init__(
        self, bucket: AsyncBucket, swarm: Swarm, executor: StoreExecutor, report: Callable[[Event], None]
    ) -> None:
        self._bucket = bucket
        self._invite = bucket.invite
        self._swarm = swarm
        self._executor = executor
        self._store = executor.store
        self._report = report
        self._manifests = BoundedDict[bytes, Manifest](_CACHED_MANIFESTS)  # by root

    # Patches

    def progress_if_wanted(self, seal: Seal) -> PatchProgress | None:
        """Return how much of a patch the node has, or None if the swarm does not want that patch."""
        progress = self._swarm.patch_progress(seal.attempt)
        if progress is None or not progress.is_wanted:
            return None
        return progress

    async def download_patch(self, seal: Seal, should_continue: Callable[[], bool]) -> None:
        """Download the parts and chunks that the node lacks of a patch, and report them to the swarm."""
        try:  # first, since the download may cost money
            await self._require_disk_for(seal)
        except Error as error:
            self._executor.give_up_on(seal.header, error)
            return
        progress = self.progress_if_wanted(seal)
        if progress is not None and progress.lacks_parts:
            await self._download_parts(seal)
            progress = self.progress_if_wanted(seal)
        if progress is None or progress.lacks_parts:
            return
        blocks = object_bodies.patch_blocks(progress.parts)

        async def download_block(number: int) -> None:
            if self._lacks_any_chunk(seal, blocks[number]) and should_continue():
                await self._download_chunks(seal, number, blocks[number])

        await for_each_concurrently(download_block, range(len(blocks)))

    async def _require_disk_for(self, seal: Seal) -> None:
        """Raise if `max_disk` leaves no space for this patch."""
        await self._executor.disk_queue.flush()  # or patches that were given up would still count
        await in_thread(partial(self._store.admit_whole_patch, seal))

    async def _download_parts(self, seal: Seal) -> None:
        name = name_of(self._invite, seal, "patch")
        decode = partial(object_bodies.open_parts, seal=seal, root_key=self._invite.root_key)
        parts = await self._bucket.read(name, object_bodies.max_parts_bytes(seal), decode)
        self._report(MirroredParts(parts))

    def _lacks_any_chunk(self, seal: Seal, places: list[ChunkPlace]) -> bool:
        """Return whether the swarm still wants one of these chunks. Peers may have sent them meanwhile."""
        progress = self.progress_if_wanted(seal)
        if progress is None or progress.lacks_parts:
            return False
        return any((progress.known & ~progress.have) >> index & 1 for _, index in places)

    async def _download_chunks(self, seal: Seal, block_number: int, places: list[ChunkPlace]) -> None:
        name = name_of(self._invite, seal, "patch", block_number)
        decode = partial(object_bodies.open_patch_block, places=places)
        chunks = await self._bucket.read(name, MAX_BLOCK_BYTES, decode)
        await self._executor.chunks.wait_for_space()
        placed = [(part, index, data) for (part, index), data in zip(places, chunks, strict=True)]
        self._report(MirroredChunks(placed))

    # Snapshots

    async def estimate_snapshot(self, seal: Seal) -> int:
        """Estimate how many bytes of a snapshot the node would have to download."""
        manifest = await self._manifest_of(seal)
        async with self._executor.write_lock:
            return await in_thread(partial(self._store.estimate_fetch, manifest))

    async def offer_snapshot(self, seal: Seal, ready_at: Position) -> None:
        """Offer the swarm a snapshot's version to skip ahead to, from which patches lead on to `ready_at`."""
        manifest = await self._manifest_of(seal)
        self._report(MirroredSnapshot(seal, manifest.encode(), ready_at))

    async def download_segments(self, seal: Seal, should_continue: Callable[[], bool]) -> None:
        """Download the blocks of a snapshot that hold a segment which the tip lacks, and store those segments.

        Raises `OSError` if the store refuses them because of an error of its own, such as a full disk.
        """
        manifest = await self._manifest_of(seal)
        table = manifest.table
        sizes = (segment.size for segment in table.segments)
        blocks = await self._bucket.in_thread(partial(object_bodies.snapshot_blocks, sizes))
        is_refused = False

        async def download_block(number: int) -> None:
            nonlocal is_refused
            indexes = blocks[number]
            if is_refused or not self._lacks_any_segment(indexes):
                return
            if not should_continue():
                return
            name = name_of(self._invite, seal, "snapshot", number)
            decode = partial(object_bodies.open_snapshot_block, segments=len(indexes))
            payloads = await self._bucket.read(name, MAX_BLOCK_BYTES, decode)
            segments = [
                SegmentData(table.digest, index, seal.position, payload)
                for index, payload in zip(indexes, payloads, strict=True)
            ]
            outcomes = await self._store_segments(segments)
            if Outcome.BAD in outcomes:
                raise FormatError(f"its object {name} is not what the trainer signed")
            if Outcome.RETRY in outcomes:
                is_refused = True

        # In a random order, nodes that download side by side have the most to give each other.
        shuffled = random.sample(range(len(blocks)), len(blocks))
        await for_each_concurrently(download_block, shuffled)
        store_error = self._executor.jobs.last_error
        if is_refused and store_error is not None:
            raise OSError(f"what it holds cannot be kept: {store_error}")

    def _lacks_any_segment(self, indexes: list[int]) -> bool:
        tip = self._store.tip
        if tip is None:
            return False
        return not tip.weights.missing.isdisjoint(indexes)

    async def _store_segments(self, segments: list[SegmentData]) -> set[Outcome]:
        """Have the store check and keep each segment that its tip lacks, and return the outcomes."""
        executor = self._executor
        outcomes = set()
        async with executor.write_lock:
            for segment in segments:
                tip = self._store.tip
                if self._swarm.is_halted or tip is None or tip.seal.position < segment.position:
                    return {Outcome.RETRY}
                if segment.index not in tip.weights.missing:
                    continue
                events = await in_thread(partial(executor.jobs.do, CheckSegment(_SOURCE, segment)))
                for event in events:
                    if isinstance(event, SegmentChecked):
                        outcomes.add(event.outcome)
                        size = len(segment.payload)
                        event = SegmentChecked(_SOURCE, event.table, event.index, event.outcome, mirrored_bytes=size)
                    self._report(event)
        return outcomes

    async def _manifest_of(self, seal: Seal) -> Manifest:
        """Return a snapshot's manifest, and download it unless it is cached."""
        if seal.root not in self._manifests:
            name = name_of(self._invite, seal, "snapshot")
            decode = partial(Manifest.decode, root=seal.root)
            self._manifests[seal.root] = await self._bucket.read(name, MAX_SNAPSHOT_BYTES, decode)
        return self._manifests[seal.root]
