"""Clients read the weights under leases, and a commit waits until none is held."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio


class Leases:
    """First come, first served: a client that borrows again and again cannot keep a commit out."""

    def __init__(self) -> None:
        self.blocking_since = math.inf  # when a commit began to wait
        self._door = trio.Semaphore(1)
        self._held = 0
        self._all_returned = trio.lowlevel.ParkingLot()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        async with self._door:
            self._held += 1
        try:
            yield
        finally:
            self._held -= 1
            self._all_returned.unpark_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """From a worker thread."""
        trio.from_thread.run(self._close_door)
        try:
            yield
        finally:
            trio.from_thread.run_sync(self._door.release)

    async def _close_door(self) -> None:
        await self._door.acquire()
        self.blocking_since = trio.current_time()
        while self._held:
            await self._all_returned.park()
        self.blocking_since = math.inf
