"""Work on many segments with several threads and bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import count, islice
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from p2psync.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")

# The size of a window, whose results are all in memory at once. Each may be as large as a segment.
_ITEMS_PER_THREAD = 32
_MAX_ITEMS = 128
_BATCHES_PER_THREAD = 2  # in a pipeline, whose results may each be as large as a batch of segments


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
        results: list[R] = []
        _Crew(work, threads).run(window, results.append, ahead=len(window))
        yield from results


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    deque(ordered_map(work, items, threads), maxlen=0)


def pipeline(work: Callable[[T], R], items: Iterable[T], take: Callable[[R], object], threads: int) -> None:
    """Gives the result of each item's work to `take`, in order. When it returns or fails, no work is running.

    The calling thread draws the items and calls `take`, while the others work on a few items ahead. So unlike in
    `ordered_map`, no thread waits for a window to end, which suits items that each take long.
    """
    if check_threads(threads) == 1:
        for item in items:
            take(work(item))
    else:
        _Crew(work, threads).run(items, take, ahead=_BATCHES_PER_THREAD * threads + 1)


class _Crew(Generic[T, R]):
    """The threads that work on one call's items. The caller works too, so that two threads need only two cores."""

    def __init__(self, work: Callable[[T], R], threads: int) -> None:
        self._work = work
        self._waiting: SimpleQueue[tuple[int, T] | None] = SimpleQueue()  # None sends a helper away
        self._finished: SimpleQueue[tuple[int, R] | BaseException] = SimpleQueue()
        self._at_work = [threading.Lock() for _ in range(threads - 1)]  # each held by a helper while it helps

    def run(self, items: Iterable[T], take: Callable[[R], object], ahead: int) -> None:
        """`ahead` bounds the items that have been drawn, and whose results have not been taken."""
        try:
            self._run(enumerate(items), take, ahead)
        finally:
            try:
                self._dismiss()
            except BaseException:  # Ctrl-C: the caller is about to let go of what they write to
                self._dismiss()
                raise

    def _run(self, items: Iterator[tuple[int, T]], take: Callable[[R], object], ahead: int) -> None:
        results: dict[int, R] = {}
        drawn = 0
        for taken in count():
            for numbered in islice(items, taken + ahead - drawn):
                self._waiting.put(numbered)
                if 0 < drawn <= len(self._at_work):  # the first item is the caller's
                    _helpers(len(self._at_work)).put(partial(self._help, self._at_work[drawn - 1]))
                drawn += 1
            if taken == drawn:
                return
            while taken not in results:
                number, result = self._next_result()
                results[number] = result
            take(results.pop(taken))

    def _next_result(self) -> tuple[int, R]:
        """Returns a helper's result if there is one, or else does an item, or else waits."""
        numbered = None
        if self._finished.empty():
            with suppress(Empty):
                numbered = self._waiting.get_nowait()
        if numbered is not None:
            return numbered[0], self._work(numbered[1])
        outcome = self._finished.get()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _help(self, lock: threading.Lock) -> None:
        with lock:
            try:
                while (numbered := self._waiting.get()) is not None:
                    self._finished.put((numbered[0], self._work(numbered[1])))
            except BaseException as fault:
                self._finished.put(fault)

    def _dismiss(self) -> None:
        """Waits for the helpers that have begun. One that begins later finds nothing to do."""
        _empty(self._waiting)
        for _ in self._at_work:
            self._waiting.put(None)
        for lock in self._at_work:
            with lock:
                pass
        _empty(self._finished)  # a second fault's traceback would keep all of this alive


def _empty(queue: SimpleQueue[T]) -> None:
    with suppress(Empty):
        while True:
            queue.get_nowait()


@cache
def _helpers(size: int) -> SimpleQueue[Callable[[], None]]:
    """Starts `size` threads, once, and returns the queue of their tasks.

    A ThreadPoolExecutor will not do: there, Ctrl-C can leave a lock held, and later calls hang.
    """
    tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def run_tasks() -> None:
        while True:
            tasks.get()()

    for number in range(size):
        threading.Thread(target=run_tasks, name=f"p2psync-codec_{number}", daemon=True).start()
    return tasks


os.register_at_fork(after_in_child=_helpers.cache_clear)  # threads do not survive a fork
