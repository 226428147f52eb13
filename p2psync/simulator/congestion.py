"""TCP's congestion window, as CUBIC moves it (RFC 9438). Sizes are in bytes."""

import math

MSS = 1448

_FIRST_WINDOW = 10 * MSS
_MAX_WINDOW = 4 << 20  # Linux's default limit on a socket's send buffer
_BETA = 0.7
_C = 0.4
_RENO_GAIN = 3 * (1 - _BETA) / (1 + _BETA)


class Cubic:
    """The congestion window of one `Pipe`, which tells it of each acknowledgement, loss and pause."""

    __slots__ = ("_cut_at", "_peak", "_reno", "_threshold", "window")

    def __init__(self) -> None:
        self.window = float(_FIRST_WINDOW)
        self._threshold = math.inf
        self._peak = 0.0
        self._reno = 0.0
        self._cut_at = -math.inf

    def grow(self, acked: int, now: float) -> None:
        if self.window < self._threshold:
            self.window = min(self.window + acked, self._threshold, _MAX_WINDOW)
            return
        back_at_peak = (self._peak / MSS * (1 - _BETA) / _C) ** (1 / 3)
        cubic = self._peak + MSS * _C * (now - self._cut_at - back_at_peak) ** 3
        self._reno += MSS * acked / self.window * (_RENO_GAIN if self._reno < self._peak else 1)
        self.window = min(max(self.window, min(max(cubic, self._reno), self.window + acked / 2)), _MAX_WINDOW)

    def cut(self, sent_at: float, now: float, is_timeout: bool) -> None:
        """Shrinks the window after a loss, but only once for all the losses of one window."""
        if sent_at > self._cut_at:
            self._peak = self.window
            self._cut_at = now
            self.window = max(self.window * _BETA, 2 * MSS)
            self._threshold = self.window
            self._reno = self.window
        if is_timeout:
            self.window = MSS

    def decay(self, timeouts: int, seconds: float) -> None:
        """An idle connection's window halves with each retransmission timeout (RFC 2861)."""
        self._threshold = max(self._threshold, self.window * 0.75)
        self.window = max(self.window / 2 ** min(timeouts, 20), min(self.window, _FIRST_WINDOW))
        self._cut_at += seconds
