"""What a client may ask of the node in its home, and the replies. Each request has a Unix connection of its own.

With `tag=True`, a class's name travels as its tag, so renaming the class changes the format of the socket.
"""

from typing import Literal, TypeAlias

from p2psync.codec.packing import Packed
from p2psync.ipc.status import Failure
from p2psync.protocol.records import Position

IPC_FORMAT = 1
Purpose: TypeAlias = Literal["read", "apply", "publish", "publish_if_changed"]


class GetStatus(Packed, frozen=True, tag=True):
    """Answered at once, or if the status still has this serial, when it changes or after a short wait."""

    unless_serial: int = -1


class Borrow(Packed, frozen=True, tag=True):
    """Answered by a `Loan`. No commit happens until the connection closes."""

    memory: bytes  # the name of the memory that the client has mapped
    root: bytes  # what its model holds
    purpose: Purpose  # to publish, there need be no version yet, and a `Submit` may follow


class Submit(Packed, frozen=True, tag=True):
    """Comes with the file of its changes, which start from the loan's root. Answered by the new position."""

    table: bytes  # compressed; empty for the loan's
    slots: bytes  # from `ChangeSet.encode_slots`
    step: int | None
    codec: Literal["auto", "small", "fast"]


class NeedRoom(Packed, frozen=True, tag=True):
    """Before a `Submit`, any number of times. Answered once there is room, or by a refusal of the version.

    It comes with the file of the changes, if those are to grow on disk.
    """

    model_bytes: int  # as far as the client has seen
    spill_bytes: int


class Casting(Packed, frozen=True):
    """The `dtype` and `keep_dtype` of whoever started a trainer's node. They hold for checkpoints handed to it."""

    dtype: str | None = None
    keep_dtype: tuple[str, ...] = ()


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


class MakeCall(Packed, frozen=True, tag=True):
    """Answered by the node's payload, which is empty if the call was lost. Closing the connection hangs up."""

    node: str
    payload: bytes


class TakeCall(Packed, frozen=True, tag=True):
    """Answered by the payload of the trainer's next call, which a `CallResult` must follow."""


class CallResult(Packed, frozen=True, tag=True):
    """Follows a `TakeCall` on its connection, with the engine's answer for the trainer. Answered by None."""

    payload: bytes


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
    | MakeCall
    | TakeCall
)


class Loan(Packed, frozen=True):
    """Comes with the memory, unless the client has it, and then the file of each set of changes."""

    position: Position
    root: bytes
    memory: bytes
    table: bytes  # compressed; empty if the client has this memory
    checksums: bytes  # a uint64 for each entry of the table
    changes: list[bytes] | None  # the slots of each, from the client's root on, if they are still kept


class NodeReply(Packed, frozen=True):
    """Wraps every answer of the node: the error for the client to raise, or else the value."""

    failure: Failure | None
    value: object = None
