"""Clients read the weights under leases, and a commit waits until none is held."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio


class Leases:
    """A read-write lock on the weights in shared memory. `StoreExecutor` owns it.

    The control server holds it shared for each client that reads, and a commit holds it exclusively. It is first come,
    first served, so a client that borrows again and again cannot keep a commit out.
    """

    def __init__(self) -> None:
        self.blocking_since = math.inf  # when a commit began to wait
        self._entry = trio.Semaphore(1)
        self._held = 0
        self._all_returned = trio.lowlevel.ParkingLot()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        """Hold a lease for a client. Call it on the network loop."""
        async with self._entry:
            self._held += 1
        try:
            yield
        finally:
            self._held -= 1
            self._all_returned.unpark_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait until no lease is held, and keep new ones out. Call it from a thread that trio started."""
        trio.from_thread.run(self._wait_for_readers)
        try:
            yield
        finally:
            trio.from_thread.run_sync(self._entry.release)

    async def _wait_for_readers(self) -> None:
        await self._entry.acquire()
        self.blocking_since = trio.current_time()
        while self._held:
            await self._all_returned.park()
        self.blocking_since = math.inf
