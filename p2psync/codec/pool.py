"""Work on many segments with several threads and bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import islice
from typing import TypeVar

from p2psync.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")

_BATCH = 4  # items in a task: handing over each alone costs a tenth of the work on it


def available_threads() -> int:
    """One for each core that this process may use, up to where memory bandwidth is the limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16)


def ordered_map(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like `map`, a few items ahead. When it ends or fails, no work is still running."""
    if not isinstance(threads, int) or threads < 1:
        raise UsageError(f"threads must be a whole number from 1 up, not {threads!r}")
    if threads == 1:
        yield from map(work, items)
        return
    source, running = iter(items), deque[Future[list[R]]]()
    try:
        while batch := list(islice(source, _BATCH)):
            running.append(_executor(threads).submit(_run_batch, work, batch))
            if len(running) > 2 * threads:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()
    finally:
        wait([task for task in running if not task.cancel()])


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    deque(ordered_map(work, items, threads), maxlen=0)


def _run_batch(work: Callable[[T], R], batch: list[T]) -> list[R]:
    return [work(item) for item in batch]


@cache
def _executor(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "p2psync-codec")


os.register_at_fork(after_in_child=_executor.cache_clear)  # threads do not survive a fork
