"""The state that all parts of the protocol share: the time, the neighbours, and the actions to return."""

from dataclasses import dataclass, field
from random import Random

from p2psync.protocol.actions import Action, Send
from p2psync.protocol.addresses import Address
from p2psync.protocol.events import Holding
from p2psync.protocol.messages import Message, Status
from p2psync.protocol.records import NOTHING, Position
from p2psync.protocol.requests import Requests
from p2psync.protocol.throughput import Throughput

_BAD_HASHES_TO_BAN = 6.0
_FORGIVEN_PER_GOOD_HASH = 0.25


class PeerFault(Exception):
    """The neighbour whose message is being handled broke the rules, and is to be banned."""


@dataclass
class Neighbour:
    peer: str
    host: str
    outbound: bool
    heard_at: float
    status: Status = field(default_factory=Status)
    addresses: list[Address] = field(default_factory=list)
    chunks: Requests[tuple[bytes, int]] = field(default_factory=lambda: Requests(first_timeout=2.0))
    segments: Requests[int] = field(default_factory=lambda: Requests(first_timeout=10.0))
    bad_hashes: float = 0.0

    def judge_hash(self, good: bool) -> None:
        """One bad hash may be a flipped bit in an honest machine. More than one in five is not."""
        self.bad_hashes = max(self.bad_hashes + (-_FORGIVEN_PER_GOOD_HASH if good else 1), 0.0)
        if self.bad_hashes >= _BAD_HASHES_TO_BAN:
            raise PeerFault("it keeps sending data that fails its hash")


@dataclass
class Counters:
    chunks_received: int = 0
    segments_received: int = 0
    retransmissions: int = 0  # requests given up and made again: late, lost or answered with bad data
    bad_hashes: int = 0
    duplicates: int = 0
    bans: int = 0


@dataclass
class Context:
    random: Random
    now: float = 0.0
    holding: Holding = field(default_factory=Holding)
    neighbours: dict[str, Neighbour] = field(default_factory=dict)
    counters: Counters = field(default_factory=Counters)
    throughput: Throughput = field(default_factory=Throughput)
    actions: list[Action] = field(default_factory=list)

    @property
    def tip(self) -> Position:
        return NOTHING if self.holding.tip is None else self.holding.tip.position

    def send(self, peer: str, message: Message) -> None:
        self.actions.append(Send(peer, message))
