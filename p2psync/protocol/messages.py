"""What neighbours send each other. protocol/swarm.md says what each message means."""

from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args

import msgspec

from p2psync.codec.packing import Count, Digest, Packed, conform, pack, unpack_untyped
from p2psync.errors import FormatError
from p2psync.protocol.records import NOTHING, Attempt, ChunkIndex, Position

MAX_CONTROL_BYTES = 1 << 20
MAX_BULK_BYTES = 160 << 20  # the manifest of the largest model; anything else is about 1 MiB
MAX_ITEMS = 1024
NO_ROUTE = 32  # hops to the trainer that stand for none

T = TypeVar("T")
Items: TypeAlias = Annotated[list[T], msgspec.Meta(max_length=MAX_ITEMS)]
Addresses: TypeAlias = Annotated[list[Annotated[str, msgspec.Meta(max_length=400)]], msgspec.Meta(max_length=8)]


class Status(Packed, frozen=True, tag=0):
    head: Position = NOTHING  # the newest seal that the sender has seen
    held: Position = NOTHING  # its verified weights
    log_after: Position = NOTHING  # it has every patch after this position...
    log_through: Position = NOTHING  # ...up to and including this one
    has_origin: bool = False  # it has the manifest of the swarm's first version, and the patches since
    hops: Annotated[int, msgspec.Meta(ge=0, le=NO_ROUTE)] = NO_ROUTE

    def has_patch(self, position: Position) -> bool:
        return self.log_after < position <= self.log_through

    def can_continue(self, position: Position) -> bool:
        return self.log_after <= position < self.log_through


class Peers(Packed, frozen=True, tag=1):
    own: Addresses
    others: Items[tuple[Annotated[str, msgspec.Meta(max_length=64)], Addresses]]


class Records(Packed, frozen=True, tag=2):
    records: Items[bytes]


class GetSeals(Packed, frozen=True, tag=3):
    after: Position


class GetParts(Packed, frozen=True, tag=4):
    attempt: Attempt
    first: ChunkIndex


class Have(Packed, frozen=True, tag=5):
    attempt: Attempt
    first: ChunkIndex
    bitmap: bytes

    @classmethod
    def of(cls, attempt: bytes, chunks: int) -> "Have":
        """`chunks` has a bit for each chunk, and is not zero."""
        first = (chunks & -chunks).bit_length() - 1
        return cls(attempt, first, (chunks >> first).to_bytes((chunks.bit_length() - first + 7) // 8, "little"))

    @property
    def chunks(self) -> int:
        return int.from_bytes(self.bitmap, "little") << self.first


class GetChunks(Packed, frozen=True, tag=6):
    attempt: Attempt
    chunks: Items[ChunkIndex]


class Chunk(Packed, frozen=True, tag=7):
    attempt: Attempt
    index: ChunkIndex
    data: bytes


class NoChunk(Packed, frozen=True, tag=8):
    attempt: Attempt
    index: ChunkIndex


class GetManifest(Packed, frozen=True, tag=9):
    origin: bool


class ManifestData(Packed, frozen=True, tag=10):
    seal: bytes
    manifest: bytes


class GetSegments(Packed, frozen=True, tag=11):
    table: Digest
    segments: Items[Count]


class SegmentData(Packed, frozen=True, tag=12):
    table: Digest
    index: Count
    position: Position  # NOTHING, with no payload, if the sender cannot serve it
    payload: bytes


class Reports(Packed, frozen=True, tag=13):
    reports: Items[bytes]


Message: TypeAlias = (
    Status
    | Peers
    | Records
    | GetSeals
    | GetParts
    | Have
    | GetChunks
    | Chunk
    | NoChunk
    | GetManifest
    | ManifestData
    | GetSegments
    | SegmentData
    | Reports
)

_BY_TAG: dict[int, Any] = {kind.__struct_config__.tag: kind for kind in get_args(Message)}


def encode_message(message: Message) -> bytes:
    return pack(message)


def decode_message(data: bytes) -> Message | None:
    """None for a kind of message that a later release added."""
    fields = unpack_untyped(data, "a message")
    if not isinstance(fields, list) or not fields or not isinstance(fields[0], int):
        raise FormatError("a message does not start with its kind")
    kind = _BY_TAG.get(fields[0])
    return None if kind is None else cast(Message, conform(fields, kind, f"a {kind.__name__} message"))
