"""Bringing one patch, or one snapshot's segments, from the mirror into the node."""

import random
from collections.abc import Callable
from functools import partial

from p2psync.bounded import BoundedDict
from p2psync.codec.manifest import Manifest
from p2psync.errors import Error, FormatError
from p2psync.node.mirror.access import Access, for_each
from p2psync.node.storage.executor import StoreExecutor
from p2psync.node.storage.threads import in_thread
from p2psync.protocol.messages import SegmentData
from p2psync.protocol.mirror import object_bodies
from p2psync.protocol.mirror.object_names import name_of
from p2psync.protocol.records import Position, Seal
from p2psync.swarm.actions import CheckSegment
from p2psync.swarm.events import Event, MirroredChunks, MirroredParts, MirroredSnapshot, Outcome, SegmentChecked
from p2psync.swarm.status import PatchProgress
from p2psync.swarm.swarm import Swarm

_SOURCE = "the mirror"  # where a peer's id would stand


class Downloads:
    """Each stops early once `may_go_on` says so, and what has come stays. Bad data is a `FormatError`."""

    def __init__(self, access: Access, swarm: Swarm, worker: StoreExecutor, report: Callable[[Event], None]) -> None:
        self._access = access
        self._swarm = swarm
        self._worker = worker
        self._report = report
        self._manifests = BoundedDict[bytes, Manifest](2)  # by root

    def wanted_patch(self, seal: Seal) -> PatchProgress | None:
        progress = self._swarm.patch_progress(seal.attempt)
        return progress if progress is not None and progress.is_wanted else None

    async def take_patch(self, seal: Seal, may_go_on: Callable[[], bool]) -> None:
        try:  # before a download that may be paid for
            await self._worker.disk_queue.flush()  # or patches that were given up would still count
            await in_thread(partial(self._worker.store.log.admit, seal.header, seal.patch_bytes))
        except Error as error:
            self._worker.give_up_on(seal.header, error)
            return
        access = self._access
        progress = self.wanted_patch(seal)
        if progress is not None and progress.lacks_parts:
            open_parts = partial(object_bodies.open_parts, seal=seal, root_key=access.invite.root_key)
            parts = await access.read(
                name_of(access.invite, seal, "patch"), object_bodies.max_parts_bytes(seal), open_parts
            )
            self._report(MirroredParts(parts))
            progress = self.wanted_patch(seal)
        if progress is None or progress.lacks_parts:
            return
        blocks = object_bodies.patch_blocks(progress.parts)

        async def take(number: int) -> None:
            places = blocks[number]
            latest = self.wanted_patch(seal)
            if latest is None or latest.lacks_parts:
                return
            if not all(latest.have >> index & 1 for _, index in places) and may_go_on():
                name = name_of(access.invite, seal, "patch", number)
                chunks = await access.read(
                    name, object_bodies.MAX_BLOCK_BYTES, partial(object_bodies.open_patch_block, places=places)
                )
                await self._worker.chunks.wait_for_space()
                self._report(MirroredChunks([(*place, data) for place, data in zip(places, chunks, strict=True)]))

        await for_each(take, range(len(blocks)))

    async def appraise(self, seal: Seal) -> int:
        manifest = await self._manifest_of(seal)
        async with self._worker.write_lock:
            return await in_thread(partial(self._worker.store.estimate_fetch, manifest))

    async def start_from(self, seal: Seal, ready_at: Position) -> None:
        self._report(MirroredSnapshot(seal, (await self._manifest_of(seal)).encode(), ready_at))

    async def take_segments(self, seal: Seal, may_go_on: Callable[[], bool]) -> None:
        access = self._access
        store = self._worker.store
        table = (await self._manifest_of(seal)).table
        blocks = await access.in_thread(partial(object_bodies.snapshot_blocks, (it.size for it in table.segments)))
        is_refused = False

        async def take(number: int) -> None:
            nonlocal is_refused
            tip = store.tip
            indexes = blocks[number]
            if tip is None or is_refused or all(map(tip.weights.has, indexes)) or not may_go_on():
                return
            open_block = partial(object_bodies.open_snapshot_block, segments=len(indexes))
            name = name_of(access.invite, seal, "snapshot", number)
            payloads = await access.read(name, object_bodies.MAX_BLOCK_BYTES, open_block)
            segments = [
                SegmentData(table.digest, at, seal.position, it) for at, it in zip(indexes, payloads, strict=True)
            ]
            outcomes = await self._check(segments)
            if Outcome.BAD in outcomes:
                raise FormatError(f"its object {name} is not what the trainer signed")
            is_refused |= Outcome.RETRY in outcomes

        # Nodes that fetch side by side then have the most to give each other.
        await for_each(take, random.sample(range(len(blocks)), len(blocks)))
        if is_refused and (trouble := self._worker.jobs.last_error) is not None:
            raise OSError(f"what it holds cannot be kept: {trouble}")

    async def _check(self, segments: list[SegmentData]) -> set[Outcome]:
        worker = self._worker
        outcomes = set()
        async with worker.write_lock:
            for segment in segments:
                tip = worker.store.tip
                if self._swarm.is_halted or tip is None or tip.seal.position < segment.position:
                    return {Outcome.RETRY}
                if tip.weights.has(segment.index):
                    continue
                for event in await in_thread(partial(worker.jobs.do, CheckSegment(_SOURCE, segment))):
                    if isinstance(event, SegmentChecked):
                        outcomes.add(event.outcome)
                        event = SegmentChecked(_SOURCE, event.table, event.index, event.outcome, len(segment.payload))
                    self._report(event)
        return outcomes

    async def _manifest_of(self, seal: Seal) -> Manifest:
        if seal.root not in self._manifests:
            name = name_of(self._access.invite, seal, "snapshot")
            decode = partial(Manifest.decode, root=seal.root)
            self._manifests[seal.root] = await self._access.read(name, object_bodies.MAX_SNAPSHOT_BYTES, decode)
        return self._manifests[seal.root]
