"""The actions that `Swarm.handle` returns. A driver carries them out in order, and answers some with an event."""

from enum import Enum, auto
from typing import TypeAlias

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Struct

from p2psync.errors import Error
from p2psync.protocol.addresses import Address
from p2psync.protocol.messages import Chunk, Message, SegmentData
from p2psync.protocol.records import Header, IndexedHeader, Part, Position, Report, Seal

# The network


class Dial(Struct, frozen=True):
    """Connect to this address. Answered by `Connected` or `DialFailed`."""

    address: Address


class Punch(Struct, frozen=True):
    """Dial a peer from this local address, while it dials back. Answered by `Connected` or `PunchFailed`.

    Of the two nodes, the one with the lower peer id leads the handshakes.
    """

    peer: str
    local: Address  # another connection may be using it
    remote: Address


class Disconnect(Struct, frozen=True):
    """Close after sending what is queued. The swarm has already forgotten the peer."""

    peer: str
    reason: str
    is_routine: bool = False


class Send(Struct, frozen=True):
    """Send a control message, ahead of any bulk data."""

    peer: str
    message: Message


class GossipSeal(Struct, frozen=True):
    """Announce this trainer's new seal by gossip."""

    seal: Seal


class ServePiece(Struct, frozen=True):
    """Send a `Chunk` or a `SegmentData` on an idle connection, the first one last. Answered by `Sent`.

    A chunk that cannot be read gets a `Refusal`.
    """

    peer: str
    key: bytes
    index: int


class ServeParts(Struct, frozen=True):
    """Send the parts of a logged patch, from `first` on."""

    peer: str
    attempt: bytes
    first: int


class ServeManifest(Struct, frozen=True):
    """Send the held version's manifest, or the origin's, or pin a version after `pin_after` and send that one's."""

    peer: str
    origin: bool
    pin_after: Position | None = None


class Forward(Struct, frozen=True):
    """Send a message as bulk data, or drop it if too much is waiting."""

    peer: str
    message: Message


# The store


class Remember(Struct, frozen=True):
    """Keep these on disk in place of the last ones, for `SwarmConfig.evidence`."""

    seals: tuple[Seal, ...]


class KeepChunk(Struct, frozen=True):
    """Keep a verified chunk. It must be servable before the next action. If that fails, answer with `Lost`."""

    part: Part
    index: int
    data: bytes


class Discard(Struct, frozen=True):
    """Free an attempt's chunks, unless they are in the log."""

    attempt: bytes


class Decode(Struct, frozen=True):
    """This part and all before it are here, and follow the tip. Decoding it now only saves time at the `Commit`."""

    part: Part


class Commit(Struct, frozen=True):
    """Move the tip by this patch, if it leads to the seal's root. Answered by `Settled`."""

    seal: Seal
    parts: tuple[Part, ...]


class EstimateFetch(Struct, frozen=True):
    """Check a manifest, and work out what its version would cost in segments. Answered by `FetchEstimated`."""

    peer: str
    seal: Seal
    manifest: bytes


class Assemble(Struct, frozen=True):
    """Make an estimated version the tip, with whatever segments are at hand. Answered by `Settled`."""

    seal: Seal
    ready_at: Position  # a newcomer that goes by way of an old version does not offer that one to its clients
    manifest: bytes | None = None  # a mirror's, which needs no estimate and may replace a later tip that has gaps


class CheckSegment(Struct, frozen=True):
    """Roll a segment forward to the tip, and keep it if its hash is right. Answered by `SegmentChecked`."""

    peer: str
    segment: SegmentData


class Select(Struct, frozen=True):
    """This patch's first part is here, and has a new table. Find this node's share of it. Answered by `Selected`."""

    header: IndexedHeader


class Carry(Struct, frozen=True):
    """Check a piece that was fetched for a neighbour, and serve it for a while. Answered by `Carried`.

    It does not change the store, and must not wait for the jobs that do.
    """

    peer: str
    piece: Chunk | SegmentData
    part: Part | None  # of a chunk, unless its patch is in the log


