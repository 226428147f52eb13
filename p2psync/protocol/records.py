"""Signed records: the parts and the seal of a version, a trainer key's grant, and a node's report.

Also here are the positions that order versions, and the functions that sign records and verify them.
"""

import struct
from enum import IntEnum
from functools import lru_cache
from typing import Annotated, ClassVar, NamedTuple, TypeAlias, TypeVar

import base58
import msgspec
from blake3 import blake3
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.codec.packing import Count, Digest, Packed, check_format, conform, pack, unpack, unpack_untyped
from p2psync.errors import FormatError
from p2psync.protocol.conditions import Vitals
from p2psync.protocol.offers import Offer

FORMAT = 2  # the newest that this release reads
MIN_CHUNK_BYTES = 16 << 10
MAX_CHUNK_BYTES = 1 << 20
MAX_INDEXED_CHUNK_BYTES = MAX_PAYLOAD_BYTES + 64  # one frame, with its header
MAX_CHUNKS = 1 << 22

ATTEMPT_BYTES = 16
MARK_BYTES = 8
CHUNK_ROW = struct.Struct("<III")  # of an indexed part: where a chunk ends in the part, and its first and last segment

Attempt = Annotated[bytes, msgspec.Meta(min_length=ATTEMPT_BYTES, max_length=ATTEMPT_BYTES)]
Mark = Annotated[bytes, msgspec.Meta(max_length=MARK_BYTES)]  # the start of a seal's digest; empty if not known
ChunkIndex = Annotated[int, msgspec.Meta(ge=0, le=MAX_CHUNKS)]
Term: TypeAlias = tuple[int, int]  # a key generation and an epoch, in which one trainer publishes


class Position(NamedTuple):
    """Where a version stands in a swarm's history. Positions are ordered as tuples."""

    generation: Count
    epoch: Count
    version: Count

    @property
    def term(self) -> Term:
        return self.generation, self.epoch


NOTHING = Position(0, 0, 0)  # before every version


class Header(Packed, frozen=True):
    """What all parts and the seal of one attempt at a version share."""

    swarm: Digest
    attempt: Attempt
    position: Position
    parent: Position  # NOTHING for a patch of dense frames only, which needs no old weights
    parent_root: bytes
    model_bytes: Count
    grant: bytes = b""  # of the key that signs; empty in generation 0, where the root key does


class IndexedHeader(Header, frozen=True):
    """The header of an indexed patch, or format 2: several nodes may encode it, and a node may fetch some of it."""

    table: Digest = bytes(32)  # the digest of the version's table


class PartKind(IntEnum):
    """What a part of an indexed patch holds."""

    TABLE = 0
    FRAMES = 1
    HASHES = 2  # of every segment that changed, for the nodes that do not fetch its frame


class Record(Packed, frozen=True):
    """Something signed. Make one with an empty `raw` and pass it to `sign`; read one with an `open_` function."""

    KIND: ClassVar[str]  # signed with the fields, so it never changes
    FORMAT: ClassVar[int] = 1

    raw: bytes  # the signed form, which is what travels; it is not itself one of the signed fields


class VersionRecord(Record, frozen=True):
    """A part or a seal."""

    header: Header

    @property
    def position(self) -> Position:
        return self.header.position

    @property
    def attempt(self) -> bytes:
        return self.header.attempt

    @property
    def is_indexed(self) -> bool:
        return isinstance(self.header, IndexedHeader)


