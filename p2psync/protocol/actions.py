"""What the protocol asks of a driver. A driver carries actions out in order."""

from dataclasses import dataclass
from typing import TypeAlias

from p2psync.protocol.addresses import Address
from p2psync.protocol.messages import Message, SegmentData
from p2psync.protocol.records import Part, Position, Seal


@dataclass(frozen=True, slots=True)
class Dial:
    """Answered by `Connected` or `DialFailed`."""

    address: Address


@dataclass(frozen=True, slots=True)
class Disconnect:
    """Close after sending what is queued. The protocol has already forgotten the peer."""

    peer: str
    reason: str


@dataclass(frozen=True, slots=True)
class Send:
    peer: str
    message: Message


@dataclass(frozen=True, slots=True)
class Gossip:
    seal: Seal


@dataclass(frozen=True, slots=True)
class ServeChunk:
    """Send a `Chunk`, or `NoChunk` if it cannot be read."""

    peer: str
    attempt: bytes
    index: int


@dataclass(frozen=True, slots=True)
class ServeParts:
    """Send the parts of a logged patch, from `first` on."""

    peer: str
    attempt: bytes
    first: int


@dataclass(frozen=True, slots=True)
class ServeManifest:
    peer: str
    origin: bool


@dataclass(frozen=True, slots=True)
class ServeSegment:
    peer: str
    table: bytes
    index: int


@dataclass(frozen=True, slots=True)
class KeepChunk:
    """A verified chunk. It must be servable before the next action; if it cannot be kept, answer with `Lost`."""

    part: Part
    index: int
    data: bytes


@dataclass(frozen=True, slots=True)
class Discard:
    """Free an attempt's chunks, unless they are in the log."""

    attempt: bytes


@dataclass(frozen=True, slots=True)
class Decode:
    """This part and all before it are here, and follow the tip. Decoding it now only saves time at the `Commit`."""

    part: Part


@dataclass(frozen=True, slots=True)
class Commit:
    """Move the tip by this patch, if it leads to the seal's root. Answered by `Settled`."""

    seal: Seal
    parts: tuple[Part, ...]


@dataclass(frozen=True, slots=True)
class Appraise:
    """Check a manifest, and work out what its version would cost in segments. Answered by `Appraised`."""

    peer: str
    seal: Seal
    manifest: bytes


@dataclass(frozen=True, slots=True)
class Assemble:
    """Make an appraised version the tip, with whatever segments are at hand. Answered by `Settled`."""

    seal: Seal
    ready_at: Position  # a newcomer that goes by way of an old version does not offer that one to its clients


@dataclass(frozen=True, slots=True)
class CheckSegment:
    """Roll a segment forward to the tip, and keep it if its hash is right. Answered by `SegmentChecked`."""

    peer: str
    segment: SegmentData


Upload: TypeAlias = ServeChunk | ServeParts | ServeManifest | ServeSegment
Job: TypeAlias = Decode | Commit | Appraise | Assemble | CheckSegment
Action: TypeAlias = Dial | Disconnect | Send | Gossip | KeepChunk | Discard | Upload | Job
