"""The way to one neighbour: its round trip, and how much longer than usual a message took to get there."""

import math

_GUESSED_RTT = 0.1
_MEMORY_SECONDS = 60.0  # long enough to have seen an empty queue, short enough for clock drift not to matter


class _RecentMinimum:
    def __init__(self) -> None:
        self._older = self._newer = math.inf
        self._turn_at = -math.inf

    def add(self, value: float, now: float) -> float:
        if now >= self._turn_at:
            self._older = self._newer
            self._newer = math.inf
            self._turn_at = now + _MEMORY_SECONDS
        self._newer = min(self._newer, value)
        return min(self._older, self._newer)


class RoundTrip:
    def __init__(self) -> None:
        self.rtt = _GUESSED_RTT  # with no queue on the way
        self.is_measured = False
        self.pinged_at = -math.inf
        self._round_trips = _RecentMinimum()
        self._one_ways = _RecentMinimum()

    def measure(self, sent_at: float, their_clock: float, now: float) -> float:
        """The seconds that a ping spent in queues on its way there. The offset between the clocks cancels out."""
        self.rtt = self._round_trips.add(now - sent_at, now)
        self.is_measured = True
        one_way = their_clock - sent_at
        return one_way - self._one_ways.add(one_way, now)
