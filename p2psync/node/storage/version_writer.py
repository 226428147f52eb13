"""Reserves, encodes, signs and commits a trainer's next version."""

import logging
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, assert_never

import trio

from p2psync.codec.choice import CodecName, CodecSetting
from p2psync.codec.table import Table
from p2psync.errors import Error, MismatchError
from p2psync.ipc.status import Failure
from p2psync.node.storage.executor import StoreExecutor
from p2psync.node.storage.threads import in_thread
from p2psync.protocol.records import ATTEMPT_BYTES, Header, Part, Position, Seal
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

# Makes space for a version, or raises. It takes the model's size so far, the spill's size to be, and the spill's file.
ReserveSpace: TypeAlias = Callable[[int, int, RawFile | None], Awaitable[None]]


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

    `PublishSequence` sets the order: `Reserve`, `Encode`, `CommitDraft`. The driver adds each step before `report`
    returns, so having no step means that the version has ended. The write lock is held from the first to the last.
    The control server calls it for each publish, and the driver at the start of the term.
    """

    def __init__(
        self, executor: StoreExecutor, store: Store, swarm: Swarm, report: Callable[[events.Event], None]
    ) -> None:
        self._executor = executor
        self._store = store
        self._swarm = swarm
        self._report = report
        self._steps: deque[actions.PublishStep] = deque()
        self.codec: CodecName | None = None  # of the last version
        self._spill: RawFile | None = None  # the changes that a client is submitting, if they are on disk
        self._failure: Failure | None = None  # why the last reserved version was never sealed
        self.fault: Exception | None = None  # what stopped the last version, before or after it had a number

    @property
    def term(self) -> TermStatus:
        term = self._swarm.term_status()
        assert term is not None
        return term

    @property
    def failure(self) -> Failure | None:
        """Why this trainer may not publish, or else why its last version was never sealed."""
        obstacle = self.term.obstacle
        return self._failure if obstacle is None else Failure.of(obstacle)

    def add_step(self, step: actions.PublishStep) -> None:
        self._steps.append(step)

    async def begin_term(self) -> None:
        """Seals the held weights again, if the swarm asks for a handover."""
        store = self._store
        scratch = store.home.scratch

        async def log_handover(position: Position) -> None:
            logger.info("going on from version %d, in generation %d and epoch %d", position.version, *position.term)

        async with self._executor.write_lock:
            current = store.current_in_memory
            request = events.HandoverRequested(secrets.token_bytes(ATTEMPT_BYTES), store.held, store.floor)
            with self._attempt(request):
                if current is None or not self._steps:
                    return
                try:
                    no_changes = await in_thread(lambda: ChangeWriter(scratch, 0).changes())
                    draft = await in_thread(partial(Draft, current.weights, current.weights.table, scratch))
                    await self._take_steps(_NewVersion(draft, no_changes, current.seal.step, "small", log_handover))
                except OSError as error:  # the first version to be published begins the term as well
                    self._executor.jobs.note(error)

    async def wait_for_term(self) -> None:
        """Returns once this trainer may publish. Do not hold the write lock: a takeover needs it to sync."""
        while True:
            term = self.term
            if term.obstacle is not None:
                raise term.obstacle
            if term.is_active:
                return
            await trio.sleep(_POLL_SECONDS)

    @asynccontextmanager
    async def reserving_space(self) -> AsyncIterator[ReserveSpace]:
        """Gives the function that answers a client's `NeedRoom`, and frees the client's spill at the end.

        The block lasts from the client's capture to the commit. The caller must hold the write lock.
        """
        checked_bytes = 0  # a spill asks every few MiB, and a look at the cgroups takes milliseconds

        async def reserve_space(model_bytes: int, spill_bytes: int, file: RawFile | None) -> None:
            nonlocal checked_bytes
            self._spill = self._spill or file
            with self._noting_faults():
                if model_bytes > checked_bytes:
                    await in_thread(partial(self._store.require_capacity_to_publish, model_bytes))
                    checked_bytes = model_bytes
                spill = self._spill
                if spill is not None:
                    await in_thread(lambda: self._store.reserve_own_spill(spill, spill_bytes, model_bytes))

        try:
            yield reserve_space
        finally:
            if self._spill is not None:
                # The client may keep it open for long, as in a traceback.
                await in_thread(partial(self._store.quota.release, self._spill))
                self._spill = None

    async def publish(
        self,
        table: Table,
        changes: ChangeSet,
        step: int | None,
        codec: CodecSetting,
        accepted: Callable[[Position], Awaitable[None]],
    ) -> None:
        """Makes the next version from a client's changes. The caller must hold the write lock.

        `accepted` is called once the version has its position. Earlier errors are raised, and later ones end up in
        `failure`.
        """
        store = self._store

        async def accept(position: Position) -> None:
            await accepted(position)
            if store.limits.max_disk is not None:
                with suppress(OSError):  # the patch then meets the same fault
                    await in_thread(lambda: store.compact_to_fit(min(changes.size, table.size)))

        attempt = secrets.token_bytes(ATTEMPT_BYTES)
        with self._attempt(events.PublishRequested(attempt, store.held, store.floor, table.size)):
            with self._noting_faults():
                store.require_disk(table.size)
            current = store.current_in_memory
            base = None if current is None else current.weights
            # The client will write over its file, so changes that others on this host may ask for are copied.
            # Those on disk are too large to be worth keeping.
            is_copied = store.has_readers and self._spill is None
            given = None if is_copied else changes
            draft = await in_thread(partial(Draft, base, table, store.home.scratch, given, store.reserve_spill))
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
        """Takes steps until none is left. Each reports its end, and the swarm then adds the next."""
        while self._steps:
            step = self._steps.popleft()
            match step:
                case actions.Refuse(error):
                    raise error
                case actions.Reserve(position):
                    await self._reserve(position)
                case actions.Encode(header):
                    await version.before_encoding(header.position)
                    await self._encode(step, version)
                case actions.CommitDraft():
                    assert version.sealed is not None
                    await self._executor.perform(partial(self._executor.jobs.commit, version.draft, version.sealed))
                case _:
                    assert_never(step)

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        """Keeps an error for the status until a version gets further, and raises it for the client."""
        try:
            yield
        except (Error, OSError) as error:
            self.fault = copy(error)  # with no traceback, whose frames hold the version's changes
            raise

    async def _reserve(self, position: Position) -> None:
        with self._noting_faults():
            await in_thread(lambda: self._store.home.save_position("reserved", position))
        self._failure = None
        self.fault = None
        self._report(events.Reserved())

    async def _encode(self, order: actions.Encode, version: _NewVersion) -> None:
        """Writes the patch to the log, and reports its seal. After a failure, it leaves the log as it was."""
        logged_before = self._store.log.seals
        try:
            version.sealed = await self._write_patch(order, version)
        except (Error, OSError, EOFError) as error:
            await self._abandon(order.header, error, logged_before)
        else:
            self._report(events.Produced(version.sealed.seal))

    async def _write_patch(self, order: actions.Encode, version: _NewVersion) -> SealedManifest:
        store = self._store
        header = order.header
        token = trio.lowlevel.current_trio_token()

        def announce(part: Part) -> None:
            token.run_sync_soon(self._report, events.Produced(part))

        patch = await in_thread(partial(store.log.arriving, header.attempt))
        encoder = PatchEncoder(version.draft, version.changes, patch, store.threads)
        if version.codec != "auto":
            encoder.codec = version.codec
        elif order.swarm_bytes_per_second:
            await in_thread(partial(encoder.choose_codec, order.swarm_bytes_per_second))
        self.codec = encoder.codec
        sealed = await in_thread(lambda: encoder.encode(header, order.parent, version.step, order.key, announce))
        await in_thread(lambda: store.record(sealed, patch))
        return sealed

    async def _abandon(self, header: Header, error: Error | OSError | EOFError, logged: tuple[Seal, ...]) -> None:
        """Gives up a version that could not be sealed, and keeps only the `logged` patches."""
        store = self._store
        cause = Failure.of(error)
        self.fault = error.with_traceback(None)
        message = f"version {header.position.version} could not be published: {cause.message}"
        self._failure = Failure(cause.kind, message)
        logger.error("%s", message)
        self._report(events.Lost(header.attempt))
        await in_thread(partial(store.log.discard, header.attempt))
        # A seal left on disk beside the next would look like a fork after a restart.
        await in_thread(partial(store.log.keep_only, logged))
        if isinstance(error, MismatchError):
            # Repair now, before the next publish meets the same damage.
            store.is_suspect = True
            await self._executor.perform(self._executor.jobs.maintain)
