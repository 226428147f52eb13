"""Virtual time, and the queue of what is to happen in it."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    """Calls planned work in order of time, and moves `now` along. A `Run` owns it, and all its parts share it."""

    def __init__(self) -> None:
        self.now = 0.0
        self._queue: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()  # things due at one moment happen in the order in which they were planned

    def at(self, moment: float, work: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._queue, (moment, next(self._order), work, arguments))

    def run_until(self, end: float) -> None:
        queue = self._queue
        pop = heapq.heappop
        while queue and queue[0][0] <= end:
            self.now, _, work, arguments = pop(queue)
            work(*arguments)
        self.now = end
