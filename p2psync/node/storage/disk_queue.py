"""Writing to disk in order and in batches, off the network loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import trio

from p2psync.node.storage.threads import in_thread

T = TypeVar("T")

_BATCH_BYTES = 4 << 20
_BATCH_SECONDS = 0.25  # nothing waits for this: chunks are served from memory, and jobs hurry the batch


@dataclass
class _WriteBatch:
    """The writes that go to a thread together, each with the function that takes its result."""

    writes: list[tuple[Callable[[], Any], Callable[[Any], None] | None]] = field(default_factory=list)
    size: int = 0
    done: trio.Event = field(default_factory=trio.Event)


class DiskQueue:
    """Runs blocking writes in a thread, in the order in which the network loop submitted them.

    A trip to a thread costs more than writing a small chunk, so writes go in batches. A batch starts when it is large,
    when its first write has waited a moment, or when someone waits for it. The queue has no limit of its own: whoever
    submits data bounds it. `StoreExecutor` owns and runs it.
    """

    def __init__(self) -> None:
        self._filling = _WriteBatch()
        self._writing: _WriteBatch | None = None
        self._alarm = trio.CancelScope()  # ends the wait for the next batch
        self._start_at = math.inf

    def submit(self, write: Callable[[], T], on_done: Callable[[T], None] | None = None, size: int = 0) -> None:
        """Queue a write of `size` bytes. `on_done` gets its result on the loop. If either raises, the node ends."""
        batch = self._filling
        batch.writes.append((write, on_done))
        batch.size += size
        if batch.size >= _BATCH_BYTES:
            self.hurry()
        elif len(batch.writes) == 1:
            self._start_by(trio.current_time() + _BATCH_SECONDS)

    def hurry(self) -> None:
        """Start the queued writes without waiting for more."""
        if self._filling.writes:
            self._start_by(-math.inf)

    async def flush(self) -> None:
        """Wait until the writes that were submitted before this call are done, and their results handled."""
        self.hurry()
        last = self._filling if self._filling.writes else self._writing
        if last is not None:
            await last.done.wait()

    async def run(self) -> None:
        while True:
            with trio.CancelScope(deadline=self._start_at) as self._alarm:
                await trio.sleep_forever()
            await self._write_batch()

    def _start_by(self, deadline: float) -> None:
        self._start_at = min(self._start_at, deadline)
        self._alarm.deadline = self._start_at

    async def _write_batch(self) -> None:
        batch = self._filling
        self._filling = _WriteBatch()
        self._start_at = math.inf
        self._writing = batch
        results = await in_thread(partial(_write_all, batch))
        for (_, on_done), result in zip(batch.writes, results, strict=True):
            if on_done is not None:
                on_done(result)
        batch.writes.clear()  # an idle thread may keep its last job, and so the batch's data
        self._writing = None
        batch.done.set()


def _write_all(batch: _WriteBatch) -> list[Any]:
    return [write() for write, _ in batch.writes]
