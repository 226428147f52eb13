"""What the protocol asks of a driver. A driver carries actions out in order."""

from typing import TypeAlias

from msgspec import Struct

from p2psync.protocol.addresses import Address
from p2psync.protocol.messages import Message, SegmentData
from p2psync.protocol.records import Part, Position, Seal


class Dial(Struct, frozen=True):
    """Answered by `Connected` or `DialFailed`."""

    address: Address


class Disconnect(Struct, frozen=True):
    """Close after sending what is queued. The protocol has already forgotten the peer."""

    peer: str
    reason: str
    is_routine: bool = False


class Send(Struct, frozen=True):
    peer: str
    message: Message


class GossipSeal(Struct, frozen=True):
    seal: Seal


class Remember(Struct, frozen=True):
    """Keep these on disk in place of the last ones, for `Member.evidence`."""

    seals: tuple[Seal, ...]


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
    peer: str
    origin: bool
    pin_after: Position | None = None


class KeepChunk(Struct, frozen=True):
    """A verified chunk. It must be servable before the next action; if it cannot be kept, answer with `Lost`."""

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
    """Check a manifest, and work out what its version would cost in segments. Answered by `Appraised`."""

    peer: str
    seal: Seal
    manifest: bytes


class Assemble(Struct, frozen=True):
    """Make an appraised version the tip, with whatever segments are at hand. Answered by `Settled`."""

    seal: Seal
    ready_at: Position  # a newcomer that goes by way of an old version does not offer that one to its clients
    manifest: bytes | None = None  # a mirror's, which needs no appraisal and may replace a later tip that has gaps


class CheckSegment(Struct, frozen=True):
    """Roll a segment forward to the tip, and keep it if its hash is right. Answered by `SegmentChecked`."""

    peer: str
    segment: SegmentData


class Forward(Struct, frozen=True):
    """Send a message as bulk data, or drop it if too much is waiting."""

    peer: str
    message: Message


class Perform(Struct, frozen=True):
    """The trainer has called this node. Answered by `Performed`."""

    id: bytes
    payload: bytes


class Abandon(Struct, frozen=True):
    """Nobody waits for the answer any more."""

    id: bytes


class Return(Struct, frozen=True):
    id: bytes
    payload: bytes | None  # None if the call was lost


CallAction: TypeAlias = Perform | Abandon | Return
Upload: TypeAlias = ServePiece | ServeParts | ServeManifest | Forward
Job: TypeAlias = Decode | Commit | EstimateFetch | Assemble | CheckSegment
Action: TypeAlias = Dial | Disconnect | Send | GossipSeal | Remember | KeepChunk | Discard | Upload | Job | CallAction
