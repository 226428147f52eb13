"""What a driver tells the protocol."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from p2psync.protocol.addresses import Address
from p2psync.protocol.messages import Chunk, Message
from p2psync.protocol.records import NOTHING, Part, Position, Seal


@dataclass(frozen=True, slots=True)
class Tick:
    """`Swarm.deadline` has come."""


@dataclass(frozen=True, slots=True)
class Connected:
    """A peer proved the secret on a new connection, which may not be its first."""

    peer: str
    host: str
    dialled: Address | None


class DialFault(Enum):
    UNREACHABLE = auto()
    REFUSED = auto()  # a node answered, and the handshake failed
    OWN_ADDRESS = auto()


@dataclass(frozen=True, slots=True)
class DialFailed:
    address: Address
    fault: DialFault
    reason: str


@dataclass(frozen=True, slots=True)
class Disconnected:
    """A peer's last connection ended."""

    peer: str


@dataclass(frozen=True, slots=True)
class Received:
    """Any message but a chunk."""

    peer: str
    message: Message


@dataclass(frozen=True, slots=True)
class ChunkArrived:
    """The driver hashes the data. The protocol hands it back, and never looks inside."""

    peer: str
    chunk: Chunk
    digest: bytes


@dataclass(frozen=True, slots=True)
class Heard:
    """A seal came by gossip, and its signature is good."""

    seal: Seal


@dataclass(frozen=True, slots=True)
class Produced:
    """This node is the trainer. It can serve this part's chunks, or has this seal and its whole patch on disk."""

    record: Part | Seal


@dataclass(frozen=True, slots=True)
class Holding:
    """What the node's store now has."""

    held: Position = NOTHING  # the verified weights that clients and peers get
    tip: Seal | None = None  # where the next patch must start: those weights, or newer ones still being assembled
    table: bytes = b""  # the digest of the tip's table
    missing: frozenset[int] = frozenset()  # the tip's segments that have yet to be fetched
    oldest_usable: Position = NOTHING  # segments from here on can be rolled forward to the tip
    log: tuple[Seal, ...] = ()  # an unbroken run of patches that ends at the tip
    has_origin: bool = False


class Outcome(Enum):
    DONE = auto()
    RETRY = auto()  # a fault here, like a full disk
    BAD = auto()  # the data will never do


@dataclass(frozen=True, slots=True)
class Settled:
    """The end of a `Commit` or an `Assemble`, after any `Holding` that it led to."""

    attempt: bytes
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Lost:
    """The chunks of this attempt could not be kept, or this trainer gave it up."""

    attempt: bytes


@dataclass(frozen=True, slots=True)
class Appraised:
    peer: str
    seal: Seal
    cost: int | None  # the bytes that its segments would take to fetch; None if the manifest was false


@dataclass(frozen=True, slots=True)
class SegmentChecked:
    peer: str
    table: bytes
    index: int
    outcome: Outcome


Event: TypeAlias = (
    Tick
    | Connected
    | DialFailed
    | Disconnected
    | Received
    | ChunkArrived
    | Heard
    | Produced
    | Holding
    | Settled
    | Lost
    | Appraised
    | SegmentChecked
)
