"""Following the mirror, whenever the node's peers do not deliver what the mirror has."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import assert_never

import trio

from p2psync.errors import Error, FormatError, NetworkError
from p2psync.node.mirror.async_bucket import AsyncBucket
from p2psync.node.mirror.downloading import MirrorDownloader
from p2psync.node.mirror.retrying import Retrier
from p2psync.node.storage.executor import StoreExecutor
from p2psync.protocol.messages import NO_ROUTE
from p2psync.protocol.mirror import reader_plan
from p2psync.protocol.mirror.object_bodies import Head, Index, IndexItem
from p2psync.protocol.records import Seal, follows
from p2psync.swarm.actions import MirrorVerdict
from p2psync.swarm.events import Event, Mirrored, MirrorOffered
from p2psync.swarm.swarm import Swarm
from p2psync.throttling import Backoff

logger = logging.getLogger(__name__)

# These times are multiples of the bucket's `poll_seconds`.
_POLLS_PER_IDLE_READ = 15  # of the head, by a node that is up to date and has a route to the trainer
_POLLS_BEFORE_REPLANNING = 8  # of a download, if the head has moved since it began
_FIRST_POLLS_TO_RETRY = 8  # an object that was damaged or missing; doubled each time, since each try is a download
_MAX_POLLS_TO_RETRY = 512


class MirrorReader:
    """Polls the mirror's head, and downloads toward it whenever the swarm says so.

    Each step asks the swarm whether to download, asks `reader_plan` what to download, and has `MirrorDownloader` do it.
    The reader owns what the plan needs: the head's index, the estimated cost of each snapshot, and the items that were
    found broken. `MirrorManager` runs one on every node that has a mirror.
    """

    def __init__(
        self,
        bucket: AsyncBucket,
        swarm: Swarm,
        executor: StoreExecutor,
        report: Callable[[Event], None],
        wait_for_change: Callable[[], Awaitable[None]],
    ) -> None:
        self._bucket = bucket
        self._swarm = swarm
        self._store = executor.store
        self._report = report
        self._wait_for_change = wait_for_change
        self._downloader = MirrorDownloader(bucket, swarm, executor, report)
        self._poll_retrier = Retrier(bucket.location)
        self._download_retrier = Retrier(bucket.location)
        self._index = Index()
        self._head_of_index: Head | None = None
        self._snapshot_costs: dict[bytes, int] = {}  # the bytes that the node lacks of each, by seal digest
        self._broken: dict[reader_plan.Item, FormatError] = {}  # patches and snapshots that are damaged or missing
        self._retry_broken_at = 0.0
        self._broken_backoff = Backoff(_FIRST_POLLS_TO_RETRY, _MAX_POLLS_TO_RETRY)
        self.outage: str | None = None  # why the last read of the head got no answer
        self.verdict = MirrorVerdict.NOT_NEEDED  # the swarm's answer to the last `MirrorOffered`

    @property
    def problem(self) -> str | None:
        """Why the head cannot be read, or else why the download fails."""
        return self._poll_retrier.problem or self._download_retrier.problem

    @property
    def is_stuck(self) -> bool:
        """Whether the download toward a head that it has read is failing."""
        return self._download_retrier.problem is not None

    async def run(self) -> None:
        """Poll and download until the node ends."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._poll_head)
            await self._download_retrier.run_forever(self._step, self._wait_for_change)

    # Polling

    async def _poll_head(self) -> None:
        """Keep the bucket's `head` up to date."""
        while True:
            try:
                await self._bucket.read_head()
            except NetworkError as error:
                self.outage = str(error)
                self._poll_retrier.note_failure(error, logging.WARNING)
            except Error as error:  # the bucket answered, but has no usable head
                self.outage = None
                self._poll_retrier.note_failure(error, logging.DEBUG)
            else:
                self.outage = None
                self._poll_retrier.note_success()
            await self._sleep_until_next_poll()

    async def _sleep_until_next_poll(self) -> None:
        """Sleep for one interval if the node may need the mirror, and for many while it does not."""
        for _ in range(_POLLS_PER_IDLE_READ):
            await trio.sleep(self._bucket.poll_seconds)
            status = self._swarm.status()
            is_behind = status.held < status.head and not self._swarm.is_halted
            if is_behind or self.outage or status.hops == NO_ROUTE:
                return

    # Deciding what to download

    async def _step(self) -> bool:
        """Take one step toward the mirror's head, and return whether there is more to do at once."""
        head = self._bucket.head
        verdict = self._ask_swarm(head)
        if head is None or verdict is MirrorVerdict.NOT_NEEDED:
            self._reset()
            return False
        if verdict is MirrorVerdict.WAIT:
            return False
        if self._broken and trio.current_time() > self._retry_broken_at:
            self._broken = {}
            self._broken_backoff.fail()
        step = await self._plan(head)
        return await self._carry_out(step, head)

    def _ask_swarm(self, head: Head | None) -> MirrorVerdict:
        """Ask the swarm whether to download toward this head. The driver sets `verdict` before `report` returns."""
        seal = None if head is None else head.seal
        self._report(MirrorOffered(seal))
        return self.verdict

    def _reset(self) -> None:
        """Forget the failures and the estimates of a download that is no longer needed."""
        self._download_retrier.note_success()
        self._snapshot_costs = {}
        self._broken = {}
        self._broken_backoff.reset()

    async def _plan(self, head: Head) -> reader_plan.Step | None:
        """Choose what to download next. Returns None if nothing in the mirror leads on from the node's version."""
        status = self._swarm.status()
        tip = status.store.tip
        missing_share = self._missing_share_of_tip()
        broken = set(self._broken)
        broken.update(("patch", seal.digest) for seal in status.unusable_patches)
        if _is_next_version(head.seal, tip) and not missing_share and not broken:
            only_patch = IndexItem(head.seal, blocks=0, size=head.seal.patch_bytes)
            return reader_plan.TakePatches((only_patch,))  # which saves the request for the index
        if self._head_of_index != head:
            await self._load_index(head)
            return await self._plan(head)  # afresh, since the store may have moved meanwhile
        self._report(Mirrored(self._index.seals))
        state = reader_plan.ReaderState(tip, missing_share, status.store.oldest_usable, self._store.floor)
        return reader_plan.next_step(self._index, state, self._snapshot_costs, broken)

    def _missing_share_of_tip(self) -> float:
        """Return the share of the tip's segments that the store lacks, from 0 to 1."""
        tip = self._store.tip
        if tip is None:
            return 0.0
        return len(tip.weights.missing) / max(self._store.tip_segments, 1)

    async def _load_index(self, head: Head) -> None:
        """Download a head's index, and forget the costs of the snapshots that it no longer lists."""
        self._index = await self._bucket.read_index(head)
        self._head_of_index = head
        listed = {snapshot.seal.digest for snapshot in self._index.snapshots}
        self._snapshot_costs = {digest: cost for digest, cost in self._snapshot_costs.items() if digest in listed}

    # Downloading

    async def _carry_out(self, step: reader_plan.Step | None, head: Head) -> bool:
        """Carry out a step of the plan, and return whether there is more to do at once."""
        status = self._swarm.status()
        if status.is_store_working and not isinstance(step, reader_plan.TakePatches):
            return False  # the tip is about to move, and the plan with it
        should_continue = partial(self._should_continue, head, trio.current_time())
        match step:
            case None:
                cause = next(iter(self._broken.values()), "it has no way on from this node's version")
                self._download_retrier.note_failure(f"{cause}, so its newest version needs a peer or a new snapshot")
                return False
            case reader_plan.TakePatches(patches):
                return await self._download_next_patch(patches, should_continue)
            case reader_plan.TakeSegments(snapshot):
                received_before = status.counters.segments_received
                with self._marking_if_broken(("snapshot", snapshot.seal.digest)):
                    await self._downloader.download_segments(snapshot.seal, should_continue)
                return self._swarm.counters().segments_received > received_before
            case reader_plan.EstimateSnapshot(snapshot):
                with self._marking_if_broken(("snapshot", snapshot.seal.digest)):
                    cost = await self._downloader.estimate_snapshot(snapshot.seal)
                    self._snapshot_costs[snapshot.seal.digest] = cost
                return True
            case reader_plan.StartFrom(snapshot, ready_at):
                if status.may_assemble:
                    with self._marking_if_broken(("snapshot", snapshot.seal.digest)):
                        await self._downloader.offer_snapshot(snapshot.seal, ready_at)
                return False
            case _:
                assert_never(step)

    def _should_continue(self, head: Head, started_at: float) -> bool:
        """Return whether a download should fetch another block.

        A long download stops once the head has moved, so that the plan is made again from the newest head.
        """
        replan_at = started_at + _POLLS_BEFORE_REPLANNING * self._bucket.poll_seconds
        if self._bucket.head != head and trio.current_time() >= replan_at:
            return False
        return self._ask_swarm(head) is MirrorVerdict.FETCH

    async def _download_next_patch(self, patches: tuple[IndexItem, ...], should_continue: Callable[[], bool]) -> bool:
        """Download the first of these patches that the swarm still needs, and return whether it is now complete."""
        for patch in patches:
            progress = self._downloader.progress_if_wanted(patch.seal)
            if progress is None or progress.is_complete:
                continue
            with self._marking_if_broken(("patch", patch.seal.digest)):
                await self._downloader.download_patch(patch.seal, should_continue)
            progress = self._swarm.patch_progress(patch.seal.attempt)
            return progress is None or progress.is_complete  # a patch is forgotten once it is committed
        return False

    @contextmanager
    def _marking_if_broken(self, item: reader_plan.Item) -> Iterator[None]:
        """Catch a `FormatError`, and mark the item as broken so that the next plan avoids it.

        That shows as a problem only if no plan can avoid it.
        """
        try:
            yield
        except FormatError as error:
            kind, _ = item
            logger.info("the mirror's %s cannot be used: %s", kind, error)
            self._broken[item] = error.with_traceback(None)
            self._retry_broken_at = trio.current_time() + self._broken_backoff.delay * self._bucket.poll_seconds
        else:
            self._download_retrier.note_success()


def _is_next_version(seal: Seal, tip: Seal | None) -> bool:
    """Return whether this seal's patch applies directly to the tip."""
    if tip is None:
        return False
    return seal.parent_digest == tip.digest and follows(seal.header, tip)
