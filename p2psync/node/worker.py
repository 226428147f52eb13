"""The slow work on the weights, one job at a time and off the network's thread."""

import logging
import math
from collections.abc import Callable
from typing import TypeVar, assert_never

import trio

from p2psync.codec.manifest import Manifest
from p2psync.errors import Error, FormatError, MismatchError, NoRoomError
from p2psync.node.ipc import Failure
from p2psync.node.leases import Leases
from p2psync.protocol.actions import Appraise, Assemble, CheckSegment, Commit, Decode, Job
from p2psync.protocol.events import Appraised, Event, Lost, Outcome, SegmentChecked, Settled
from p2psync.protocol.history import follows
from p2psync.protocol.records import Header, Position, Seal
from p2psync.store.decoder import PatchDecoder
from p2psync.store.draft import Draft
from p2psync.store.replica import Replica
from p2psync.store.snapshot import SealedManifest

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TIDY_RETRY_SECONDS = 30.0


async def in_thread(work: Callable[[], T]) -> T:
    """Only the node's end cancels this, and the process then exits without waiting for the thread."""
    return await trio.to_thread.run_sync(work, abandon_on_cancel=True)  # type: ignore[call-arg]  # stale trio-stubs


class Worker:
    def __init__(self, replica: Replica, report: Callable[[Event], None]) -> None:
        self.replica = replica
        self.turn = trio.StrictFIFOLock()  # held by whoever is changing the replica
        self.leases = Leases()
        self.problem: str | None = None  # what last went wrong, until a version is committed
        self.failure: Failure | None = None  # the same, if waiting will not help
        self._report = report
        self._submit, self._jobs = trio.open_memory_channel[Job](math.inf)
        self._decoder: PatchDecoder | None = None
        self._appraised: dict[bytes, Manifest] = {}  # by root: the newest version, and perhaps the origin
        self._untidy = trio.Event()

    def submit(self, job: Job) -> None:
        self._submit.send_nowait(job)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_tidy)
            async for job in self._jobs:
                async with self.turn:
                    await self._do(job)

    async def commit(self, draft: Draft, sealed: SealedManifest, decoder: PatchDecoder | None = None) -> None:
        """With the turn held, and the version on disk."""
        async with self.leases.exclusive():
            await in_thread(lambda: self.replica.commit(draft, sealed, decoder))
        self._moved()

    def note(self, error: Error | OSError) -> None:
        failure = Failure.of(error)
        if failure.message != self.problem:
            logger.error("%s", failure.message)
        self.problem, self.failure = failure.message, failure if isinstance(error, NoRoomError) else None

    async def _do(self, job: Job) -> None:
        match job:
            case Decode(part):
                await self._decode(part.header, part.index)
            case Commit(seal):
                self._report(Settled(seal.attempt, await self._apply_patch(seal)))
            case Appraise():
                self._report(Appraised(job.peer, job.seal, await self._appraise(job)))
            case Assemble(seal, ready_at):
                self._report(Settled(seal.attempt, await self._assemble(seal, ready_at)))
            case CheckSegment(peer, segment):
                before = self.replica.current
                try:
                    outcome = await in_thread(lambda: self.replica.offer_segment(segment))
                except OSError as error:
                    self.note(error)
                    outcome = Outcome.RETRY
                self._report(SegmentChecked(peer, segment.table, segment.index, outcome))
                if self.replica.current is not before:
                    self._moved()
            case _:
                assert_never(job)

    def _decoder_for(self, header: Header) -> PatchDecoder | None:
        """None for a job that was overtaken while it waited."""
        replica = self.replica
        patch = replica.log.find(header.attempt)
        if patch is None or not follows(header, None if replica.tip is None else replica.tip.seal):
            return None
        if self._decoder is None or self._decoder.patch is not patch:
            self._decoder = None  # its memory is free before the next one asks for more
            self._decoder = replica.decoder_for(patch)
        return self._decoder

    async def _decode(self, header: Header, last_part: int) -> None:
        if decoder := self._decoder_for(header):
            try:
                await in_thread(lambda: decoder.decode_through(last_part))
            except (Error, OSError) as error:
                self._decoder = None  # the commit meets the same fault again, and reports it
                if isinstance(error, NoRoomError):
                    self.note(error)
                    self._report(Lost(header.attempt))

    async def _apply_patch(self, seal: Seal) -> Outcome:
        decoder, self._decoder = self._decoder_for(seal.header), None
        if decoder is None:
            return Outcome.DONE
        try:
            draft, sealed = await in_thread(lambda: decoder.finish(seal))
            await in_thread(lambda: self.replica.record(sealed, decoder.patch))
        except (Error, OSError) as error:
            self.note(error)
            return Outcome.BAD if isinstance(error, FormatError | MismatchError) else Outcome.RETRY
        await self.commit(draft, sealed, decoder)
        return Outcome.DONE

    async def _appraise(self, job: Appraise) -> int | None:
        try:
            manifest = await in_thread(lambda: Manifest.decode(job.manifest, job.seal.root))
        except FormatError:
            return None
        self._appraised = dict([*self._appraised.items(), (job.seal.root, manifest)][-2:])
        return await in_thread(lambda: self.replica.appraise(manifest))

    async def _assemble(self, seal: Seal, ready_at: Position) -> Outcome:
        replica, sealed = self.replica, SealedManifest(seal, self._appraised[seal.root])
        self._appraised, self._decoder = {}, None
        if replica.tip is not None and replica.tip.seal.position >= seal.position:
            return Outcome.DONE
        logger.info("fetching the segments of version %d", seal.position.version)
        try:
            await in_thread(lambda: replica.assemble(sealed, ready_at))
        except (Error, OSError) as error:
            self.note(error)
            self._report(replica.holding())
            return Outcome.RETRY
        self._moved()
        return Outcome.DONE

    def _moved(self) -> None:
        self.problem = self.failure = self._decoder = None
        self._report(self.replica.holding())
        self._untidy.set()

    async def _keep_tidy(self) -> None:
        while True:
            await self._untidy.wait()
            async with self.turn:
                log = self.replica.log.seals
                try:
                    has_more, has_failed = await in_thread(self.replica.tidy), False
                except (Error, OSError) as error:
                    self.note(error)
                    has_more = has_failed = True
                if self.replica.log.seals != log:
                    self._report(self.replica.holding())
                if not has_more:
                    self._untidy = trio.Event()
            if has_failed:
                await trio.sleep(_TIDY_RETRY_SECONDS)
