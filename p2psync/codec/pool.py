"""Work on many segments with several threads and bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import islice
from queue import SimpleQueue
from typing import TypeVar

from p2psync.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")

# The size of a window, whose results are all in memory at once. Each may be as large as a segment.
_ITEMS_PER_THREAD = 32
_MAX_ITEMS = 128


def available_threads() -> int:
    """One for each core that this process may use, up to where memory bandwidth is the limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16)


def check_threads(threads: object) -> int:
    if not isinstance(threads, int) or threads < 1:
        raise UsageError(f"threads must be a whole number from 1 up, not {threads!r}")
    return threads


def ordered_map(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like `map`, a window of items at a time. Whenever it yields or fails, no work is running."""
    if check_threads(threads) == 1:
        yield from map(work, items)
        return
    source = iter(items)
    window_size = min(_ITEMS_PER_THREAD * threads, _MAX_ITEMS)
    while window := list(islice(source, window_size)):
        yield from _map_window(work, window, threads)


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    deque(ordered_map(work, items, threads), maxlen=0)


def _map_window(work: Callable[[T], R], window: list[T], threads: int) -> list[R]:
    """Maps one window. The caller works too: if it only collected results, each would cost a fight over the GIL."""
    waiting = deque(enumerate(window))
    results: dict[int, R] = {}
    faults: list[BaseException] = []
    at_work = [threading.Lock() for _ in range(min(threads, len(window)) - 1)]  # each held by a helper while it works

    def take_items() -> None:
        while True:
            try:
                number, item = waiting.popleft()
            except IndexError:
                return
            results[number] = work(item)

    def help_out(lock: threading.Lock) -> None:
        with lock:
            try:
                take_items()
            except BaseException as fault:
                waiting.clear()
                faults.append(fault)

    try:
        for lock in at_work:
            _helpers(threads - 1).put(partial(help_out, lock))
        take_items()
    finally:
        try:
            _dismiss(waiting, at_work)
        except BaseException:  # Ctrl-C: the caller is about to let go of what they write to
            _dismiss(waiting, at_work)
            raise
    if faults:
        raise faults.pop(0)
    return [results.pop(number) for number in range(len(window))]


def _dismiss(waiting: deque[T], at_work: list[threading.Lock]) -> None:
    """Wait for the helpers that have begun. One that begins later finds nothing to do."""
    waiting.clear()
    for lock in at_work:
        with lock:
            pass


@cache
def _helpers(count: int) -> SimpleQueue[Callable[[], None]]:
    """Starts `count` threads, once, and returns the queue of their tasks.

    A ThreadPoolExecutor will not do: there, Ctrl-C can leave a lock held, and later calls hang.
    """
    tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def run_tasks() -> None:
        while True:
            tasks.get()()

    for number in range(count):
        threading.Thread(target=run_tasks, name=f"p2psync-codec_{number}", daemon=True).start()
    return tasks


os.register_at_fork(after_in_child=_helpers.cache_clear)  # threads do not survive a fork
