"""Whether versions are published faster than this node receives data."""

from typing import NamedTuple

from p2psync.protocol.records import Seal
from p2psync.swarm.status import Shortfall

_SPAN_SECONDS = 5.0  # the least that rates are taken over
_SPAN_VERSIONS = 3  # likewise
_SPANS_TO_DECIDE = 2  # in a row, so that a burst of publications is not taken for a rate
_PATCHES_BEHIND = 3
_NOTABLE_RATIO = 1.5  # a smaller change leaves the rates as they were told


class _LagSample(NamedTuple):
    """The head, and the bytes received so far, at one moment."""

    at: float
    head: Seal
    received: int


class LagDetector:
    """Compares the bytes published with the bytes received, span by span, and sets `shortfall` if the node loses.

    Segments count as well as chunks, so a newcomer whose link is busy with a snapshot does not pass for slow.
    Only `DownloadPlanner` calls it.
    """

    def __init__(self) -> None:
        self.shortfall: Shortfall | None = None
        self._start: _LagSample | None = None  # of the span being measured
        self._head: Seal | None = None
        self._span_seconds = _SPAN_SECONDS
        self._deficit = 0
        self._losing = 0
        self._gaining = 0

    def reset(self) -> None:
        """Starts afresh, for a node that has caught up or is not trying to."""
        self.shortfall = None
        self._start = None
        self._deficit = 0
        self._losing = 0
        self._gaining = 0

    def observe(self, now: float, head: Seal, received: int, share: float = 1.0) -> None:
        """Takes a sample, with all useful bytes so far. A span ends at a publication, unless those have stopped.

        `share` is how much of each patch this node fetches.
        """
        start = self._start
        sample = _LagSample(now, head, received)
        has_moved = head is not self._head
        self._head = head
        if start is None or head.total_bytes < start.head.total_bytes:
            self._start = sample
            return
        seconds = now - start.at
        versions = head.position.version - start.head.position.version
        if has_moved and seconds >= _SPAN_SECONDS and versions >= _SPAN_VERSIONS:
            self._span_seconds = seconds
        elif self.shortfall is None or seconds < 2 * self._span_seconds:
            return
        self._start = sample
        self._judge(
            int((head.total_bytes - start.head.total_bytes) * share), received - start.received, seconds, versions
        )

    def _judge(self, published: int, received: int, seconds: float, versions: int) -> None:
        self._deficit = max(self._deficit + published - received, 0)
        if published > received:
            self._losing += 1
            self._gaining = 0
        else:
            self._gaining += 1
            self._losing = 0
        if self._gaining >= _SPANS_TO_DECIDE:
            self.shortfall = None
            self._deficit = 0
        elif self._losing >= _SPANS_TO_DECIDE and self._deficit * versions >= _PATCHES_BEHIND * published:
            rates = Shortfall(published / seconds, received / seconds)
            pairs = zip(rates, self.shortfall or rates, strict=True)
            if self.shortfall is None or any(max(pair) > _NOTABLE_RATIO * min(pair) for pair in pairs):
                self.shortfall = rates
