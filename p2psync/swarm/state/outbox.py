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


class Request(NamedTuple):
    asked_at: float
    holders: int  # among the asker's neighbours


@dataclass(slots=True)
class Flight:
    size: int  # a guess until it has left
    started_at: float
    left_at: float | None = None
    is_counted: bool = True  # against the uplink's window


@dataclass(slots=True)
class Outbox:
    chunks: dict[Piece, Request] = field(default_factory=dict)
    segments: dict[Piece, Request] = field(default_factory=dict)
    flights: dict[Piece, Flight] = field(default_factory=dict)
    unsent: int = 0  # flights that have not left, each of which keeps a connection busy
    lacking: int = 0  # what its last request said
    receipt_seconds: float = 0.25  # from a piece's leaving to its `Got`
    backoff: Backoff = field(default_factory=lambda: Backoff(1.0, _MOST_BACKOFF, factor=1.5))  # a factor on that
    late: int = 0  # pieces whose receipt came late or never, less those whose receipt came in time
    passed_over: int = 0  # pieces that went to others since its last, while it waited
    given: BoundedDict[Piece, None] = field(default_factory=lambda: BoundedDict(_GIVEN_REMEMBERED))

    @property
    def is_stalling(self) -> bool:
        return self.late >= _LATE_TO_STALL

    def has_room(self, lanes: int) -> bool:
        """A neighbour that sits on its pieces gets one at a time, or they would fill the uplink's window."""
        if self.late >= _LATE_TO_STALL and any(flight.is_counted for flight in self.flights.values()):
            return False
        return self.unsent < lanes

    def note_receipt(self, is_late: bool) -> None:
        self.late = min(self.late + 1, _MOST_LATE) if is_late else max(self.late - 1, 0)

    def note_given(self, piece: Piece) -> bool:
        """Whether it had been given before."""
        is_repeat = piece in self.given
        self.given[piece] = None
        self.passed_over = 0
        return is_repeat
