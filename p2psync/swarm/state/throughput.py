"""How fast patches reach this node."""


class Throughput:
    """The download rate of patches. `ChunkExchange` feeds it, and reports take it to the trainer, to choose a codec.

    It counts only the time in which a known chunk was missing: waiting for the encoder says nothing about the link.
    """

    def __init__(self) -> None:
        self._bytes = 0.0
        self._seconds = 0.0
        self._counted_until = 0.0

    @property
    def bytes_per_second(self) -> int:
        """0 until it has been measured."""
        return int(self._bytes / self._seconds) if self._seconds > 1e-6 else 0

    def add(self, size: int, missing_since: float, now: float) -> None:
        self._bytes += size
        self._seconds += now - max(missing_since, self._counted_until)
        self._counted_until = now

    def fade(self) -> None:
        """Halve the weight of the past. It is done once for each patch, so the rate follows a link that changes."""
        self._bytes /= 2
        self._seconds /= 2
