"""Evidence that only delays a checkpoint, and for how long."""

from collections.abc import Iterable
from typing import NamedTuple

DOUBT_SECONDS = 180.0  # how long a doubt must last before it is taken to have an innocent cause


class Doubt(NamedTuple):
    """Evidence that may have an innocent cause. The same cause gives the same key at each step."""

    key: str
    line: str


class DoubtTimer:
    """Times each doubt across checkpoints, since a trainer may delete each one sooner. `Watcher` has one."""

    def __init__(self) -> None:
        self._raised: dict[str, tuple[float, float]] = {}  # by key, when it was first and last raised

    def has_run_out(self, doubt: Doubt, now: float) -> bool:
        """Notes that the doubt still stands. One that was not raised for a long while starts afresh."""
        first, last = self._raised.get(doubt.key, (now, now))
        if now - last > DOUBT_SECONDS:
            first = now
        self._raised[doubt.key] = first, now
        return now - first >= DOUBT_SECONDS

    def keep_only(self, standing: Iterable[Doubt]) -> None:
        keys = {doubt.key for doubt in standing}
        self._raised = {key: times for key, times in self._raised.items() if key in keys}
