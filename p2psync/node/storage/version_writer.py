"""Reserves, encodes, signs and commits a trainer's next version."""

import logging
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial

import trio

from p2psync.codec.choice import CodecName, CodecSetting
from p2psync.codec.frames import encode_table
from p2psync.codec.table import Table
from p2psync.errors import Error, MismatchError
from p2psync.ipc.requests import EncodingOrder
from p2psync.ipc.status import Failure
from p2psync.node.storage.executor import StoreExecutor
from p2psync.node.storage.spills import SpillKeeper
from p2psync.node.storage.steps import StepQueue
from p2psync.node.storage.threads import in_thread
from p2psync.protocol.records import ATTEMPT_BYTES, NOTHING, Header, IndexedHeader, Part, Position, Seal
from p2psync.store.indexed_parts import hash_parts, table_part
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.draft import Draft
from p2psync.store.memory.encoder import PatchEncoder
from p2psync.store.signing import record_signed, root_after, write_handover
from p2psync.store.store import Store, VerifiedPatch
from p2psync.swarm import actions, events
from p2psync.swarm.status import TermStatus
from p2psync.swarm.swarm import Swarm

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05

Writing = Callable[[], Awaitable[VerifiedPatch]]  # puts a version's patch in the log


class VersionWriter:
    """Does the disk and processor work of a trainer's versions, in the steps that the swarm gives it.

    `PublishSequence` sets the order: `Reserve`, `Encode`, `CommitDraft`. The write lock is held from the first to the
    last. The control server calls `publish` for each version, or at a signer `sign`. The driver calls `begin_term`.
    """

    def __init__(
        self, executor: StoreExecutor, store: Store, swarm: Swarm, report: Callable[[events.Event], None]
    ) -> None:
        self._executor = executor
        self._store = store
        self._swarm = swarm
        self._report = report
        self.steps = StepQueue()
        self.spills = SpillKeeper(store, self._note_fault)
        self.codec: CodecName | None = None  # of the last version
        self.in_progress = NOTHING  # the version that a client has been promised, until it is held or has failed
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

    async def begin_term(self) -> None:
        """Seals the held weights again, if the swarm asks for a handover."""
        store = self._store
        async with self._executor.write_lock:
            with self._attempt(events.HandoverRequested(_new_attempt(), store.held, store.floor)):
                if not self.steps:
                    return
                try:
                    order = await self._reserve()
                except OSError as error:  # the first version to be published begins the term as well
                    self._executor.jobs.note(error)
                    return
                position = order.header.position
                logger.info("going on from version %d, in generation %d and epoch %d", position.version, *position.term)
                await self._seal(order.header, partial(self._write_handover, order))

    async def wait_for_term(self) -> None:
        """Returns once this trainer may publish. Do not hold the write lock: a takeover needs it to sync."""
        while True:
            term = self.term
            if term.obstacle is not None:
                raise term.obstacle
            if term.is_active:
                return
            await trio.sleep(_POLL_SECONDS)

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
        with self._attempt(await self._request_for(table)):
            reservation = await self.steps.next(actions.Reserve)
            await self._require_disk(table)
            current = store.current_in_memory
            base = None if current is None else current.weights
            # The client will write over its file, so changes that others on this host may ask for are copied.
            # Those on disk are too large to be worth keeping.
            is_copied = store.has_readers and self.spills.spill is None
            draft = await in_thread(partial(store.new_draft, base, table, None if is_copied else changes))
            order = await self._reserve(reservation)
            self.in_progress = order.header.position
            await accepted(order.header.position)
            if store.limits.max_disk is not None:
                with suppress(OSError):  # the patch then meets the same fault
                    await in_thread(lambda: store.compact_to_fit(min(changes.size, table.size)))
            await self._seal(order.header, partial(self._write_patch, order, draft, changes, step, codec))

    async def sign(
        self, table: Table, step: int | None, owners: tuple[str, ...], start: Callable[[EncodingOrder], Awaitable[None]]
    ) -> None:
        """Like `publish`, for a version that owners encode. `start` returns once they all have their changes."""
        with self._attempt(await self._request_for(table, owners)):
            reservation = await self.steps.next(actions.Reserve)
            await self._require_disk(table)
            order = await self._reserve(reservation)
            self.in_progress = order.header.position
            await self._seal(order.header, partial(self._collect, order, table, step, owners, start))

    async def _request_for(self, table: Table, owners: tuple[str, ...] = ()) -> events.PublishRequested:
        digest = await in_thread(lambda: table.digest)
        return events.PublishRequested(_new_attempt(), self._store.held, self._store.floor, table.size, digest, owners)

    @contextmanager
    def _attempt(self, request: events.HandoverRequested | events.PublishRequested) -> Iterator[None]:
        """Asks the swarm for the first step, and tells it when the last has ended."""
        self._report(request)
        try:
            yield
        finally:
            self.in_progress = NOTHING
            self._report(events.PublishEnded("" if self._failure is None else self._failure.message))
            self.steps.clear()

    def _note_fault(self, error: Error | OSError) -> None:
        """Keeps an error for the status until a version gets further."""
        self.fault = copy(error)  # with no traceback, whose frames hold the version's changes

    async def _require_disk(self, table: Table) -> None:
        try:
            await in_thread(lambda: self._store.require_disk(self._store.select(table).footprint))
        except Error as error:
            self._note_fault(error)
            raise

    async def _reserve(self, reservation: actions.Reserve | None = None) -> actions.Encode:
        position = (reservation or await self.steps.next(actions.Reserve)).position
        try:
            await in_thread(lambda: self._store.home.save_position("reserved", position))
        except (Error, OSError) as error:
            self._note_fault(error)
            raise
        self._failure = None
        self.fault = None
        self._report(events.Reserved())
        return await self.steps.next(actions.Encode)

    async def _seal(self, header: Header, write: Writing) -> None:
        """Has the patch written, announces its seal, and commits. After a failure, it leaves the log as it was."""
        logged_before = self._store.log.seals
        try:
            verified = await write()
        except (Error, OSError, EOFError) as error:
            await self._abandon(header, error, logged_before)
            return
        self._report(events.Produced(verified.sealed.seal))
        await self.steps.next(actions.CommitDraft)
        await self._executor.perform(partial(self._executor.jobs.commit, verified.commit))

    async def _write_handover(self, order: actions.Encode) -> VerifiedPatch:
        assert order.parent is not None
        part, seal = await in_thread(partial(write_handover, self._store, order.header, order.parent, order.key))
        self._report(events.Produced(part))
        return await in_thread(partial(record_signed, self._store, seal, [part]))

    async def _write_patch(
        self, order: actions.Encode, draft: Draft, changes: ChangeSet, step: int | None, codec: CodecSetting
    ) -> VerifiedPatch:
        store = self._store
        token = trio.lowlevel.current_trio_token()

        def announce(part: Part) -> None:
            token.run_sync_soon(self._report, events.Produced(part))

        patch = await in_thread(partial(store.log.arriving, order.header.attempt))
        encoder = PatchEncoder(draft, changes, patch, store.threads)
        await in_thread(partial(encoder.set_codec, codec, order.swarm_bytes_per_second))
        self.codec = encoder.codec
        sealed = await in_thread(lambda: encoder.encode(order.header, order.parent, step, order.key, announce))
        await in_thread(lambda: store.record(sealed, patch))
        return VerifiedPatch(sealed, partial(store.commit, draft, sealed))

    async def _collect(
        self,
        order: actions.Encode,
        table: Table,
        step: int | None,
        owners: tuple[str, ...],
        start: Callable[[EncodingOrder], Awaitable[None]],
    ) -> VerifiedPatch:
        """Takes a signer's steps, while `Signing` deals with the owners."""
        store = self._store
        assert isinstance(order.header, IndexedHeader)
        base = None if store.current is None else store.current.weights
        is_same_table = base is not None and base.table.digest == table.digest
        first_part = await in_thread(lambda: table_part(encode_table(None if is_same_table else table)))
        wanted = None if store.share is None else await in_thread(lambda: store.select(table).segments)
        await start(EncodingOrder(order.header, order.swarm_bytes_per_second, len(owners)))
        self._report(events.OwnersStarted(owners, first_part, wanted, step))
        hash_list = (await self.steps.next(actions.ComputeRoot)).hash_list
        root = await in_thread(partial(root_after, base, table, hash_list))
        self._report(events.RootComputed(root, await in_thread(lambda: tuple(hash_parts(hash_list)))))
        recording = await self.steps.next(actions.RecordSeal)
        await self._executor.disk_queue.flush()
        return await in_thread(partial(record_signed, store, recording.seal, list(recording.parts)))

    async def _abandon(self, header: Header, error: Error | OSError | EOFError, logged: tuple[Seal, ...]) -> None:
        """Gives up a version that could not be sealed, and keeps only the `logged` patches."""
        store = self._store
        cause = Failure.of(error)
        self.fault = error.with_traceback(None)
        message = f"version {header.position.version} could not be published: {cause.message}"
        self._failure = Failure(cause.kind, message)
        logger.error("%s", message)
        self._report(events.Lost(header.attempt))
        await self._executor.disk_queue.flush()
        await in_thread(partial(store.log.discard, header.attempt))
        # A seal left on disk beside the next would look like a fork after a restart.
        await in_thread(partial(store.log.keep_only, logged))
        if isinstance(error, MismatchError):
            # Repair now, before the next publish meets the same damage.
            store.is_suspect = True
            await self._executor.perform(self._executor.jobs.maintain)


def _new_attempt() -> bytes:
    return secrets.token_bytes(ATTEMPT_BYTES)
