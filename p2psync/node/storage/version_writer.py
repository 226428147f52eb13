"""A trainer's node making the next version."""

import logging
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import trio

from p2psync.codec.choice import CodecName, CodecSetting
from p2psync.codec.table import Table
from p2psync.errors import Error, MismatchError
from p2psync.ipc.status import Failure
from p2psync.node.storage.executor import StoreExecutor, in_thread
from p2psync.protocol.records import ATTEMPT_BYTES, Part, Position
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.memory.changeset import ChangeSet, ChangeWriter
from p2psync.store.memory.draft import Draft
from p2psync.store.memory.encoder import PatchEncoder
from p2psync.store.store import Store
from p2psync.swarm import actions, events
from p2psync.swarm.status import TermStatus
from p2psync.swarm.swarm import Swarm
from p2psync.system.files import RawFile

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


@dataclass
class _NewVersion:
    """What the steps of one version work on."""

    draft: Draft
    changes: ChangeSet
    step: int | None
    codec: CodecSetting
    before_encoding: Callable[[Position], Awaitable[None]]
    sealed: SealedManifest | None = None


class VersionWriter:
    """Does the disk and processor work of a trainer's versions, in the steps that the swarm gives it.

    The control server calls it for each publish, and the driver at the start of the term.
    """

    def __init__(
        self, worker: StoreExecutor, replica: Store, swarm: Swarm, report: Callable[[events.Event], None]
    ) -> None:
        self._worker = worker
        self._replica = replica
        self._swarm = swarm
        self._report = report
        self._steps: deque[actions.PublishStep] = deque()
        self.codec: CodecName | None = None  # of the last version
        self._spill: RawFile | None = None  # the changes that a client is handing over, if they are on disk
        self._failure: Failure | None = None  # why the last reserved version was never sealed
        self.fault: Exception | None = None  # what stopped the last version, before or after it had a number

    @property
    def term(self) -> TermStatus:
        term = self._swarm.term_status()
        assert term is not None
        return term

    @property
    def failure(self) -> Failure | None:
        obstacle = self.term.obstacle
        return self._failure if obstacle is None else Failure.of(obstacle)

    def add_step(self, step: actions.PublishStep) -> None:
        self._steps.append(step)

    async def begin_term(self) -> None:
        """Seals the held weights again, if the swarm asks for a handover."""
        replica = self._replica

        async def log_handover(position: Position) -> None:
            logger.info("going on from version %d, in generation %d and epoch %d", position.version, *position.term)

        async with self._worker.write_lock:
            current = replica.current_in_memory
            with self._attempt(
                events.HandoverRequested(secrets.token_bytes(ATTEMPT_BYTES), replica.held, replica.floor)
            ):
                if current is None or not self._steps:
                    return
                try:
                    nothing = ChangeSet(ChangeWriter(replica.home.scratch, 0).file, {})
                    draft = Draft(current.weights, current.weights.table, replica.home.scratch)
                    await self._take_steps(_NewVersion(draft, nothing, current.seal.step, "small", log_handover))
                except OSError as error:  # the first version to be published begins the term as well
                    self._worker.jobs.note(error)

    async def wait_for_term(self) -> None:
        """Returns once this trainer may publish. Do not hold the write lock: a takeover needs it to sync."""
        while True:
            term = self.term
            if term.obstacle is not None:
                raise term.obstacle
            if term.is_active:
                return
            await trio.sleep(_POLL_SECONDS)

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

        async def accept(position: Position) -> None:
            await accepted(position)
            if replica.limits.max_disk is not None:
                with suppress(OSError):  # the patch then meets the same fault
                    await in_thread(lambda: replica.compact_to_fit(min(changes.size, table.size)))

        attempt = secrets.token_bytes(ATTEMPT_BYTES)
        with self._attempt(events.PublishRequested(attempt, replica.held, replica.floor, table.size)):
            with self._noting_faults():
                replica.require_disk(table.size)
            current = replica.current_in_memory
            base = None if current is None else current.weights
            # The client will write over its file, so changes that others on this host may ask for are copied.
            # Those on disk are too large to be worth keeping.
            is_copied = replica.has_readers and self._spill is None
            draft = Draft(base, table, replica.home.scratch, None if is_copied else changes, replica.reserve_spill)
            await self._take_steps(_NewVersion(draft, changes, step, codec, accept))

    @contextmanager
    def _attempt(self, request: events.HandoverRequested | events.PublishRequested) -> Iterator[None]:
        """Asks the swarm for the first step, and tells it when the last has ended. Raises if it refuses."""
        self._report(request)
        try:
            if self._steps and isinstance(self._steps[0], actions.Refuse):
                raise self._steps[0].error
            yield
        finally:
            self._steps.clear()
            self._report(events.PublishEnded())

    async def _take_steps(self, version: _NewVersion) -> None:
        """Each step reports its end, and the swarm then adds the next."""
        while self._steps:
            match step := self._steps.popleft():
                case actions.Refuse(error):
                    raise error
                case actions.Reserve(position):
                    await self._reserve(position)
                case actions.Encode(header):
                    await version.before_encoding(header.position)
                    await self._encode(step, version)
                case actions.CommitDraft():
                    assert version.sealed is not None
                    await self._worker.perform(partial(self._worker.jobs.commit, version.draft, version.sealed))
                case _:
                    assert_never(step)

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
        self._failure = None
        self.fault = None
        self._report(events.Reserved())

    async def _encode(self, order: actions.Encode, version: _NewVersion) -> None:
        replica = self._replica
        header = order.header
        log = self._replica.log.seals
        token = trio.lowlevel.current_trio_token()

        def announce(part: Part) -> None:
            token.run_sync_soon(self._report, events.Produced(part))

        try:
            patch = replica.log.arriving(header.attempt)
            encoder = PatchEncoder(version.draft, version.changes, patch, replica.threads)
            if version.codec != "auto":
                encoder.codec = version.codec
            elif rate := order.swarm_bytes_per_second:
                await in_thread(lambda: encoder.follow_link(rate))
            self.codec = encoder.codec
            sealed = await in_thread(lambda: encoder.encode(header, order.parent, version.step, order.key, announce))
            await in_thread(lambda: replica.record(sealed, patch))
        except (Error, OSError, EOFError) as error:
            cause, self.fault = Failure.of(error), error.with_traceback(None)
            self._failure = Failure(
                cause.kind, f"version {header.position.version} could not be published: {cause.message}"
            )
            logger.error("%s", self._failure.message)
            self._report(events.Lost(header.attempt))
            replica.log.discard(header.attempt)
            replica.log.keep_only(log)  # a seal left on disk beside the next would look like a fork after a restart
            if isinstance(error, MismatchError):
                replica.is_suspect = True
                await self._worker.perform(self._worker.jobs.maintain)  # before the next publish meets the same damage
            return
        version.sealed = sealed
        self._report(events.Produced(sealed.seal))
