"""Running the store's jobs one at a time, off the network's thread."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from p2psync.errors import Error
from p2psync.node.storage.chunk_buffer import ChunkBuffer
from p2psync.node.storage.disk_queue import DiskQueue
from p2psync.node.storage.leases import Leases
from p2psync.node.storage.threads import in_thread
from p2psync.protocol.records import Header
from p2psync.store.jobs import Jobs
from p2psync.store.store import Store
from p2psync.swarm.actions import Job
from p2psync.swarm.events import Event, Lost

_MAINTENANCE_CHECK_SECONDS = 0.25
_MAINTENANCE_RETRY_SECONDS = 30.0  # seldom, since each try on a full disk takes all free space
_SCRUB_SECONDS = 1.0
_MEASURE_SECONDS = 1.0


class _WriteLock:
    """Held by whoever changes the store, and granted in order of arrival.

    Taking it also waits for the writes that are in the disk queue. So a decode finds its chunks, and no version is
    committed before the evidence that came ahead of it is saved.
    """

    def __init__(self, disk: DiskQueue) -> None:
        self._lock = trio.StrictFIFOLock()
        self._disk = disk

    async def __aenter__(self) -> None:
        await self._lock.acquire()
        try:
            await self._disk.flush()
        except BaseException:
            self._lock.release()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class StoreExecutor:
    """Runs the swarm's store jobs in order, in a thread, and reports the events that answer them.

    It owns the jobs' queue, the disk queue, the chunk buffer, the leases and `write_lock`. Between jobs it compacts and
    repairs the store. Each second it checks one segment for damage, and measures the home. The driver submits the jobs.
    """

    def __init__(self, store: Store, report: Callable[[Event], None]) -> None:
        self.store = store
        self.disk_queue = DiskQueue()
        self.chunks = ChunkBuffer(store, self.disk_queue, self.give_up_on)
        self.write_lock = _WriteLock(self.disk_queue)
        self.leases = Leases()
        self.jobs = Jobs(store, self.leases.exclusive)
        self._report = report
        self._submit, self._queue = trio.open_memory_channel[Job](math.inf)
        self._measure_home()  # for the first status; the loop does not serve yet

    def submit(self, job: Job) -> None:
        self._submit.send_nowait(job)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.disk_queue.run)
            nursery.start_soon(self.chunks.empty_when_idle)
            nursery.start_soon(self._keep_measuring)
            nursery.start_soon(self._maintain)
            nursery.start_soon(self._scrub)
            async for job in self._queue:
                async with self.write_lock:
                    await self.perform(partial(self.jobs.do, job))

    async def perform(self, work: Callable[[], list[Event]]) -> None:
        """Run `work` in a thread, and report the events that it returns. The caller must hold `write_lock`."""
        for event in await in_thread(work):
            self._report(event)

    def give_up_on(self, header: Header, error: Error | OSError) -> None:
        """Report a patch that cannot be stored now as lost, with all later ones. The swarm asks again after a pause."""
        self.jobs.note(error)
        self.jobs.is_maintained = False  # a compaction may free space, and so may dropping the later patches
        for attempt in [*self.store.log.in_transit_after(header.position), header.attempt]:
            self._report(Lost(attempt))

    async def _keep_measuring(self) -> None:
        while True:
            await trio.sleep(_MEASURE_SECONDS)
            await in_thread(self._measure_home)

    def _measure_home(self) -> None:
        with suppress(OSError):  # as when descriptors run out; the status keeps the last figure
            self.store.quota.update_used()

    async def _scrub(self) -> None:
        while True:
            await trio.sleep(_SCRUB_SECONDS)
            with suppress(OSError):  # a shortage of descriptors or memory says nothing about the weights
                await in_thread(self.store.scrub)

    async def _maintain(self) -> None:
        retry_at = 0.0
        while True:
            await trio.sleep(_MAINTENANCE_CHECK_SECONDS)
            if self.jobs.maintenance_error is not None and trio.current_time() > retry_at:
                self.jobs.is_maintained = False
            while self.store.is_suspect or not self.jobs.is_maintained:
                async with self.write_lock:
                    await self.perform(self.jobs.maintain)
                retry_at = trio.current_time() + _MAINTENANCE_RETRY_SECONDS
