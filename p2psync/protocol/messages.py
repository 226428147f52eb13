"""What neighbours send each other. protocol/swarm.md says what each message means."""

from typing import Annotated, Any, Literal, TypeAlias, TypeVar, cast, get_args

import msgspec

from p2psync.codec.limits import MAX_SEGMENTS
from p2psync.codec.packing import Count, Digest, Packed, conform, pack
from p2psync.errors import FormatError
from p2psync.protocol.parts import PartPlan
from p2psync.protocol.records import NOTHING, Attempt, ChunkIndex, Mark, Part, Position
from p2psync.protocol.untrusted import MAX_ITEMS as MAX_ITEMS
from p2psync.protocol.untrusted import unpack_small

MAX_CONTROL_BYTES = 1 << 20
MAX_BULK_BYTES = 2 << 20  # a piece is about 1 MiB
MAX_MANIFEST_BYTES = 160 << 20  # of the largest model, and only from a peer that was asked for it
MAX_BITMAP_BYTES = 4096
MAX_REPORT_BYTES = 512
MAX_SEAL_BYTES = 4096
MAX_ADDRESSES = 8  # in one list
MAX_CALL_RECORD_BYTES = 68 << 10
NO_ROUTE = 32  # hops to the trainer that stand for none
NO_WEIGHTS_HOPS = 16  # the fewest that a relay without weights claims, so that any other route is shorter
SITE_NAME_LENGTH = 8
MAX_REASON_LENGTH = 1000
# The share names of a trainer's own nodes. A partial worker's is a hash of its globs, and a whole node has none.
OWNER = "owner"
SIGNER = "signer"

_PARTS_PER_MESSAGE = 256

T = TypeVar("T")
Items: TypeAlias = Annotated[list[T], msgspec.Meta(max_length=MAX_ITEMS)]
AddressText: TypeAlias = Annotated[str, msgspec.Meta(max_length=400)]
Addresses: TypeAlias = Annotated[list[AddressText], msgspec.Meta(max_length=MAX_ADDRESSES)]
PeerId: TypeAlias = Annotated[str, msgspec.Meta(max_length=64)]
SiteName: TypeAlias = Annotated[str, msgspec.Meta(max_length=SITE_NAME_LENGTH)]
ShareName: TypeAlias = Annotated[str, msgspec.Meta(max_length=8)]
Bitmap: TypeAlias = Annotated[bytes, msgspec.Meta(max_length=MAX_SEGMENTS // 8)]
Port: TypeAlias = Annotated[int, msgspec.Meta(ge=1024, le=65535)]


Key: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=16, max_length=32)]  # an attempt, or a table's digest
Piece: TypeAlias = tuple[bytes, int]  # a key and an index: a chunk of that attempt, or a segment of that table


def is_table(key: bytes) -> bool:
    """Whether a key names the segments of a table, and not the chunks of an attempt."""
    return len(key) == 32


class Status(Packed, frozen=True, tag=0):
    """The sender's state. It is sent on connecting, on a change, and each second."""

    head: Position = NOTHING  # the newest seal that the sender has seen
    held: Position = NOTHING  # its verified weights
    tip: Position = NOTHING  # the same, or later weights of which it has only some segments
    log_after: Position = NOTHING  # it has every patch after this position...
    log_through: Position = NOTHING  # ...up to and including this one
    has_origin: bool = False  # it has the manifest of the swarm's first version, and the patches since
    hops: Annotated[int, msgspec.Meta(ge=0, le=NO_ROUTE)] = NO_ROUTE
    takes_pushes: bool = False  # it wants the next version's patch, and need not be asked
    seeding: Position = NOTHING  # it is still pushing the first copies of this version and any later one
    uplink: Count = 0  # bytes a second; 0 if it does not know
    neighbours: Count = 0
    head_mark: Mark = b""  # tells two seals at one position apart
    is_forked: bool = False
    holdings_mark: Mark = b""  # of its `Holdings`, if it is partial. It then has only the pieces that it announces
    is_owner: bool = False
    reaches_all: bool = False  # every segment can be had by way of it

    @property
    def is_partial(self) -> bool:
        return bool(self.holdings_mark)

    def is_seeding(self, position: Position) -> bool:
        """Whether the sender is still pushing the first copies of the version at this position."""
        return NOTHING < self.seeding <= position

    def has_patch(self, position: Position) -> bool:
        """Whether the sender can serve the whole patch that leads to this position."""
        return self.log_after < position <= self.log_through and not self.holdings_mark

    def can_continue(self, position: Position) -> bool:
        """Whether the sender has logged the patch that leads on from this position, or its share of that."""
        return self.log_after <= position < self.log_through


class PeerRecord(Packed, frozen=True):
    """Another node that the receiver could dial. The specification calls it a lead."""

    peer: PeerId
    addresses: Addresses
    age: Count | None  # seconds since it was known to accept connections; None if nobody has dialled it yet
    uplink: Count = 0
    reach: Count = 0  # a `Reach`, of which a later release may know more
    site: SiteName = ""
    can_introduce: bool = False  # the sender would answer an `Introduce` for it
    share_name: ShareName = ""


