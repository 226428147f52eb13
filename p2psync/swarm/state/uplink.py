"""Congestion control for uploads: how many bytes may be on their way to all neighbours together.

TCP would share the uplink evenly among every request, and fill the modem's queue. Each first copy of a chunk would
then be late, and every control message with it. So the window is as large as keeps that queue short but not empty.
"""

import math
from collections import deque

# Tuned in the simulator, on the cases of `make bench-swarm`.
_FIRST_WINDOW = 1 << 20
_MAX_WINDOW = 256 << 20
_ALWAYS_ALLOWED = 2  # pieces: one being sent and one behind it, whatever other traffic does to the queue
_LEAST_TARGET = 0.01  # seconds of queue: more than scheduling noise
_MOST_TARGET = 0.05  # and less than a modem's buffer
_SEARCH_GAIN = 0.5  # this gain and the next two are for each round trip
_RISE_GAIN = 0.2
_FALL_GAIN = 0.15
_LEAST_BDPS = 1.5  # bandwidth-delay products; TCP may take several round trips over a piece, so one is too little
_MOST_BDPS = 3
_CLEAR_SECONDS = 0.5  # with no queue for this long, the uplink is taken to be faster than was thought
_SAMPLES = 2  # pings to different neighbours; the lesser delay is the queue that they share, this node's own
_RATE_SECONDS = 0.25
_RATE_PIECES = 6


class Uplink:
    """The one window that all uploads share, and the estimates of the uplink's rate and queue that set it.

    `Uploader` counts pieces into it and out of it, and `Prober` gives it samples of the queue's delay.
    """

    def __init__(self) -> None:
        self.bytes_per_second = 0.0  # the best that it has lately delivered
        self.queue_seconds = 0.0
        self.queued_at = -math.inf  # when the queue was last seen to be long
        self.rtt = 0.1  # to the neighbours that the bytes go to
        self.piece_bytes = 1 << 18
        self.pieces_in_flight = 0
        self.bytes_in_flight = 0
        self.is_wanted = False  # something has had to wait for the window since the last sample
        self.paced_until = 0.0  # no piece should start before this
        self._clear_seconds = math.inf  # for which the window has been the limit, since a queue was last seen
        self._busy_since = 0.0
        self._burst_bytes = 0  # started since then
        self._window = float(_FIRST_WINDOW)
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._sampled_at = 0.0
        self._counting_since = 0.0
        self._counted_bytes = 0
        self._counted_pieces = 0
        self._was_queued = True  # at every sample since the counting began

    @property
    def free_bytes(self) -> float:
        return self._window - self.bytes_in_flight

    @property
    def can_send(self) -> bool:
        return self.bytes_in_flight < self._window or self.pieces_in_flight < _ALWAYS_ALLOWED

    @property
    def piece_seconds(self) -> float:
        """How long one piece takes to send. Until the rate is known, a round trip stands in for it."""
        return self.piece_bytes / self.bytes_per_second if self.bytes_per_second else self.rtt

    @property
    def is_queued(self) -> bool:
        return self.queue_seconds > self._target / 2

    @property
    def _target(self) -> float:
        """The seconds of queue to aim for."""
        return min(max(1.5 * self.piece_seconds, self.rtt / 4, _LEAST_TARGET), _MOST_TARGET)

    def add(self, size: int, now: float) -> None:
        """Count a piece as in flight. After an idle spell, the measurements start afresh."""
        if not self.pieces_in_flight and now > self._sampled_at + 4 * self.rtt + _RATE_SECONDS:
            self._samples.clear()
            self.queue_seconds = 0.0
            self._sampled_at = now
            self._start_counting(now)
            self._busy_since = now
            self._burst_bytes = 0
        self.pieces_in_flight += 1
        self.bytes_in_flight += size
        if self.bytes_per_second and now < self._busy_since + self.rtt:
            self._pace(size)

    def remove(self, size: int) -> None:
        self.pieces_in_flight -= 1
        self.bytes_in_flight -= size

    def delivered(self, size: int, rtt: float, now: float) -> None:
        """Update the round trip and the rate with a piece whose receipt has come."""
        smoothing = 8 if self.bytes_per_second or self._counted_pieces else 1
        self.rtt += (rtt - self.rtt) / smoothing
        self._counted_bytes += size
        self._counted_pieces += 1
        seconds = now - self._counting_since
        if self._counted_pieces >= _RATE_PIECES and seconds >= max(_RATE_SECONDS, 3 * self.rtt):
            rate = self._counted_bytes / seconds
            if rate > self.bytes_per_second:
                self.bytes_per_second = rate
            elif self._was_queued:  # with an empty queue, a low rate only means that there was little to send
                self.bytes_per_second += (rate - self.bytes_per_second) / 4
            self._start_counting(now)

    def sample(self, queue_seconds: float, now: float) -> None:
        """Move the window by a sample of the queue's delay, so that the queue is at its target in a few round trips."""
        self._samples.append(queue_seconds)
        queue = min(self._samples)
        self.queue_seconds = queue
        self._was_queued &= self.is_queued
        if self.is_queued:
            self.queued_at = now
            self._clear_seconds = 0.0
        elif self.is_wanted:  # an uplink with little to send has no queue either, and is no faster for that
            self._clear_seconds += now - self._sampled_at
        target = self._target
        window = self._window
        bdp = self.bytes_per_second * (self.rtt + target)
        share = min((now - self._sampled_at) / (self.rtt + max(queue, target)), 1.0)  # of a round trip
        if queue > target:
            window -= share * max(self.free_bytes, 0) / 4
            window *= 1 - _FALL_GAIN * share * (queue - target) / (self.rtt + queue)
            if bdp:
                window = min(window, _MOST_BDPS * bdp + 2 * self.piece_bytes)
        elif self.is_wanted and self._clear_seconds > max(_CLEAR_SECONDS, 8 * self.rtt):
            window *= 1 + _SEARCH_GAIN * share
        elif self.is_wanted:
            window += _RISE_GAIN * share * (target - queue) * self.bytes_per_second
        self._window = min(max(window, _LEAST_BDPS * bdp, self.piece_bytes), _MAX_WINDOW)
        self._sampled_at = now
        self.is_wanted = False

    def _pace(self, size: int) -> None:
        """Spread the first window over a round trip. No receipts do that yet, and all at once it would be dropped."""
        self._burst_bytes += size
        seconds = self._burst_bytes / self.bytes_per_second - _MOST_TARGET
        self.paced_until = self._busy_since + min(seconds, self.rtt)

    def _start_counting(self, now: float) -> None:
        self._counting_since = now
        self._counted_bytes = 0
        self._counted_pieces = 0
        self._was_queued = True