class Part(VersionRecord, frozen=True):
    """Whole frames of a patch body, cut into chunks."""

    KIND: ClassVar[str] = "part"

    index: ChunkIndex
    offset: Count  # in the patch body
    length: Count
    first_chunk: ChunkIndex
    chunk_bytes: Annotated[int, msgspec.Meta(ge=MIN_CHUNK_BYTES, le=MAX_CHUNK_BYTES)]
    digests: bytes  # the hash of each chunk, joined

    def __post_init__(self) -> None:
        chunks = (self.length + self.chunk_bytes - 1) // self.chunk_bytes
        if not chunks or len(self.digests) != 32 * chunks:
            raise ValueError("a part needs one hash for each chunk")

    @property
    def chunks(self) -> range:
        return range(self.first_chunk, self.first_chunk + len(self.digests) // 32)

    def digest_of(self, chunk: int) -> bytes:
        at = 32 * (chunk - self.first_chunk)
        return self.digests[at : at + 32]

    def extent_of(self, chunk: int) -> tuple[int, int]:
        """A chunk's offset in the patch body, and its length."""
        start = (chunk - self.first_chunk) * self.chunk_bytes
        return self.offset + start, min(self.chunk_bytes, self.length - start)


class IndexedPart(Part, frozen=True):
    """A part of an indexed patch. Its chunks differ in length, and each chunk of frames holds whole ones."""

    FORMAT: ClassVar[int] = 2

    header: IndexedHeader
    chunk_bytes: Annotated[int, msgspec.Meta(ge=1, le=MAX_INDEXED_CHUNK_BYTES)]  # of the longest
    kind: PartKind
    rows: bytes  # a `CHUNK_ROW` for each chunk

    def __post_init__(self) -> None:
        chunks = len(self.digests) // 32
        if not chunks or len(self.digests) % 32 or len(self.rows) != CHUNK_ROW.size * chunks:
            raise ValueError("a part needs one hash and one row for each chunk")
        start = 0
        for end, first, last in CHUNK_ROW.iter_unpack(self.rows):
            if not 0 < end - start <= self.chunk_bytes or first > last:
                raise ValueError("a chunk has an impossible extent")
            start = end
        if start != self.length or (self.kind is PartKind.TABLE) != (self.index == 0):
            raise ValueError("a part's chunks must cover it, and the table must come first")

    def extent_of(self, chunk: int) -> tuple[int, int]:
        start = 0 if chunk == self.first_chunk else self._row(chunk - 1)[0]
        return self.offset + start, self._row(chunk)[0] - start

    def span_of(self, chunk: int) -> tuple[int, int]:
        """The segments of a chunk's first and last frame."""
        _, first, last = self._row(chunk)
        return first, last

    def _row(self, chunk: int) -> tuple[int, ...]:
        return CHUNK_ROW.unpack_from(self.rows, CHUNK_ROW.size * (chunk - self.first_chunk))


class Seal(VersionRecord, frozen=True):
    """The record that completes a version. No node switches to a version until its weights hash to this root."""

    KIND: ClassVar[str] = "seal"

    root: Digest
    parts: ChunkIndex
    patch_bytes: Count
    total_bytes: Count  # of this patch and all its ancestors, so two seals give the cost of catching up between them
    changed: Count  # lanes that differ from the parent's
    step: int | None
    parent_digest: bytes = b""

    @property
    def digest(self) -> bytes:
        return blake3(self.raw).digest()

    @property
    def mark(self) -> bytes:
        """Enough of the digest to tell two seals at one position apart."""
        return self.digest[:MARK_BYTES]


class IndexedSeal(Seal, frozen=True):
    """The seal of an indexed patch."""

    FORMAT: ClassVar[int] = 2

    header: IndexedHeader


class Grant(Record, frozen=True):
    """The root key's statement that another key signs the versions of one generation."""

    KIND: ClassVar[str] = "grant"

    swarm: Digest
    generation: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
    key: Digest


class Report(Record, frozen=True):
    """What one node holds, signed with its libp2p identity."""

    KIND: ClassVar[str] = "report"

    swarm: Digest
    key: Digest
    serial: Count  # of one node's reports, the one with the highest wins
    held: Position
    bytes_per_second: Count  # at which patches reach it; 0 if it does not know
    is_relay: bool = False
    serving: Position = NOTHING  # what its engine answers with
    slots: Count = 0  # how many of the trainer's calls it takes at once
    vitals: Vitals = msgspec.field(default_factory=Vitals)
    held_mark: Mark = b""
    serving_mark: Mark = b""
    is_contested: bool = False  # it has lately raised its serial past a report that it did not make in this run
    holds_weights: bool = True  # false for a relay that only introduces, and so never lags
    offer: Offer = msgspec.field(default_factory=Offer)
    share_bytes: Count | None = None  # of the weights that a partial node holds. With `is_relay`, it is an owner


R = TypeVar("R", bound=Record)


class _Envelope(Packed, frozen=True):
    """A record as it travels: its packed fields in `body`, with their signature."""

    format: int
    kind: str
    body: bytes
    signature: bytes


def swarm_id(root_key: bytes) -> bytes:
    return blake3(b"p2psync swarm\0" + root_key).digest()


def public_key_of(key: Ed25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def peer_id_of(public_key: bytes) -> str:
    """libp2p's name for an Ed25519 key: an identity multihash of its protobuf form."""
    return base58.b58encode(bytes.fromhex("002408011220") + public_key).decode()


def public_key_in(peer_id: str) -> bytes:
    """The inverse of `peer_id_of`."""
    return base58.b58decode(peer_id)[-32:]


def hash_chunk(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


def sign(record: R, key: Ed25519PrivateKey) -> R:
    """Return a copy of the record whose `raw` is its signed form."""
    kind = record.KIND
    fields = msgspec.structs.astuple(record)[1:]
    if isinstance(record, Report) and record.share_bytes is None:  # its last fields are left out while they say nothing
        fields = fields[: -2 if record.offer == Offer() else -1]
    body = pack(fields)
    signature = key.sign(_signed_bytes(record.FORMAT, kind, body))
    return msgspec.structs.replace(record, raw=pack(_Envelope(record.FORMAT, kind, body, signature)))


@lru_cache(maxsize=1024)  # each neighbour may pass on the same record
def open_record(raw: bytes, root_key: bytes) -> Part | Seal:
    """Decode a part or a seal, and verify that a trainer of this swarm signed it. Raises `FormatError`."""
    envelope = _open_envelope(raw)
    part, seal = (IndexedPart, IndexedSeal) if envelope.format == IndexedPart.FORMAT else (Part, Seal)
    record: Part | Seal
    record = _decode_body(raw, envelope, part) if envelope.kind == Part.KIND else _decode_body(raw, envelope, seal)
    verify_trainers(record, record.position.generation, record.header.grant, root_key)
    if record.header.swarm != swarm_id(root_key):
        raise FormatError("a record belongs to another swarm")
    if record.header.parent >= record.position:
        raise FormatError("a record does not come after its parent")
    return record


def open_seal(raw: bytes, root_key: bytes) -> Seal:
    record = open_record(raw, root_key)
    if not isinstance(record, Seal):
        raise FormatError("a part stands where a seal should")
    return record


@lru_cache(maxsize=16)
def open_grant(raw: bytes, root_key: bytes) -> Grant:
    envelope = _open_envelope(raw)
    _verify(envelope, root_key)
    grant = _decode_body(raw, envelope, Grant)
    if grant.swarm != swarm_id(root_key):
        raise FormatError("a grant belongs to another swarm")
    return grant


def open_report(raw: bytes, swarm: bytes) -> Report:
    """Decode a report, and verify that the node which it names signed it. Raises `FormatError`."""
    envelope = _open_envelope(raw)
    report = _decode_body(raw, envelope, Report)
    _verify(envelope, report.key)
    if report.swarm != swarm:
        raise FormatError("a report belongs to another swarm")
    return report


def open_fields(raw: bytes, schema: type[R]) -> R:
    """Decode a record without checking its signature. The caller must then verify it."""
    return _decode_body(raw, _open_envelope(raw), schema)


def verify(record: Record, key: bytes) -> None:
    """Raise `FormatError` unless this public key signed the record."""
    _verify(_open_envelope(record.raw), key)


def verify_trainers(record: Record, generation: int, raw_grant: bytes, root_key: bytes) -> None:
    """Raise `FormatError` unless the key of this generation signed the record: the grant's, or else the root key."""
    grant = open_grant(raw_grant, root_key) if raw_grant else None
    verify(record, root_key if grant is None else grant.key)
    if generation != (0 if grant is None else grant.generation):
        raise FormatError("a record is signed with the key of another generation")


def _open_envelope(raw: bytes) -> _Envelope:
    envelope = unpack(raw, _Envelope, "a record")
    check_format(envelope.format, FORMAT, "a record")
    if pack(envelope) != raw:  # or anyone could make a second seal out of one, and pass the two off as a fork
        raise FormatError("a record is not in its shortest form")
    return envelope


def _decode_body(raw: bytes, envelope: _Envelope, schema: type[R]) -> R:
    kind = schema.KIND
    fields = unpack_untyped(envelope.body, "a record")
    check_format(envelope.format, schema.FORMAT, "a record")
    if envelope.kind != kind or not isinstance(fields, list):
        raise FormatError(f"a record is not the {kind} that it should be")
    return conform([raw, *fields], schema, f"a {kind}")


def _verify(envelope: _Envelope, key: bytes) -> None:
    try:
        signed = _signed_bytes(envelope.format, envelope.kind, envelope.body)
        Ed25519PublicKey.from_public_bytes(key).verify(envelope.signature, signed)
    except InvalidSignature:
        raise FormatError("a record has a forged signature") from None


def _signed_bytes(format_: int, kind: str, body: bytes) -> bytes:
    return f"p2psync {kind} {format_}\0".encode() + body


def follows(header: Header, tip: Seal | None) -> bool:
    """Whether this attempt's patch applies to the weights of `tip`, and leads past them."""
    if tip is None:
        return header.parent == NOTHING
    is_child = (header.parent, header.parent_root) == (tip.position, tip.root)
    return header.position > tip.position and (is_child or header.parent == NOTHING)
