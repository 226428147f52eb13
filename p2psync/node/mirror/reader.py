"""A node following the mirror, whenever its peers do not bring what the mirror has."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import assert_never

import trio

from p2psync.errors import Error, FormatError, NetworkError
from p2psync.node.mirror.access import Access, Trouble
from p2psync.node.mirror.downloading import Downloads
from p2psync.node.storage.executor import StoreExecutor
from p2psync.protocol.messages import NO_ROUTE
from p2psync.protocol.mirror import reader_plan
from p2psync.protocol.mirror.object_bodies import Head, Index, IndexItem
from p2psync.protocol.records import follows
from p2psync.swarm.actions import MirrorVerdict
from p2psync.swarm.events import Event, Mirrored, MirrorOffered
from p2psync.swarm.swarm import Swarm
from p2psync.throttling import Backoff

logger = logging.getLogger(__name__)

_POLLS_APART_AT_EASE = 15  # for a node at the head, with a route to the trainer
_POLLS_TO_RETRY = 8  # an object that was damaged or missing; doubled each time, since each try is a download
_MOST_POLLS_TO_RETRY = 512


class Reader:
    def __init__(
        self,
        access: Access,
        swarm: Swarm,
        worker: StoreExecutor,
        report: Callable[[Event], None],
        news: Callable[[], Awaitable[None]],
    ) -> None:
        self._access = access
        self._swarm = swarm
        self._store = worker.store
        self._report = report
        self._news = news
        self._downloads = Downloads(access, swarm, worker, report)
        self._head_trouble = Trouble(access.vault)
        self._trouble = Trouble(access.vault)
        self._poll_seconds = access.vault.poll_seconds
        self._index: tuple[Head, Index] | None = None
        self._costs: dict[bytes, int] = {}
        self._broken: dict[reader_plan.Item, FormatError] = {}
        self._forgive_at = 0.0
        self._retry_polls = Backoff(_POLLS_TO_RETRY, _MOST_POLLS_TO_RETRY)
        self.outage: str | None = None  # why the last look at the head got no answer
        self.verdict = MirrorVerdict.NOT_NEEDED  # the swarm's answer to the last offer

    @property
    def trouble(self) -> str | None:
        return self._head_trouble.cause or self._trouble.cause

    @property
    def is_stuck(self) -> bool:
        """On the way to a head that it has read."""
        return self._trouble.cause is not None

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._poll)
            await self._trouble.keep_stepping(self._step, self._news)

    async def _poll(self) -> None:
        swarm = self._swarm
        while True:
            try:
                await self._access.read_head()
                self._head_trouble.clear()
                self.outage = None
            except Error as error:
                self.outage = str(error) if isinstance(error, NetworkError) else None
                self._head_trouble.note(error, logging.WARNING if self.outage else logging.DEBUG)
            for _ in range(_POLLS_APART_AT_EASE):
                await trio.sleep(self._poll_seconds)
                status = swarm.status()
                is_behind = status.held < status.head and not swarm.is_halted
                if is_behind or self.outage or status.hops == NO_ROUTE:
                    break

    def _offer(self, head: Head | None) -> MirrorVerdict:
        """Asks the swarm whether to download towards this head."""
        self._report(MirrorOffered(None if head is None else head.seal))
        return self.verdict

    def _may_go_on(self, head: Head, started_at: float) -> bool:
        """A long download ends now and then, so that the way is chosen again from the newest head."""
        is_current = (
            self._access.head == head or trio.current_time() < started_at + _POLLS_TO_RETRY * self._poll_seconds
        )
        return is_current and self._offer(head) is MirrorVerdict.FETCH

    async def _step(self) -> bool:
        """Whether there is more to do at once."""
        head = self._access.head
        verdict = self._offer(head)
        if head is None or verdict is MirrorVerdict.NOT_NEEDED:
            self._trouble.clear()
            self._costs = {}
            self._broken = {}
            self._retry_polls.reset()
            return False
        if verdict is MirrorVerdict.WAIT:
            return False
        if self._broken and trio.current_time() > self._forgive_at:
            self._broken = {}
            self._retry_polls.fail()
        step = await self._choose(head)
        status = self._swarm.status()
        if status.is_store_working and not isinstance(step, reader_plan.TakePatches):
            return False  # the tip is about to move, and the way with it
        may_go_on = partial(self._may_go_on, head, trio.current_time())
        match step:
            case None:
                cause = next(iter(self._broken.values()), "it has no way on from this node's version")
                self._trouble.note(f"{cause}, so its newest version needs a peer or a new snapshot")
            case reader_plan.TakePatches(patches):
                return await self._take_next_patch(patches, may_go_on)
            case reader_plan.TakeSegments(snapshot):
                before = status.counters.segments_received
                with self._blaming(("snapshot", snapshot.seal.digest)):
                    await self._downloads.take_segments(snapshot.seal, may_go_on)
                return self._swarm.counters().segments_received > before
            case reader_plan.EstimateSnapshot(snapshot):
                with self._blaming(("snapshot", snapshot.seal.digest)):
                    self._costs[snapshot.seal.digest] = await self._downloads.appraise(snapshot.seal)
                return True
            case reader_plan.StartFrom(snapshot, ready_at):
                if status.may_assemble:
                    with self._blaming(("snapshot", snapshot.seal.digest)):
                        await self._downloads.start_from(snapshot.seal, ready_at)
            case _:
                assert_never(step)
        return False

    async def _choose(self, head: Head) -> reader_plan.Step | None:
        tip = self._store.tip
        status = self._swarm.status()
        holding = status.store
        lacking = 0.0 if tip is None else len(tip.weights.missing) / max(len(tip.weights.hashes), 1)
        broken = {*self._broken, *(("patch", it.digest) for it in status.unusable_patches)}
        is_next = holding.tip is not None and head.seal.parent_digest == holding.tip.digest
        if is_next and not lacking and follows(head.seal.header, holding.tip) and not broken:
            return reader_plan.TakePatches((IndexItem(head.seal, 0, head.seal.patch_bytes),))  # which needs no index
        if self._index is None or self._index[0] != head:
            self._index = head, await self._access.read_index(head)
            listed = {it.seal.digest for it in self._index[1].snapshots}
            self._costs = {digest: cost for digest, cost in self._costs.items() if digest in listed}
            return await self._choose(head)  # the store may have moved meanwhile
        self._report(Mirrored(self._index[1].seals))
        standing = reader_plan.ReaderState(holding.tip, lacking, holding.oldest_usable, self._store.floor)
        return reader_plan.next_step(self._index[1], standing, self._costs, broken)

    async def _take_next_patch(self, patches: tuple[IndexItem, ...], may_go_on: Callable[[], bool]) -> bool:
        for seal, _, _ in patches:
            progress = self._downloads.wanted_patch(seal)
            if progress is not None and not progress.is_complete:
                with self._blaming(("patch", seal.digest)):
                    await self._downloads.take_patch(seal, may_go_on)
                progress = self._swarm.patch_progress(seal.attempt)
                return progress is None or progress.is_complete  # a patch is forgotten once it is committed
        return False

    @contextmanager
    def _blaming(self, item: reader_plan.Item) -> Iterator[None]:
        """The next step goes round a bad object if it can. Only if it cannot is that a trouble."""
        try:
            yield
            self._trouble.clear()
        except FormatError as error:
            logger.info("the mirror's %s cannot be used: %s", item[0], error)
            self._broken[item] = error.with_traceback(None)
            self._forgive_at = trio.current_time() + self._retry_polls.delay * self._poll_seconds
