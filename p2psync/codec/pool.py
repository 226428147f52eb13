"""Work on many segments with several threads and bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import islice
from typing import TypeVar

from p2psync.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")

_ITEMS_PER_THREAD, _MAX_ITEMS = 32, 128  # in a window; a result may be as large as a segment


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
    while window := list(islice(source, min(_ITEMS_PER_THREAD * threads, _MAX_ITEMS))):
        yield from _map_window(work, window, threads)


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    deque(ordered_map(work, items, threads), maxlen=0)


def _map_window(work: Callable[[T], R], window: list[T], threads: int) -> list[R]:
    """The caller works too. Were it only to collect results, each would cost the workers a fight over the GIL."""
    waiting, results = deque(enumerate(window)), dict[int, R]()

    def take_items() -> None:
        try:
            while True:
                try:
                    number, item = waiting.popleft()
                except IndexError:
                    return
                results[number] = work(item)
        finally:
            waiting.clear()  # after a fault, the others stop too

    helpers = [_executor(threads - 1).submit(take_items) for _ in range(min(threads, len(window)) - 1)]
    try:
        take_items()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        try:
            wait(started)
        except BaseException:  # Ctrl-C: the caller is about to let go of what they write to
            wait(started)
            raise
    for helper in started:
        helper.result()
    return [results[number] for number in range(len(window))]


@cache
def _executor(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "p2psync-codec")


os.register_at_fork(after_in_child=_executor.cache_clear)  # threads do not survive a fork