class Peers(Packed, frozen=True, tag=1):
    """The sender's own addresses, and those of some other nodes."""

    own: Addresses
    others: Items[PeerRecord]
    is_reachable: bool = False  # somebody has dialled the sender
    is_parting: bool = False  # the sender has too many neighbours, and is about to hang up
    local: Addresses = msgspec.field(default_factory=list)  # of its interfaces, which may be private


class Records(Packed, frozen=True, tag=2):
    """Signed parts and seals, in their raw form."""

    records: Items[bytes]


class GetSeals(Packed, frozen=True, tag=3):
    """Asks for the logged seals after a position."""

    after: Position


class GetParts(Packed, frozen=True, tag=4):
    """Asks for an attempt's parts from an index on, and for a `Have` if its patch is still in transit."""

    attempt: Attempt
    first: ChunkIndex


class Have(Packed, frozen=True, tag=5):
    """Announces pieces: the sender can serve piece `first + i` if bit `i` of the bitmap is set."""

    key: Key
    first: ChunkIndex
    bitmap: Annotated[bytes, msgspec.Meta(max_length=MAX_BITMAP_BYTES)]

    @classmethod
    def of(cls, key: bytes, pieces: int) -> "Have":
        """The announcement of a set of pieces, which has a bit for each and is not empty."""
        first = (pieces & -pieces).bit_length() - 1
        length = (pieces.bit_length() - first + 7) // 8
        return cls(key, first, (pieces >> first).to_bytes(length, "little"))

    @property
    def pieces(self) -> int:
        """The set of pieces that it claims. Use it only once `first` is known to be in range."""
        return int.from_bytes(self.bitmap, "little") << self.first

    def among(self, known: int) -> int:
        """The pieces of `known` that it claims. However large `first` is, this makes no number larger than `known`."""
        return (int.from_bytes(self.bitmap, "little") & known >> self.first) << self.first

    def goes_beyond(self, known: int) -> bool:
        """Whether it claims a piece that is not in `known`."""
        return bool(int.from_bytes(self.bitmap, "little") & ~(known >> self.first))


class Get(Packed, frozen=True, tag=6):
    """Asks for pieces. With no index, it asks a node that is fetching that table's segments for a `Have`."""

    key: Key
    indexes: Items[ChunkIndex]
    lacking: ChunkIndex  # how many of this key's pieces the sender has yet to get
    holders: ChunkIndex = 1  # how many of its neighbours have the rarest of these
    is_errand: bool = False  # no neighbour offers some of these, so the receiver should fetch any that it lacks


class Chunk(Packed, frozen=True, tag=7):
    """One chunk of a patch."""

    attempt: Attempt
    index: ChunkIndex
    data: bytes

    @property
    def key(self) -> bytes:
        return self.attempt


class Refusal(Packed, frozen=True, tag=8):
    """Says that a requested piece will not come."""

    key: Key
    index: ChunkIndex
    # lost: it was sent, and no `Got` came. early: it is an errand's, and its owner has yet to push its first copy.
    reason: Literal["missing", "busy", "lost", "early"] = "missing"


class GetManifest(Packed, frozen=True, tag=9):
    """Asks for the manifest of the receiver's held version, or of the origin."""

    origin: bool
    pin_after: Position | None = None  # the sender is too slow for a moving head, and wants a version past this


class ManifestData(Packed, frozen=True, tag=10):
    """Answers a `GetManifest`."""

    seal: Annotated[bytes, msgspec.Meta(max_length=MAX_SEAL_BYTES)]
    manifest: bytes


class Got(Packed, frozen=True, tag=11):
    """The receipt for a `Chunk` or a `SegmentData`, whether the data was good or not."""

    key: Key
    index: ChunkIndex


class SegmentData(Packed, frozen=True, tag=12):
    """One segment as it is at `position`, as a dense payload."""

    table: Digest
    index: ChunkIndex
    position: Position  # NOTHING, with no payload, if the sender cannot serve it
    payload: bytes

    @property
    def key(self) -> bytes:
        return self.table


class Reports(Packed, frozen=True, tag=13):
    """Signed reports, on their way toward the trainer."""

    reports: Items[Annotated[bytes, msgspec.Meta(max_length=MAX_REPORT_BYTES)]]


class Pushing(Packed, frozen=True, tag=14):
    """A promise to send these chunks without being asked, from the trainer or one of its neighbours."""

    attempt: Attempt
    indexes: Items[ChunkIndex]
    is_only_copy: bool = False  # the trainer sends them to nobody else, so the receiver should pass them on


class Ping(Packed, frozen=True, tag=15):
    """Asks for a `Pong` at once."""

    clock: Count  # microseconds from any start


class Pong(Packed, frozen=True, tag=16):
    """Answers a `Ping`, with that ping's clock and the sender's own."""

    echo: Count
    clock: Count


class Widen(Packed, frozen=True, tag=17):
    """Asks the node that dialled to dial again, until the two nodes have this many connections."""

    connections: Count


class CallData(Packed, frozen=True, tag=18):
    """A signed `Call`, on its way to the node that it names."""

    record: Annotated[bytes, msgspec.Meta(max_length=MAX_CALL_RECORD_BYTES)]


