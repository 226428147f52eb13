"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()  # things due at one moment happen in the order in which they were planned

    def at(self, moment: float, work: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._agenda, (moment, next(self._order), work, arguments))

    def run_until(self, end: float) -> None:
        agenda = self._agenda
        pop = heapq.heappop
        while agenda and agenda[0][0] <= end:
            self.now, _, work, arguments = pop(agenda)
            work(*arguments)
        self.now = end
