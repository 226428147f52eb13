"""What one neighbour has asked of this node, and what is on its way there."""

from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync.bounded import BoundedDict
from p2psync.protocol.messages import Piece
from p2psync.throttling import Backoff

_LATE_TO_STALL = 4
_MOST_LATE = 16
_MOST_BACKOFF = 1e4
_GIVEN_REMEMBERED = 4096


class QueuedRequest(NamedTuple):
    """A neighbour's request for a piece, which has not been served yet."""

    asked_at: float
    holders: int  # how many of the asker's neighbours have the piece


@dataclass(slots=True)
class PieceInFlight:
    """A piece that is being read or sent, or that has left and awaits its `Got`."""

    size: int  # a guess until it has left
    started_at: float
    left_at: float | None = None
    is_counted: bool = True  # against the uplink's window


@dataclass(slots=True)
class Outbox:
    """The uploads to one neighbour. Each `Neighbour` has one, which `Uploader` and `SuperSeeder` work on.

    A piece waits in `chunks` or `segments` until it is refused or its turn comes. It is then in `flights` until the
    neighbour's receipt, a `Got`, arrives or is given up.
    """

    chunks: dict[Piece, QueuedRequest] = field(default_factory=dict)
    segments: dict[Piece, QueuedRequest] = field(default_factory=dict)
    flights: dict[Piece, PieceInFlight] = field(default_factory=dict)
    unsent: int = 0  # flights that have not left, each of which keeps a connection busy
    lacking: int = 0  # how many pieces the neighbour lacked, by its last request
    receipt_seconds: float = 0.25  # from a piece's leaving to its `Got`, smoothed
    backoff: Backoff = field(default_factory=lambda: Backoff(1.0, _MOST_BACKOFF, factor=1.5))  # a factor on that
    late: int = 0  # pieces whose receipt came late or never, less those whose receipt came in time
    passed_over: int = 0  # pieces that went to others since its last, while it waited
    given: BoundedDict[Piece, None] = field(default_factory=lambda: BoundedDict(_GIVEN_REMEMBERED))

    @property
    def is_stalling(self) -> bool:
        return self.late >= _LATE_TO_STALL

    def can_send(self, connections: int) -> bool:
        """Whether one of the neighbour's data connections is free for another piece.

        A neighbour that stalls gets one piece at a time, or its pieces would fill the uplink's window.
        """
        if self.late >= _LATE_TO_STALL and any(flight.is_counted for flight in self.flights.values()):
            return False
        return self.unsent < connections

    def note_receipt(self, is_late: bool) -> None:
        if is_late:
            self.late = min(self.late + 1, _MOST_LATE)
        else:
            self.late = max(self.late - 1, 0)

    def note_given(self, piece: Piece) -> bool:
        """Record that the neighbour is being sent this piece, and return whether it has been sent it before."""
        is_repeat = piece in self.given
        self.given[piece] = None
        self.passed_over = 0
        return is_repeat
