"""Sizes the kernel's backlog of bulk data, which an urgent message can no longer overtake."""

import math

MIN_BACKLOG_BYTES = 16 << 10
MAX_BACKLOG_BYTES = 2 << 20

_SLOW_BYTES_PER_SECOND = 4e6  # up to here, the least backlog keeps a link busy
_BACKLOG_SECONDS = 0.03  # of the speed above that, to outlast a pause of the event loop
_MEMORY_SECONDS = 0.25  # long enough that a burst into empty buffers does not pass for a fast link


class SendBufferSizer:
    """Picks the backlog from one connection's recent speed, so a new or idle connection counts as slow.

    `FrameSender` records the bulk bytes that it sends, and sets the socket's limit from `backlog_bytes`.
    """

    def __init__(self) -> None:
        self._recent_bytes = 0.0
        self._updated_at = -math.inf

    def record(self, count: int) -> None:
        self._recent_bytes += count

    def backlog_bytes(self, now: float) -> int:
        """The bytes that may wait in the kernel now. It is a power of two, so that the socket option seldom changes."""
        self._recent_bytes *= math.exp((self._updated_at - now) / _MEMORY_SECONDS)
        self._updated_at = now
        excess_speed = max(0.0, self._recent_bytes / _MEMORY_SECONDS - _SLOW_BYTES_PER_SECOND)
        backlog = min(MIN_BACKLOG_BYTES + int(excess_speed * _BACKLOG_SECONDS), MAX_BACKLOG_BYTES)
        return 1 << (backlog.bit_length() - 1)
