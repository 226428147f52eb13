"""Making space for a version while a client captures it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeAlias

from p2psync.errors import Error
from p2psync.node.storage.threads import in_thread
from p2psync.store.store import Store
from p2psync.system.files import RawFile

# Makes space for a version, or raises. It takes the model's size so far, the spill's size to be, and the spill's file.
ReserveSpace: TypeAlias = Callable[[int, int, RawFile | None], Awaitable[None]]


class SpillKeeper:
    """Answers a client's `NeedRoom`, and owns the file of its changes if those are on disk."""

    def __init__(self, store: Store, on_fault: Callable[[Error | OSError], None]) -> None:
        self._store = store
        self._on_fault = on_fault
        self.spill: RawFile | None = None

    @asynccontextmanager
    async def reserving_space(self) -> AsyncIterator[ReserveSpace]:
        """Gives the function that answers a client's `NeedRoom`, and frees the client's spill at the end.

        The block lasts from the client's capture to the commit. The caller must hold the write lock.
        """
        checked_bytes = 0  # a spill asks every few MiB, and a look at the cgroups takes milliseconds

        async def reserve_space(model_bytes: int, spill_bytes: int, file: RawFile | None) -> None:
            nonlocal checked_bytes
            self.spill = self.spill or file
            try:
                if model_bytes > checked_bytes:
                    await in_thread(partial(self._store.require_capacity_to_publish, model_bytes))
                    checked_bytes = model_bytes
                if self.spill is not None:
                    await in_thread(partial(self._store.reserve_own_spill, self.spill, spill_bytes, model_bytes))
            except (Error, OSError) as error:
                self._on_fault(error)
                raise

        try:
            yield reserve_space
        finally:
            if self.spill is not None:
                # The client may keep it open for long, as in a traceback.
                await in_thread(partial(self._store.quota.release, self.spill))
                self.spill = None
