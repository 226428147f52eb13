"""The requests out to one neighbour: how many may be, and when one is late."""

import math

from p2psync.bounded import BoundedDict
from p2psync.protocol.messages import Piece
from p2psync.throttling import Backoff

_FIRST_WINDOW = 2.0
_MAX_WINDOW = 128.0
_PER_CONNECTION = 3.0  # one piece on its way, one waiting at the neighbour, and one request on its way there
_PROMPT_ROUND_TRIPS = 3
_MAX_TIMEOUT = 60.0
_JITTER = 0.02  # seconds of scheduling noise that say nothing about queues
_MAX_BACKOFF = 8.0
_MAX_OVERDUE = 512


class Requests:
    """The requests for chunks, or for segments, that one neighbour has yet to answer. A `Fetcher` drives it.

    A request is pending until it is answered, refused or given up. One that is given up is remembered as overdue, so
    that a late answer is still recognised. The window, which bounds the pending requests, grows while answers come
    within a few round trips, because the neighbour could then be sending more.
    """

    def __init__(self, least_timeout: float) -> None:
        self.pending: dict[Piece, float] = {}  # with the time of each, in the order sent
        self.delay = 0.0  # smoothed as in TCP (RFC 6298); 0 until the first answer, so that a new neighbour is tried
        self.window = _FIRST_WINDOW
        self._least_timeout = least_timeout
        self._spread = 0.0  # the mean deviation of `delay`
        self._backoff = Backoff(1.0, _MAX_BACKOFF)  # a factor on the timeout
        self._overdue = BoundedDict[Piece, float](_MAX_OVERDUE)
        self._answered_at = -math.inf

    def sent(self, piece: Piece, now: float) -> None:
        self.pending[piece] = now
        self._overdue.pop(piece, None)

    def answered(self, piece: Piece, now: float, rtt: float, connections: int) -> bool:
        """Record a piece's arrival, and return whether it had been asked for.

        Late answers count too: they are how a slow link becomes known as one.
        """
        was_full = 2 * len(self.pending) >= self.window
        sent_at = self.pending.pop(piece, None)
        if sent_at is None:
            sent_at = self._overdue.pop(piece, None)
        if sent_at is None:
            return False
        delay = now - sent_at
        least = _PER_CONNECTION * connections
        self._learn(delay)
        self._answered_at = now
        self._backoff.reset()
        is_prompt = delay < _PROMPT_ROUND_TRIPS * rtt + _JITTER
        if self.window < least or (was_full and is_prompt):
            self.window = min(self.window + 1, _MAX_WINDOW)
        elif not is_prompt:
            self.window = max(self.window - 0.25, least)
        return True

    def refused(self, piece: Piece, now: float, was_lost: bool) -> bool:
        """Record a refusal, and return whether the piece was still pending.

        A loss does not show that the link is slow, so it lengthens no timeout.
        """
        if was_lost and (piece in self.pending or piece in self._overdue):
            self._backoff.reset()
        sent_at = self.pending.pop(piece, None)
        if sent_at is None:
            return False
        if not was_lost:
            self._learn(2 * (now - sent_at))
        self.window = max(self.window - 1, 1.0)
        return True

    def expire(self, now: float, is_silent: bool) -> list[Piece]:
        """Give up the requests that have timed out, or all of them if the neighbour is silent, and return them.

        An honest neighbour refuses what it will not send soon, so timeouts are only for those that fail.
        """
        timeout = min(max(2 * self.delay + 4 * self._spread, self._least_timeout) * self._backoff.delay, _MAX_TIMEOUT)
        is_quiet = now > self._answered_at + timeout
        if is_silent:
            cutoff = now
        elif is_quiet:
            cutoff = now - timeout
        else:
            cutoff = now - 2 * timeout  # it is still answering other requests
        late = [piece for piece, sent_at in self.pending.items() if sent_at <= cutoff]
        if late and not is_silent:
            self.delay = max(self.delay, self._least_timeout / 2)
            self.window = 1.0
            if is_quiet:
                self._backoff.fail()
        for piece in late:
            self.give_up(piece)
        return late

    def give_up(self, piece: Piece) -> None:
        self._overdue[piece] = self.pending.pop(piece)

    def _learn(self, delay: float) -> None:
        if not self.delay:
            self.delay = delay
            self._spread = delay / 2
        self._spread += (abs(delay - self.delay) - self._spread) / 4
        self.delay += (delay - self.delay) / 4
