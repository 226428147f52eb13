"""Keeping to a rate that the user has set."""

from dataclasses import dataclass


class RateLimiter:
    def __init__(self, bytes_per_second: float | None, lookahead: float) -> None:
        """`lookahead` is how many seconds' worth may go in one burst."""
        self.rate = bytes_per_second
        self._lookahead = lookahead
        self._paid_at = 0.0

    def allows(self, now: float, promised: float = 0.0) -> bool:
        """`promised` bytes are on their way, and have not been spent yet."""
        return self.rate is None or max(self._paid_at - now, 0.0) + promised / self.rate <= self._lookahead

    def spend(self, size: float, now: float) -> None:
        if self.rate is not None:
            self._paid_at = max(self._paid_at, now) + size / self.rate  # a negative size gives back a guess


@dataclass(slots=True)
class TokenBucket:
    """A token bucket that starts full. One cost may overdraw it, so nothing is too large ever to be allowed."""

    per_second: float
    at_once: float
    _used: float = 0.0
    _counted_at: float = float("-inf")

    def has_some(self, now: float) -> bool:
        used = self._used - (now - self._counted_at) * self.per_second
        self._used = used if used > 0 else 0.0
        self._counted_at = now
        return self._used < self.at_once

    def take(self, now: float, cost: float = 1.0) -> bool:
        if is_allowed := self.has_some(now):
            self._used += cost
        return is_allowed

    def charge(self, now: float) -> None:
        """For what has happened already, allowed or not. The debt has a limit, so that it is paid off in the end."""
        self.has_some(now)
        self._used = min(self._used + 1, 2 * self.at_once)

    def give_back(self, amount: float) -> None:
        self._used -= amount
