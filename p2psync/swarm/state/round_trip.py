"""The round trip to one neighbour, and the queueing delay on the way there."""

import math

_GUESSED_RTT = 0.1
_MEMORY_SECONDS = 60.0  # long enough to have seen an empty queue, short enough for clock drift not to matter


class _RecentMinimum:
    """The least value of the current period of `_MEMORY_SECONDS` and the one before."""

    def __init__(self) -> None:
        self._older = math.inf
        self._newer = math.inf
        self._turn_at = -math.inf

    def add(self, value: float, now: float) -> float:
        """Add a value, and return the minimum."""
        if now >= self._turn_at:
            self._older = self._newer
            self._newer = math.inf
            self._turn_at = now + _MEMORY_SECONDS
        self._newer = min(self._newer, value)
        return min(self._older, self._newer)


class RoundTrip:
    """What pings have shown of the path to one neighbour. Each `Neighbour` has one, which `Prober` feeds."""

    def __init__(self) -> None:
        self.rtt = _GUESSED_RTT  # with no queue on the way
        self.least = math.inf  # of all time, so that a long spell of queues does not move a neighbour out of the site
        self.samples = 0
        self.pinged_at = -math.inf
        self._round_trips = _RecentMinimum()
        self._one_ways = _RecentMinimum()

    @property
    def is_measured(self) -> bool:
        return self.samples > 0

    def measure(self, sent_at: float, their_clock: float, now: float) -> float:
        """Record an answered ping, and return the seconds that it spent in queues on its way there.

        That is its one-way delay less the least recent one, so the offset between the two clocks cancels out.
        """
        self.rtt = self._round_trips.add(now - sent_at, now)
        self.least = min(self.least, self.rtt)
        self.samples += 1
        one_way = their_clock - sent_at
        return one_way - self._one_ways.add(one_way, now)
