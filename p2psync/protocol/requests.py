"""The requests out to one neighbour: how many may be, and when one is late."""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

_MIN_WINDOW, _MAX_WINDOW = 2.0, 128.0
_MIN_TIMEOUT, _MAX_TIMEOUT = 0.5, 60.0
_JITTER = 0.01  # seconds of scheduling noise that say nothing about queues
_MAX_OVERDUE = 512


class Requests(Generic[K]):
    """The window grows while answers take under twice the fastest one: about two bandwidth-delay products."""

    def __init__(self, first_timeout: float) -> None:
        self.pending: dict[K, float] = {}  # in the order sent
        self.delay = first_timeout / 2  # smoothed as in TCP (RFC 6298), and so is its spread
        self._spread = first_timeout / 8
        self._overdue: dict[K, float] = {}
        self._window = 4.0
        self._fastest = float("inf")
        self._backoff = 1
        self._answered_at = self._newest_answered = float("-inf")

    @property
    def room(self) -> int:
        return int(self._window) - len(self.pending)

    def sent(self, key: K, now: float) -> None:
        self.pending[key] = now
        self._overdue.pop(key, None)

    def answered(self, key: K, now: float) -> bool:
        """Whether it had been asked for. Late answers count too: they are how a slow link becomes known as one."""
        sent_at = self.pending.pop(key) if key in self.pending else self._overdue.pop(key, None)
        if sent_at is None:
            return False
        delay = now - sent_at
        if self._fastest == float("inf"):
            self.delay, self._spread = delay, delay / 2
        self._spread += (abs(delay - self.delay) - self._spread) / 4
        self.delay += (delay - self.delay) / 8
        self._fastest = min(self._fastest, delay)
        self._resize(self._window + (1 if delay < 2 * self._fastest + _JITTER else -0.5))
        self._backoff, self._answered_at, self._newest_answered = 1, now, max(self._newest_answered, sent_at)
        return True

    def expire(self, now: float) -> list[K]:
        """Give up on what was overtaken by a later request, and on everything if the neighbour has gone quiet."""
        timeout = min(max(self.delay + 4 * self._spread, _MIN_TIMEOUT) * self._backoff, _MAX_TIMEOUT)
        quiet = [key for key, at in self.pending.items() if now > max(at, self._answered_at) + timeout]
        cutoff = min(self._newest_answered, now - 2 * self.delay)
        late = list(dict.fromkeys(quiet + [key for key, at in self.pending.items() if at < cutoff]))
        if quiet:
            self._backoff = min(2 * self._backoff, 16)
            self._resize(self._window / 2)
        for key in late:
            self._overdue[key] = self.pending.pop(key)
        while len(self._overdue) > _MAX_OVERDUE:
            del self._overdue[next(iter(self._overdue))]
        return late

    def _resize(self, window: float) -> None:
        self._window = min(max(window, _MIN_WINDOW), _MAX_WINDOW)
