"""Whether versions are published faster than this node receives data."""

from typing import NamedTuple

from p2psync.protocol.records import Seal
from p2psync.swarm.status import Shortfall

_SPAN_SECONDS, _SPAN_VERSIONS = 5.0, 3  # the least of each that rates are taken over
_SPANS_TO_DECIDE = 2  # in a row, so that a burst of publications is not taken for a rate
_PATCHES_BEHIND = 3
_NOTABLE_RATIO = 1.5  # a smaller change leaves the rates as they were told


class _Mark(NamedTuple):
    at: float
    head: Seal
    received: int


class LagDetector:
    """Segments count as well as chunks, so a newcomer whose link is busy with a snapshot does not pass for slow."""

    def __init__(self) -> None:
        self.shortfall: Shortfall | None = None
        self._start: _Mark | None = None  # of the span being measured
        self._head: Seal | None = None
        self._span_seconds = _SPAN_SECONDS
        self._deficit = 0
        self._losing = 0
        self._gaining = 0

    def reset(self) -> None:
        """The node has caught up, or is not trying to."""
        self.shortfall = None
        self._start = None
        self._deficit = 0
        self._losing = 0
        self._gaining = 0

    def observe(self, now: float, head: Seal, received: int) -> None:
        """`received` counts all useful bytes so far. A span ends at a publication, unless those have stopped."""
        start = self._start
        mark = _Mark(now, head, received)
        has_moved = head is not self._head
        self._head = head
        if start is None or head.total_bytes < start.head.total_bytes:
            self._start = mark
            return
        seconds = now - start.at
        versions = head.position.version - start.head.position.version
        if has_moved and seconds >= _SPAN_SECONDS and versions >= _SPAN_VERSIONS:
            self._span_seconds = seconds
        elif self.shortfall is None or seconds < 2 * self._span_seconds:
            return
        self._start = mark
        self._judge(head.total_bytes - start.head.total_bytes, received - start.received, seconds, versions)

    def _judge(self, published: int, received: int, seconds: float, versions: int) -> None:
        self._deficit = max(self._deficit + published - received, 0)
        self._losing, self._gaining = (self._losing + 1, 0) if published > received else (0, self._gaining + 1)
        if self._gaining >= _SPANS_TO_DECIDE:
            self.shortfall = None
            self._deficit = 0
        elif self._losing >= _SPANS_TO_DECIDE and self._deficit * versions >= _PATCHES_BEHIND * published:
            rates = Shortfall(published / seconds, received / seconds)
            pairs = zip(rates, self.shortfall or rates, strict=True)
            if self.shortfall is None or any(max(pair) > _NOTABLE_RATIO * min(pair) for pair in pairs):
                self.shortfall = rates
