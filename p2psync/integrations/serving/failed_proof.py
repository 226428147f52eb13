"""What `serve` remembers of a proof that has failed, from one start of its engine to the next."""

from collections.abc import Hashable

_STARTS_WITHOUT_PROOF = 10


class FailedProof:
    """The latest proof that left an engine with unknown weights. `ServeContext` owns it, so it outlives each engine.

    The next starts go without a proof, or none of them could serve. Then it is tried again, in case the cause has
    passed.
    """

    def __init__(self) -> None:
        self._architecture: Hashable = None
        self._cause = ""
        self._starts_left = 0

    def note(self, architecture: Hashable, cause: str) -> None:
        self._architecture = architecture
        self._cause = cause
        self._starts_left = _STARTS_WITHOUT_PROOF

    def count_start(self, architecture: Hashable) -> str | None:
        """Counts a start of the engine. Returns the failure's cause if this start is to go without a proof."""
        if architecture != self._architecture or not self._starts_left:
            return None
        self._starts_left -= 1
        return self._cause
