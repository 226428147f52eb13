"""What one neighbour has asked of this node, and what is on its way there."""

from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync.protocol.messages import Piece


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
