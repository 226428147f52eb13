"""Clients read the weights under leases, and a commit waits until none is held."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio


class Leases:
    """First come, first served: a client that borrows again and again cannot keep a commit out."""

    def __init__(self) -> None:
        self._door = trio.StrictFIFOLock()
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

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        async with self._door:
            while self._held:
                await self._all_returned.park()
            yield