# A trainer's own versions


class BeginTerm(Struct, frozen=True):
    """This trainer has heard enough to start. Answered by `HandoverRequested`, once the store is idle."""


class Refuse(Struct, frozen=True):
    """This trainer may not publish, or another of its nodes has given the version up."""

    error: Error


class Reserve(Struct, frozen=True):
    """Store this position durably, for `TermConfig.reserved`. Answered by `Reserved`."""

    position: Position


class Encode(Struct, frozen=True):
    """Encode and sign the patch into the log.

    Answered by `Produced` for each part, and for the seal once all is on disk. If that fails, answer with `Lost`.
    A signer has the owners encode, and answers with `OwnersStarted`.
    """

    header: Header
    parent: Seal | None
    key: Ed25519PrivateKey
    swarm_bytes_per_second: int | None  # at which patches reach the slower nodes, for the choice of a codec


class CommitDraft(Struct, frozen=True):
    """Make the version that was just sealed the held one. Answered by `StoreState`."""


class ComputeRoot(Struct, frozen=True):
    """All the owners have encoded their segments, which have these new hashes. Answered by `RootComputed`."""

    hash_list: bytes


class RecordSeal(Struct, frozen=True):
    """Every owner has its share on disk, so log the version. Answered by `Produced`, with the seal."""

    seal: Seal
    parts: tuple[Part, ...]


class WritePart(Struct, frozen=True):
    """The signer has signed this owner's last part, so write its bytes. Answered by `Produced`."""

    part: Part


class Prepare(Struct, frozen=True):
    """Verify this owner's share of a patch, and make it durable. Answered by `SharePrepared`.

    The seal is not announced yet, and may never be, so it must reach neither the log nor any peer.
    """

    seal: Seal
    parts: tuple[Part, ...]


# The mirror


class MirrorVerdict(Enum):
    """Whether a node should download from the mirror."""

    NOT_NEEDED = auto()  # it has what the mirror has, or may not take it
    WAIT = auto()  # peers are delivering, or have yet to have their chance
    FETCH = auto()


class FetchFromMirror(Struct, frozen=True):
    """The answer to `MirrorOffered`, which holds for one step of a download."""

    verdict: MirrorVerdict


# Calls


class Perform(Struct, frozen=True):
    """The trainer has called this node. Answered by `Performed`."""

    id: bytes
    payload: bytes


class Abandon(Struct, frozen=True):
    """Stop work on a `Perform`: nobody waits for the answer any more."""

    id: bytes


class Return(Struct, frozen=True):
    """Give this trainer's caller the answer to its `Calling`."""

    id: bytes
    payload: bytes | None  # None if the call was lost


# Monitoring


class MeasureVitals(Struct, frozen=True):
    """A report of this node is due. Answered at once by `VitalsMeasured`, which sends it."""


class ReportReceived(Struct, frozen=True):
    """This trainer has a new report from another node. It has been through `Swarm.vetted`."""

    report: Report


class StatusChanged(Struct, frozen=True):
    """Whoever waits on the node's status may now have what they wait for."""


PublishStep: TypeAlias = Refuse | Reserve | Encode | ComputeRoot | RecordSeal | WritePart | Prepare | CommitDraft
CallAction: TypeAlias = Perform | Abandon | Return
Upload: TypeAlias = ServePiece | ServeParts | ServeManifest | Forward
Job: TypeAlias = Decode | Select | Commit | EstimateFetch | Assemble | CheckSegment
Action: TypeAlias = (
    Dial
    | Punch
    | Disconnect
    | Send
    | GossipSeal
    | Remember
    | KeepChunk
    | Discard
    | Carry
    | Upload
    | Job
    | CallAction
    | BeginTerm
    | PublishStep
    | FetchFromMirror
    | MeasureVitals
    | ReportReceived
    | StatusChanged
)
