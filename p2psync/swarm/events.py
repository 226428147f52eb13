"""The events that a driver gives to `Swarm.handle`."""

from enum import Enum, auto
from typing import TypeAlias

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Struct, field

from p2psync.codec.segment_set import SegmentSet
from p2psync.protocol.addresses import Address
from p2psync.protocol.conditions import Vitals
from p2psync.protocol.messages import Chunk, Message, SegmentData
from p2psync.protocol.offers import Offer
from p2psync.protocol.parts import UnsignedPart
from p2psync.protocol.records import NOTHING, IndexedHeader, Part, Position, Seal

# Time


class Tick(Struct, frozen=True):
    """`Swarm.deadline` has come."""


# The network


class Origin(Enum):
    """How a connection came about. The names, in lower case, are public."""

    DIALLED = auto()
    ACCEPTED = auto()
    PUNCHED = auto()


class Endpoints(Struct, frozen=True):
    """The two ends of one TCP connection."""

    origin: Origin
    local: Address
    remote: Address
    observed: Address | None  # the local end as the peer sees it; a node of release 0.1.0 does not say

    @property
    def keeps_port(self) -> bool:
        """Whether any NAT on this node's side has left the port as it is."""
        return self.observed is not None and self.observed.port == self.local.port


class Connected(Struct, frozen=True):
    """A peer proved the secret on a new connection, which may not be its first."""

    peer: str
    host: str
    dialled: Address | None
    endpoints: Endpoints | None = None  # None if the driver has no sockets
    features: frozenset[str] = frozenset()  # that both hellos name
    format: int = 2  # the highest that both name


class DialFault(Enum):
    """Why a dial failed."""

    UNREACHABLE = auto()
    REFUSED = auto()  # a node answered, and the handshake failed
    OWN_ADDRESS = auto()


class DialFailed(Struct, frozen=True):
    """A `Dial` led to no neighbour."""

    address: Address
    fault: DialFault
    reason: str


class PunchFailed(Struct, frozen=True):
    """A `Punch` led to no connection."""

    peer: str
    local: Address
    remote: Address


class Disconnected(Struct, frozen=True):
    """One of a peer's connections ended."""

    peer: str
    remaining: int = 0
    endpoints: Endpoints | None = None


class Sent(Struct, frozen=True):
    """The network has taken the last byte of a `ServePiece`. Size 0 means that it could not be sent."""

    peer: str
    key: bytes
    index: int
    size: int


class Received(Struct, frozen=True):
    """A neighbour sent a message that is neither a chunk nor a segment."""

    peer: str
    message: Message


class ChunkArrived(Struct, frozen=True):
    """A neighbour sent a chunk. The driver has hashed the data, which the swarm passes on and never reads."""

    peer: str
    chunk: Chunk
    digest: bytes


class SegmentArrived(Struct, frozen=True):
    """A neighbour sent a segment, which has not been checked yet."""

    peer: str
    segment: SegmentData
    size: int  # of its payload


class Heard(Struct, frozen=True):
    """A seal came by gossip, and its signature is good."""

    seal: Seal


class Renamed(Struct, frozen=True):
    """This node has left its identity to a twin, and has closed every connection that it made under it."""

    identity: Ed25519PrivateKey


# The store


class ShareState(Struct, frozen=True):
    """What a partial node's store has of its tip's table, and of its log."""

    wanted: SegmentSet
    offered: SegmentSet  # what it can serve
    size: int  # of the wanted segments, in bytes
    log_chunks: dict[bytes, int]  # by attempt, the chunks that it can serve of each logged patch


class StoreState(Struct, frozen=True):
    """What the node's store now has."""

    held: Position = NOTHING  # the verified weights that clients and peers get
    tip: Seal | None = None  # where the next patch must start: those weights, or newer ones still being assembled
    table: bytes = b""  # the digest of the tip's table
    segments: int = 0  # how many that table has
    missing: frozenset[int] = frozenset()  # the tip's segments that have yet to be fetched
    oldest_usable: Position = NOTHING  # segments from here on can be rolled forward to the tip
    log: tuple[Seal, ...] = ()  # an unbroken run of patches that ends at the tip
    has_origin: bool = False
    share: ShareState | None = None


class Outcome(Enum):
    """How one of the store's jobs ended."""

    DONE = auto()
    RETRY = auto()  # a fault here, like a full disk
    BAD = auto()  # the data will never do


class Settled(Struct, frozen=True):
    """The end of a `Commit` or an `Assemble`, after any `StoreState` that it led to."""

    attempt: bytes
    outcome: Outcome


class Lost(Struct, frozen=True):
    """The chunks of this attempt could not be kept, or this trainer gave it up."""

    attempt: bytes


class FetchEstimated(Struct, frozen=True):
    """The answer to `EstimateFetch`."""

    peer: str
    seal: Seal
    cost: int | None  # the bytes that its segments would take to fetch; None if the manifest was false


class SegmentChecked(Struct, frozen=True):
    """The answer to `CheckSegment`."""

    peer: str
    table: bytes
    index: int
    outcome: Outcome
    mirrored_bytes: int = 0  # its size, if it came from the mirror


class Selected(Struct, frozen=True):
    """The answer to `Select`."""

    table: bytes
    segments: SegmentSet | None  # None if the table cannot be read


class Carried(Struct, frozen=True):
    """The answer to `Carry`."""

    peer: str
    key: bytes
    index: int
    outcome: Outcome


