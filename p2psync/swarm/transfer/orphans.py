"""Finding the pieces that no neighbour offers, and the neighbours that could fetch them on an errand.

Among whole nodes, any neighbour gets every piece sooner or later. Among partial ones, there may be no node between
this one and a piece's holder that wants the piece too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from p2psync.swarm.state.pieces import Pieces
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

P = TypeVar("P", bound=Pieces)

_QUIET_SECONDS = 0.3  # and three round trips, in which a piece that is on its way elsewhere would be announced
_UNHELD_SECONDS = 5.0
_LONGEST_REST_SECONDS = 2.0


class OrphanFinder(Generic[P]):
    """Sets `Pieces.orphans` once a download stands still. Each fetcher has one, and calls `review` on its timer."""

    def __init__(self, state: SwarmState, held_by: Callable[[Neighbour, P], int]) -> None:
        self._state = state
        self._held_by = held_by
        self._carriers: frozenset[str] = frozenset()
        self._resting_until = -math.inf  # after a carrier was busy
        self._progress: tuple[bytes, int] | None = None  # of the most urgent pieces
        self._progress_at = state.now
        self.unheld = 0  # of those, the ones that have had no source for a while

    def carried_by(self, neighbour: Neighbour, pieces: P) -> int:
        """The orphans that this neighbour may be asked for."""
        if not pieces.orphans or neighbour.peer not in self._carriers:
            return 0
        return pieces.orphans & ~pieces.denied[neighbour.peer]

    def review(self, wanted: Sequence[P]) -> None:
        state = self._state
        self.unheld = 0
        partial = (
            [it for it in state.neighbours.values() if it.status.is_partial and not it.is_silent] if wanted else []
        )
        if not partial:
            self._carriers = frozenset()
            self._progress = None
            return
        nearest = min(map(_distance, partial))
        carriers = [it for it in partial if _distance(it) == nearest]
        self._carriers = frozenset(it.peer for it in carriers if state.now >= self._resting_until)
        patience = _QUIET_SECONDS + 3 * min(it.round_trip.rtt for it in carriers)
        for pieces in wanted:
            unoffered = self._unoffered(pieces)
            if pieces.requested or not unoffered or pieces.quiet_since > state.now:
                pieces.quiet_since = state.now
            pieces.orphans = unoffered if pieces.orphans or state.now > pieces.quiet_since + patience else 0
            if pieces is wanted[0]:
                self._note_unheld(pieces, unoffered)

    def note_early(self, pieces: P) -> None:
        """A carrier says that an orphan's owner is still seeding, and an errand would only cost it a second copy."""
        pieces.orphans = 0
        pieces.quiet_since = self._state.now
        pieces.early_at = self._state.now

    def note_busy(self, neighbour: Neighbour) -> None:
        """Spares a carrier until the next review. The longer nothing has come, the longer all are spared."""
        self._carriers -= {neighbour.peer}
        now = self._state.now
        self._resting_until = now + min((now - self._progress_at) / 4, _LONGEST_REST_SECONDS)

    def _unoffered(self, pieces: P) -> int:
        unoffered = pieces.needed
        for neighbour in self._state.neighbours.values():
            if unoffered and not neighbour.is_silent:
                unoffered &= ~self._held_by(neighbour, pieces)
        return unoffered

    def _note_unheld(self, pieces: P, unoffered: int) -> None:
        now = self._state.now
        progress = pieces.key, (pieces.have & pieces.known).bit_count()
        if progress != self._progress or not unoffered:
            self._progress = progress
            self._progress_at = now
        if now > max(self._progress_at, pieces.early_at) + _UNHELD_SECONDS:
            self.unheld = unoffered


def _distance(neighbour: Neighbour) -> int:
    """How far it is from the trainer's nodes, which between them have everything."""
    return 0 if neighbour.status.is_owner else neighbour.status.hops
