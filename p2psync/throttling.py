"""Ways to slow something down: a bandwidth cap, a token bucket and a backoff.

None of them reads a clock or sleeps, so they serve the swarm's core as well as the code around it.
"""

from dataclasses import dataclass


class RateLimiter:
    """Keeps a flow of bytes to the rate that the user has set, or to none if that is None.

    A node has one for uploads and one for downloads. Callers ask `allows` before they move bytes, and `spend` them.
    """

    def __init__(self, bytes_per_second: float | None, lookahead: float) -> None:
        """`lookahead` is how many seconds' worth may go in one burst."""
        self.rate = bytes_per_second
        self._lookahead = lookahead
        self._paid_at = 0.0  # when all that has been spent will have gone, at that rate

    def allows(self, now: float, promised: float = 0.0) -> bool:
        """Whether more may go now. `promised` bytes are on their way, and have not been spent yet."""
        return self.rate is None or max(self._paid_at - now, 0.0) + promised / self.rate <= self._lookahead

    def spend(self, size: float, now: float) -> None:
        """Count `size` bytes. A negative size corrects an earlier guess."""
        if self.rate is not None:
            self._paid_at = max(self._paid_at, now) + size / self.rate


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
        """Take `cost` tokens unless the bucket is empty, and return whether they were taken."""
        is_allowed = self.has_some(now)
        if is_allowed:
            self._used += cost
        return is_allowed

    def charge(self, now: float) -> None:
        """Take one token even from an empty bucket. The debt has a limit, so that it is paid off in the end."""
        self.has_some(now)
        self._used = min(self._used + 1, 2 * self.at_once)

    def give_back(self, amount: float) -> None:
        self._used -= amount


class Backoff:
    """A delay that starts at `first`, and grows by `factor` with each failure in a row, up to `longest`.

    Its owner does the waiting and adds any jitter. With a `first` of 1, the delay serves as a timeout's multiplier.
    """

    __slots__ = ("_factor", "_first", "_longest", "delay", "failures")

    def __init__(self, first: float, longest: float, factor: float = 2.0) -> None:
        self._first = first
        self._longest = longest
        self._factor = factor
        self.delay = first  # what the next failure will cost
        self.failures = 0

    def fail(self) -> float:
        """Count a failure, and return the delay that is due for it."""
        delay = self.delay
        self.delay = min(delay * self._factor, self._longest)
        self.failures += 1
        return delay

    def reset(self) -> None:
        self.delay = self._first
        self.failures = 0