# A trainer's own versions


class HandoverRequested(Struct, frozen=True):
    """The answer to `BeginTerm`. The store does not change, except by this attempt, until `PublishEnded`."""

    attempt: bytes  # new and random
    held: Seal | None
    floor: Position  # the newest position that the home has ever held


class PublishRequested(Struct, frozen=True):
    """A trainer whose term is active has new weights. Answered by `Reserve` or `Refuse`.

    The store does not change, except by this attempt, until `PublishEnded`.
    """

    attempt: bytes  # new and random
    held: Seal | None
    floor: Position  # the newest position that the home has ever held
    model_bytes: int
    table: bytes = bytes(32)  # its digest
    owners: tuple[str, ...] = ()  # at a signer, by peer id


class Reserved(Struct, frozen=True):
    """The position of the last `Reserve` is on disk."""


class Produced(Struct, frozen=True):
    """This node is the trainer. It can serve this part's chunks, or has this seal and its whole patch on disk."""

    record: Part | Seal


class PublishEnded(Struct, frozen=True):
    """The driver has no more to do for the last `HandoverRequested` or `PublishRequested`, whatever came of it."""

    failure: str = ""  # of a signer or an owner, for the others to hear


# A trainer that has owners


class OwnersStarted(Struct, frozen=True):
    """A signer's answer to `Encode`: every owner has its changes. Answered in time by `ComputeRoot` or `Refuse`."""

    owners: tuple[str, ...]
    table: UnsignedPart
    wanted: SegmentSet | None  # of the new table, unless the signer wants all
    step: int | None


class RootComputed(Struct, frozen=True):
    """The answer to `ComputeRoot`. Answered in time by `RecordSeal` or `Refuse`."""

    root: bytes
    hash_list: tuple[UnsignedPart, ...]


class EncodingBegun(Struct, frozen=True):
    """An owner has its changes for this attempt. The store does not change, except by it, until `PublishEnded`."""

    header: IndexedHeader


class PartEncoded(Struct, frozen=True):
    """An owner's next part. Answered by `WritePart`, or by `Refuse`."""

    part: UnsignedPart


class ShareEncoded(Struct, frozen=True):
    """An owner has no more parts. Answered by `Prepare`, or by `Refuse`."""

    changed: int  # lanes


class SharePrepared(Struct, frozen=True):
    """The answer to `Prepare`. Answered by `CommitDraft` once the signer announces the seal, or by `Refuse`."""


# The mirror


class Mirrored(Struct, frozen=True):
    """The mirror has these versions, and their signatures are good."""

    seals: tuple[Seal, ...]


class MirrorOffered(Struct, frozen=True):
    """The mirror's reader is ready to download towards this head, if it has one. Answered by `FetchFromMirror`."""

    head: Seal | None


class MirroredParts(Struct, frozen=True):
    """These parts were read from the mirror, and their signatures are good."""

    parts: tuple[Part, ...]


class MirroredChunks(Struct, frozen=True):
    """These chunks were read from the mirror, and match their signed hashes. Each comes with its part and index."""

    chunks: list[tuple[Part, int, bytes]]


class MirroredSnapshot(Struct, frozen=True):
    """The mirror's best way to `ready_at` starts at this version. The swarm may pass the offer over."""

    seal: Seal
    manifest: bytes
    ready_at: Position


class Direction(Enum):
    """Which of the user's two rate limits applies."""

    UP = auto()
    DOWN = auto()


class MirrorTraffic(Struct, frozen=True):
    """These bytes to or from the mirror count against the user's rate limit. Ask `Swarm.mirror_quota` first."""

    direction: Direction
    size: float


# Calls


class Calling(Struct, frozen=True):
    """This trainer calls the node with this public key. Answered by `Return`, unless it hangs up first."""

    id: bytes
    node: bytes
    payload: bytes


class HungUp(Struct, frozen=True):
    """Nobody waits any more for the answer to this `Calling`."""

    id: bytes


class Performed(Struct, frozen=True):
    """The answer to a `Perform`."""

    id: bytes
    payload: bytes


# Monitoring


class Serving(Struct, frozen=True):
    """What this host's engine answers with, and how many calls it takes at once."""

    position: Position
    slots: int
    offer: Offer = field(default_factory=Offer)


class VitalsMeasured(Struct, frozen=True):
    """The answer to `MeasureVitals`."""

    vitals: Vitals


MirrorEvent: TypeAlias = Mirrored | MirroredParts | MirroredChunks | MirroredSnapshot | MirrorOffered | MirrorTraffic
PublishEvent: TypeAlias = HandoverRequested | PublishRequested | Reserved | OwnersStarted | RootComputed | PublishEnded
OwnerEvent: TypeAlias = EncodingBegun | PartEncoded | ShareEncoded | SharePrepared
CallEvent: TypeAlias = Calling | HungUp | Performed
Event: TypeAlias = (
    Tick
    | Connected
    | DialFailed
    | PunchFailed
    | Disconnected
    | Sent
    | Received
    | ChunkArrived
    | SegmentArrived
    | Heard
    | Produced
    | StoreState
    | Settled
    | Lost
    | FetchEstimated
    | SegmentChecked
    | Serving
    | VitalsMeasured
    | Renamed
    | CallEvent
    | MirrorEvent
    | PublishEvent
    | OwnerEvent
    | Selected
    | Carried
)
