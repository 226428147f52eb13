"""What a client may ask of the node in its home, and the replies. Each request has a Unix connection of its own.

With `tag=True`, a class's name travels as its tag, so renaming the class changes the format of the socket.
"""

from typing import Literal, TypeAlias

import msgspec

from p2psync.codec.packing import Packed
from p2psync.codec.shares import Share
from p2psync.ipc.status import Failure
from p2psync.protocol.offers import Offer
from p2psync.protocol.records import IndexedHeader, Position

IPC_FORMAT = 1
# "compare" is for an owner's ranks, and lends its tip even if that lacks segments.
Purpose: TypeAlias = Literal["read", "apply", "publish", "publish_if_changed", "compare"]


class GetStatus(Packed, frozen=True, tag=True):
    """Answered at once, or if the status still has this serial, when it changes or after a short wait."""

    unless_serial: int = -1


class Borrow(Packed, frozen=True, tag=True):
    """Answered by a `Loan`. No commit happens until the connection closes."""

    memory: bytes  # the name of the memory that the client has mapped
    root: bytes  # what its model holds
    purpose: Purpose  # to publish, there need be no version yet, and a `Submit` may follow


class EncodingOrder(Packed, frozen=True):
    """What a signer has the first rank pass on to the owners."""

    header: IndexedHeader
    swarm_bytes_per_second: int | None
    owners: int


class Submit(Packed, frozen=True, tag=True):
    """Comes with the file of its changes, which start from the loan's root. Answered by the new position."""

    table: bytes  # compressed; empty for the loan's
    slots: bytes  # from `ChangeSet.encode_slots`
    step: int | None
    codec: Literal["auto", "small", "fast"]
    order: EncodingOrder | None = None  # for an owner


class NeedRoom(Packed, frozen=True, tag=True):
    """Before a `Submit`, any number of times. Answered once there is room, or by a refusal of the version.

    It comes with the file of the changes, if those are to grow on disk.
    """

    model_bytes: int  # as far as the client has seen
    spill_bytes: int


class Casting(Packed, frozen=True):
    """The form of the weights that whoever started a trainer's node chose. It holds for checkpoints handed to it."""

    dtype: str | None = None
    keep_dtype: tuple[str, ...] = ()
    quantize: str | None = None


class SetCasting(Packed, frozen=True, tag=True):
    """Gives a trainer's node the `Casting` to keep for `GetCasting`. Answered by None."""

    casting: Casting


class GetCasting(Packed, frozen=True, tag=True):
    """Answered by a `Casting`."""


class GetOptions(Packed, frozen=True, tag=True):
    """Answered by the `NodeOptions` that the node runs with."""


class GetSigningKey(Packed, frozen=True, tag=True):
    """Answered by the public half of the key that the node signs with, which is empty for a worker or a relay."""


class Suspect(Packed, frozen=True, tag=True):
    """The node's memory failed a checksum, so the node should check it against the hashes."""


class Flush(Packed, frozen=True, tag=True):
    """Answered once the version that is being published is sealed, or has failed."""


class Attend(Packed, frozen=True, tag=True):
    """The connection stays open, for a `Serves` at each change."""

    is_engine: bool
    slots: int


class Serves(Packed, frozen=True, tag=True):
    """Follows an `Attend` on its connection, and says which version the client now serves. Answered by None."""

    position: Position
    failure: str = ""  # why the engine serves nothing, if it is not just loading
    offer: Offer = msgspec.field(default_factory=Offer)


class Schedule(Packed, frozen=True, tag=True):
    """Turns the connection into a line to a trainer's scheduler, for the messages of `jobs`. It has no `NodeReply`."""


class GetSideFiles(Packed, frozen=True, tag=True):
    """Answered by a trainer's `SideFiles`."""

    known: bytes  # the digest in the last answer


class SideFiles(Packed, frozen=True):
    """The config and the tokenizer of a trainer's version."""

    version: int  # or 0
    digest: bytes
    files: dict[str, bytes] | None  # unless the client knows them


class TakeCall(Packed, frozen=True, tag=True):
    """Answered by the payload of the trainer's next call, which a `CallResult` must follow."""


class CallResult(Packed, frozen=True, tag=True):
    """Follows a `TakeCall` on its connection, with the engine's answer for the trainer. Answered by None."""

    payload: bytes


class Sign(Packed, frozen=True, tag=True):
    """Asks a signer for its turn to publish. Answered by the seal that it holds, or by no bytes.

    An `Announce` may follow on the same connection.
    """


class Announce(Packed, frozen=True, tag=True):
    """Has the signer reserve the next version. Answered by an `EncodingOrder`, which a `Confirm` must follow."""

    table: bytes  # compressed; empty for that of the version before
    step: int | None
    owners: tuple[str, ...]  # by peer id


class Confirm(Packed, frozen=True, tag=True):
    """Says that every owner has its changes. Answered by None."""


class GetSignerInfo(Packed, frozen=True, tag=True):
    """Answered by a `SignerInfo`."""

    with_manifest: bool


class SignerInfo(Packed, frozen=True):
    """What owners need of their signer."""

    addresses: list[str]  # of its interfaces, whatever it announces
    seal: bytes  # empty if it holds no version
    manifest: bytes


class Align(Packed, frozen=True, tag=True):
    """Moves an owner to its signer's version. Answered by False if it needs the manifest for that, and lacks it."""

    seal: bytes
    manifest: bytes


class Own(Packed, frozen=True, tag=True):
    """Gives an owner its share. Answered by None, and its status then says what it still has to fetch."""

    share: Share


NodeRequest: TypeAlias = (
    GetStatus
    | GetOptions
    | GetSigningKey
    | GetCasting
    | SetCasting
    | Borrow
    | Suspect
    | Flush
    | Attend
    | Schedule
    | GetSideFiles
    | TakeCall
    | Sign
    | GetSignerInfo
    | Align
    | Own
)


class Loan(Packed, frozen=True):
    """Comes with the memory, unless the client has it, and then the file of each set of changes."""

    position: Position
    root: bytes
    memory: bytes
    table: bytes  # compressed; empty if the client has this memory
    checksums: bytes  # a uint64 for each entry of the table
    changes: list[bytes] | None  # the slots of each, from the client's root on, if they are still kept
    present: bytes = b""  # from an owner, the bitmap of the segments that it has


class NodeReply(Packed, frozen=True):
    """Wraps every answer of the node: the error for the client to raise, or else the value."""

    failure: Failure | None
    value: object = None
