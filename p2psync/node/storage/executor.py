"""Running the store's jobs one at a time, off the network's thread."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from p2psync.errors import Error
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


class StoreExecutor:
    """Runs the swarm's store jobs in order, in a thread, and reports the events that answer them.

    It owns the queue, the leases, and `write_lock`, which anyone who changes the store must hold. Between jobs it
    compacts and repairs the store, and checks one segment a second for damage. The driver submits the jobs.
    """

    def __init__(self, store: Store, report: Callable[[Event], None]) -> None:
        self.store = store
        self.write_lock = trio.StrictFIFOLock()  # held by whoever is changing the store
        self.leases = Leases()
        self.jobs = Jobs(store, self.leases.exclusive)
        self._report = report
        self._submit, self._queue = trio.open_memory_channel[Job](math.inf)

    def submit(self, job: Job) -> None:
        self._submit.send_nowait(job)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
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
