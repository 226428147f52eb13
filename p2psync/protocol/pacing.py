"""Keeping to a rate that the user has set."""


class Pacer:
    def __init__(self, bytes_per_second: float | None, lookahead: float) -> None:
        """`lookahead` is how many seconds' worth may go in one burst."""
        self.rate, self._lookahead = bytes_per_second, lookahead
        self._paid_at = 0.0

    def allows(self, now: float, promised: float = 0.0) -> bool:
        """`promised` bytes are on their way, and have not been spent yet."""
        return self.rate is None or max(self._paid_at - now, 0.0) + promised / self.rate <= self._lookahead

    def spend(self, size: float, now: float) -> None:
        if self.rate is not None:
            self._paid_at = max(self._paid_at, now) + size / self.rate  # a negative size gives back a guess
