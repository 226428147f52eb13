"""Encodes and commits an owner's share of each version."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy
from functools import partial

import trio

from p2psync.codec.choice import CodecName, CodecSetting
from p2psync.codec.manifest import Manifest
from p2psync.codec.shares import Share
from p2psync.codec.table import Table
from p2psync.errors import Error, MismatchError, UsageError
from p2psync.ipc.requests import EncodingOrder
from p2psync.ipc.status import Failure
from p2psync.node.storage.executor import StoreExecutor
from p2psync.node.storage.spills import SpillKeeper
from p2psync.node.storage.steps import StepQueue
from p2psync.node.storage.threads import in_thread
from p2psync.protocol.parts import UnsignedPart
from p2psync.protocol.records import Part, Position, open_seal
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.draft import Draft
from p2psync.store.memory.encoder import PatchEncoder
from p2psync.store.owner_store import OwnerStore
from p2psync.swarm import actions, events

logger = logging.getLogger(__name__)


class ShareWriter:
    """Does an owner's disk and processor work, in the steps that `Owning` gives it.

    They are a `WritePart` for each of its parts, then `Prepare` and `CommitDraft`. The control server calls it.
    """

    def __init__(self, executor: StoreExecutor, store: OwnerStore, report: Callable[[events.Event], None]) -> None:
        self._executor = executor
        self._store = store
        self._report = report
        self.steps = StepQueue()
        self.spills = SpillKeeper(store, self._note_fault)
        self.codec: CodecName | None = None  # of the last version
        self.fault: Exception | None = None  # what stopped the last version

    async def align(self, raw_seal: bytes, manifest: bytes) -> bool:
        """Moves to the signer's version, and returns whether it could. That may take the version's manifest."""
        store = self._store
        seal = open_seal(raw_seal, store.root_key)
        async with self._executor.write_lock:
            if store.tip is None or store.tip.seal != seal:
                await self._change(partial(store.reach, seal))
            if manifest and (store.tip is None or store.tip.seal != seal):
                sealed = SealedManifest(seal, await in_thread(partial(Manifest.decode, manifest, seal.root)))
                await self._change(partial(store.start_over_at, sealed))
            return store.tip is not None and store.tip.seal == seal

    async def own(self, share: Share) -> None:
        async with self._executor.write_lock:
            await self._change(partial(self._store.own, share))

    async def publish(
        self,
        table: Table,
        changes: ChangeSet,
        order: EncodingOrder,
        codec: CodecSetting,
        accepted: Callable[[Position], Awaitable[None]],
    ) -> None:
        """Encodes this owner's changes. The caller must hold the write lock.

        Errors before `accepted` is called are raised. Later ones go to the signer, which gives the version up.
        """
        store = self._store
        header = order.header
        draft = await in_thread(partial(self._draft_for, order, table, changes))
        self.fault = None
        self._report(events.EncodingBegun(header))
        failure = ""
        try:
            await accepted(header.position)
            await self._take_steps(draft, changes, order, codec)
        except (Error, OSError) as error:
            failure = Failure.of(error).message
            logger.error("version %d could not be published: %s", header.position.version, failure)
            self._note_fault(error)
            self._report(events.Lost(header.attempt))
            store.is_suspect |= isinstance(error, MismatchError)
        finally:
            self._report(events.PublishEnded(failure))
            self.steps.clear()
        if store.is_suspect:  # repair now, before the next publish meets the same damage
            await self._executor.perform(self._executor.jobs.maintain)

    def _draft_for(self, order: EncodingOrder, table: Table, changes: ChangeSet) -> Draft:
        store = self._store
        selection = store.select(table)
        if table.digest != order.header.table or not selection.mask[changes.segments].all():
            raise UsageError("an owner was given changes that are not of its share")
        store.require_disk(selection.footprint)
        return store.new_draft(store.base_for(order.header), table, changes)

    async def _take_steps(self, draft: Draft, changes: ChangeSet, order: EncodingOrder, codec: CodecSetting) -> None:
        store = self._store
        token = trio.lowlevel.current_trio_token()
        if store.limits.max_disk is not None:
            with suppress(OSError):  # the patch then meets the same fault
                await in_thread(lambda: store.compact_to_fit(min(changes.size, draft.selection.size)))
        patch = await in_thread(partial(store.log.arriving, order.header.attempt))
        encoder = PatchEncoder(draft, changes, patch, store.threads)

        def emit(unsigned: UnsignedPart) -> None:
            part = trio.from_thread.run(self._have_signed, unsigned, trio_token=token)
            patch.write(part, part.offset, unsigned.data)
            trio.from_thread.run_sync(self._report, events.Produced(part), trio_token=token)

        await in_thread(partial(encoder.set_codec, codec, order.swarm_bytes_per_second))
        self.codec = encoder.codec
        self._report(events.ShareEncoded(await in_thread(partial(encoder.encode_share, emit, order.owners))))
        preparing = await self.steps.next(actions.Prepare)
        await self._executor.disk_queue.flush()
        verified = await in_thread(partial(store.prepare, preparing.seal, list(preparing.parts), draft, patch))
        self._report(events.SharePrepared())
        await self.steps.next(actions.CommitDraft)
        await in_thread(partial(store.record, verified.sealed, patch))
        await self._executor.perform(partial(self._executor.jobs.commit, verified.commit))

    async def _have_signed(self, unsigned: UnsignedPart) -> Part:
        self._report(events.PartEncoded(unsigned))
        return (await self.steps.next(actions.WritePart)).part

    async def _change(self, work: Callable[[], object]) -> None:
        await self._executor.perform(partial(self._executor.jobs.commit, work))

    def _note_fault(self, error: Error | OSError) -> None:
        self.fault = copy(error)  # with no traceback, whose frames hold the version's changes
