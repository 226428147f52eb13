"""A trainer's node making the next version."""

import logging
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy

import trio

from p2psync.codec.choice import CodecName, CodecSetting
from p2psync.codec.table import Table
from p2psync.errors import Error, MismatchError, NetworkError
from p2psync.ipc.status import Failure
from p2psync.node.storage.executor import StoreExecutor, in_thread
from p2psync.protocol.records import Part, Position
from p2psync.store.memory.changeset import ChangeSet, ChangeWriter
from p2psync.store.memory.draft import Draft
from p2psync.store.memory.encoder import PatchEncoder
from p2psync.store.replica import Replica
from p2psync.swarm.events import Event, Lost, Produced
from p2psync.swarm.swarm import Swarm
from p2psync.swarm.sync.publisher_term import PublisherTerm
from p2psync.system.files import RawFile

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class VersionWriter:
    def __init__(
        self,
        worker: StoreExecutor,
        replica: Replica,
        swarm: Swarm,
        tenure: PublisherTerm,
        report: Callable[[Event], None],
    ) -> None:
        self._worker = worker
        self._replica = replica
        self._swarm = swarm
        self._report = report
        self.tenure = tenure
        self.codec: CodecName | None = None  # of the last version
        self.is_in_office = False
        self._spill: RawFile | None = None  # the changes that a client is handing over, if they are on disk
        self._failure: Failure | None = None  # why the last reserved version was never sealed
        self.fault: Exception | None = None  # what stopped the last version, before or after it had a number

    @property
    def failure(self) -> Failure | None:
        obstacle = self._obstacle()
        return self._failure if obstacle is None else Failure.of(obstacle)

    async def take_office(self) -> None:
        """Listen to the swarm, sync if this is a takeover, and tell everyone if a new term begins."""
        while not self.tenure.is_ready(self._swarm.mesh.untried()):
            await trio.sleep(_POLL_SECONDS)
        async with self._worker.write_lock:
            current = self._replica.current
            position = self.tenure.handover()
            if current is not None and position is not None and self._obstacle() is None:
                logger.info("going on from version %d, in generation %d and epoch %d", position.version, *position.term)
                try:
                    nothing = ChangeSet(ChangeWriter(self._replica.home.scratch, 0).file, {})
                    draft = Draft(current.weights, current.weights.table, self._replica.home.scratch)
                    await self._reserve(self.tenure.last_used(self._replica.floor))
                    await self._seal(draft, nothing, position, current.seal.step, "small")
                except OSError as error:  # the first version to be published begins the term as well
                    self._worker.jobs.note(error)
        self.is_in_office = True

    async def wait_for_office(self) -> None:
        """Without the worker's turn, which a takeover needs for its sync."""
        while (obstacle := self._obstacle()) is None and not self.is_in_office:
            await trio.sleep(_POLL_SECONDS)
        if obstacle is not None:
            raise obstacle

    @contextmanager
    def room_for_a_version(self) -> Iterator[Callable[[int, int, RawFile | None], Awaitable[None]]]:
        """With the worker's turn held, from a client's capture to the commit. Gives the answer to its `NeedRoom`."""
        checked_bytes = 0  # a spill asks every few MiB, and a look at the cgroups takes milliseconds

        async def make_room(model_bytes: int, spill_bytes: int, file: RawFile | None) -> None:
            nonlocal checked_bytes
            self._spill = self._spill or file
            with self._noting_faults():
                if model_bytes > checked_bytes:
                    self._replica.require_capacity_to_publish(model_bytes)
                    checked_bytes = model_bytes
                if (spill := self._spill) is not None:
                    await in_thread(lambda: self._replica.reserve_own_spill(spill, spill_bytes, model_bytes))

        try:
            yield make_room
        finally:
            if self._spill is not None:
                self._replica.quota.release(self._spill)  # the client may keep it open for long, as in a traceback
                self._spill = None

    async def publish(
        self,
        table: Table,
        changes: ChangeSet,
        step: int | None,
        codec: CodecSetting,
        accepted: Callable[[Position], Awaitable[None]],
    ) -> None:
        """With the worker's turn held. Errors before `accepted` are raised; later ones end up in `failure`."""
        replica = self._replica
        if (obstacle := self._obstacle()) is not None:
            raise obstacle
        with self._noting_faults():
            replica.require_disk(table.size)
        base = None if replica.current is None else replica.current.weights
        # The client will write over its file, so changes that others on this host may ask for are copied.
        # Those on disk are too large to be worth keeping.
        is_copied = replica.has_readers and self._spill is None
        draft = Draft(base, table, replica.home.scratch, None if is_copied else changes, replica.reserve_spill)
        last = self.tenure.last_used(replica.floor)
        position = last._replace(version=last.version + 1)
        await self._reserve(position)
        await accepted(position)
        if replica.limits.max_disk is not None:
            with suppress(OSError):  # the patch then meets the same fault
                await in_thread(lambda: replica.compact_to_fit(min(changes.size, table.size)))
        await self._seal(draft, changes, position, step, codec)

    def _obstacle(self) -> Error | None:
        obstacle = self.tenure.obstacle()
        if isinstance(obstacle, NetworkError) and (problem := self._swarm.mesh.problem()):
            return NetworkError(f"{problem[0]}; {obstacle}")
        return obstacle

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        """The client gets the error. This shows it in the status too, until a version gets further."""
        try:
            yield
        except (Error, OSError) as error:
            self.fault = copy(error)  # with no traceback, whose frames hold the version's changes
            raise

    async def _reserve(self, position: Position) -> None:
        with self._noting_faults():
            await in_thread(lambda: self._replica.home.save_position("reserved", position))
        self.tenure.reserve(position)
        self._failure = None
        self.fault = None

    async def _seal(
        self, draft: Draft, changes: ChangeSet, position: Position, step: int | None, codec: CodecSetting
    ) -> None:
        replica = self._replica
        key = self.tenure.credentials.key
        log = self._replica.log.seals
        parent = replica.held
        token = trio.lowlevel.current_trio_token()
        header = self.tenure.header(self._swarm.swarm_id, secrets.token_bytes(16), position, parent, draft.table.size)

        def announce(part: Part) -> None:
            token.run_sync_soon(self._report, Produced(part))

        try:
            patch = replica.log.arriving(header.attempt)
            encoder = PatchEncoder(draft, changes, patch, replica.threads)
            if codec != "auto":
                encoder.codec = codec
            elif rate := self._swarm.reporter.swarm_throughput():
                await in_thread(lambda: encoder.follow_link(rate))
            self.codec = encoder.codec
            sealed = await in_thread(lambda: encoder.encode(header, parent, step, key, announce))
            await in_thread(lambda: replica.record(sealed, patch))
        except (Error, OSError, EOFError) as error:
            cause, self.fault = Failure.of(error), error.with_traceback(None)
            self._failure = Failure(cause.kind, f"version {position.version} could not be published: {cause.message}")
            logger.error("%s", self._failure.message)
            self._report(Lost(header.attempt))
            replica.log.discard(header.attempt)
            replica.log.keep_only(log)  # a seal left on disk beside the next would look like a fork after a restart
            if isinstance(error, MismatchError):
                replica.is_suspect = True
                await self._worker.perform(self._worker.jobs.maintain)  # before the next publish meets the same damage
            return
        self._report(Produced(sealed.seal))
        await self._worker.perform(lambda: self._worker.jobs.commit(draft, sealed))