class AnswerData(Packed, frozen=True, tag=19):
    """A signed `Answer`, on its way back to the trainer."""

    record: Annotated[bytes, msgspec.Meta(max_length=MAX_CALL_RECORD_BYTES)]


class Outdated(Packed, frozen=True, tag=20):
    """The answer to a report that was dropped for this one, which has the same key and a higher serial."""

    report: Annotated[bytes, msgspec.Meta(max_length=MAX_REPORT_BYTES)]


class Profile(Packed, frozen=True, tag=21):
    """What seldom changes about the sender. It is sent on connecting, on a change, and again from time to time."""

    reach: Count = 0  # a `Reach`
    punches: bool = False  # it may be introduced
    holds_weights: bool = True
    site: SiteName = ""
    imports: bool = False  # it has a neighbour outside its site to fetch pieces from
    is_near: bool = False  # it takes the receiver to be in its site
    share_name: ShareName = ""  # the same at nodes that hold the same part


class Introduce(Packed, frozen=True, tag=22):
    """Asks to be introduced to one of the receiver's neighbours."""

    peer: PeerId


class Introduction(Packed, frozen=True, tag=23):
    """Says that this peer is about to punch a hole to the receiver, which should do the same."""

    peer: PeerId
    address: AddressText  # at which the sender sees that peer
    own_address: AddressText  # and the receiver, which tells it from which port to dial


class NoIntroduction(Packed, frozen=True, tag=24):
    """Says that the receiver cannot be introduced to this peer."""

    peer: PeerId
    needs_other_ip_version: bool = False  # one of them is connected to the sender by IPv4, and the other by IPv6


class PunchMore(Packed, frozen=True, tag=25):
    """Says that the sender, whose NAT keeps ports, is punching further connections from these."""

    address: AddressText  # of the receiver, as one of their connections has it
    ports: Annotated[list[Port], msgspec.Meta(max_length=16)]


class Holdings(Packed, frozen=True, tag=26):
    """Which segments of its tip's table a partial node holds."""

    table: Annotated[bytes, msgspec.Meta(max_length=32)] = b""  # empty if it has no version
    wanted: Bitmap = b""  # its share
    offered: Bitmap = b""  # those that it can serve


class GetHoldings(Packed, frozen=True, tag=27):
    """Asks for the `Holdings` that the receiver's status names."""


class Poll(Packed, frozen=True, tag=28):
    """The signer asks an owner how far it has come with an attempt. With a seal, it asks it to prepare that."""

    attempt: Attempt
    seal: Annotated[bytes, msgspec.Meta(max_length=MAX_SEAL_BYTES)] = b""


class Encoded(Packed, frozen=True, tag=29):
    """An owner has a part for the signer to sign, or with no plan has no more."""

    attempt: Attempt
    number: Count  # of this owner's parts before it
    plan: PartPlan | None
    hashes: bytes = b""  # a row of the hash list for each of its frames
    changed: Count = 0  # with no plan: the lanes that all its frames change


class Signed(Packed, frozen=True, tag=30):
    """Answers an `Encoded` that has a plan."""

    number: Count
    part: bytes


class Prepared(Packed, frozen=True, tag=31):
    """An owner has its share of the attempt on disk, where a restart finds it."""

    attempt: Attempt


class Abort(Packed, frozen=True, tag=32):
    """The signer or an owner has given an attempt up, and it will never be sealed."""

    attempt: Attempt
    reason: Annotated[str, msgspec.Meta(max_length=MAX_REASON_LENGTH)]


SigningMessage: TypeAlias = Poll | Encoded | Signed | Prepared | Abort
Message: TypeAlias = (
    Status
    | Peers
    | Records
    | GetSeals
    | GetParts
    | Have
    | Get
    | Chunk
    | Refusal
    | GetManifest
    | ManifestData
    | Got
    | SegmentData
    | Reports
    | Pushing
    | Ping
    | Pong
    | Widen
    | CallData
    | AnswerData
    | Outdated
    | Profile
    | Introduce
    | Introduction
    | NoIntroduction
    | PunchMore
    | Holdings
    | GetHoldings
    | SigningMessage
)

_BY_TAG: dict[int, Any] = {kind.__struct_config__.tag: kind for kind in get_args(Message)}


def encode_message(message: Message) -> bytes:
    return pack(message)


def decode_message(data: bytes) -> Message | None:
    """Decode a peer's message, or raise `FormatError`. Returns None for a kind that a later release added."""
    fields = unpack_small(data, "a message")
    if not isinstance(fields, list) or not fields or not isinstance(fields[0], int):
        raise FormatError("a message does not start with its kind")
    kind = _BY_TAG.get(fields[0])
    if kind is None:
        return None
    return cast(Message, conform(fields, kind, f"a {kind.__name__} message"))


def in_messages(parts: list[Part]) -> list[Records]:
    """Put parts into as many messages as they need."""
    starts = range(0, len(parts), _PARTS_PER_MESSAGE)
    return [Records([part.raw for part in parts[at : at + _PARTS_PER_MESSAGE]]) for at in starts]
