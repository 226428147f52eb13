"""How a client talks to the node in its home: one Unix connection for each request, with descriptors attached."""

import os
import socket
import stat
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec
from blake3 import blake3

from p2psync import errors
from p2psync.codec.packing import Packed
from p2psync.protocol.records import Position
from p2psync.store.changeset import Slot
from p2psync.store.files import RawFile
from p2psync.store.home import Home

FORMAT = 1
LENGTH = struct.Struct("<I")
MAX_DESCRIPTORS = 32

_MAX_SOCKET_PATH = 100  # macOS allows 104 bytes, Linux 108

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
    slots: list[tuple[int, Slot]]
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
    casting: Casting


class GetCasting(Packed, frozen=True, tag=True):
    """Answered by a `Casting`."""


class GetOptions(Packed, frozen=True, tag=True):
    """Answered by the `NodeOptions` that the node runs with."""


class Suspect(Packed, frozen=True, tag=True):
    """The node's memory failed a checksum, so the node should check it against the hashes."""


class Flush(Packed, frozen=True, tag=True):
    """Answered once the version that is being published is sealed, or has failed."""


class Attend(Packed, frozen=True, tag=True):
    """The connection stays open, for a `Serves` at each change."""

    is_engine: bool
    slots: int


class Serves(Packed, frozen=True, tag=True):
    position: Position
    failure: str = ""  # why the engine serves nothing, if it is not just loading


class MakeCall(Packed, frozen=True, tag=True):
    """Answered by the node's payload, which is empty if the call was lost. Closing the connection hangs up."""

    node: str
    payload: bytes


class TakeCall(Packed, frozen=True, tag=True):
    """Answered by the payload of the trainer's next call, which a `CallResult` must follow."""


class CallResult(Packed, frozen=True, tag=True):
    payload: bytes


Request: TypeAlias = (
    GetStatus | GetOptions | GetCasting | SetCasting | Borrow | Suspect | Flush | Attend | MakeCall | TakeCall
)


class Loan(Packed, frozen=True):
    """Comes with the memory, unless the client has it, and then the file of each set of changes."""

    position: Position
    root: bytes
    memory: bytes
    table: bytes  # compressed; empty if the client has this memory
    checksums: list[int]
    changes: list[list[tuple[int, Slot]]] | None  # from the client's root on, if they are still kept


class Failure(msgspec.Struct, frozen=True):
    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, errors.Error):
            public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
            return cls(public.__name__, str(error))
        if isinstance(error, OSError):
            return cls("NodeError", f"the node cannot use {error.filename or 'its home'}: {error.strerror}")
        return cls("NodeError", f"the node failed: {error!r}")

    @property
    def bars_the_trainer(self) -> bool:
        return self.kind in (errors.ForkError.__name__, errors.ReplacedError.__name__, errors.NetworkError.__name__)

    def as_error(self) -> errors.Error:
        error: errors.Error = getattr(errors, self.kind, errors.NodeError)(self.message)
        return error


class SpreadInfo(msgspec.Struct, frozen=True):
    nodes: int
    reached: int
    half_s: float | None
    all_s: float | None


class PatchInfo(msgspec.Struct, frozen=True):
    version: int
    step: int | None
    changed: int
    values: int
    patch_bytes: int
    dense_bytes: int
    spread: SpreadInfo | None

    @property
    def share_changed(self) -> float:
        return self.changed / (self.values or 1)


class PeerInfo(msgspec.Struct, frozen=True):
    id: str
    address: str | None
    version: int
    connections: int
    rtt_ms: float


class NodeInfo(msgspec.Struct, frozen=True, gc=False):
    id: str
    name: str
    relay: bool
    version: int
    serving: int
    lag: int
    slots: int
    heard_s: float
    bytes_per_s: int
    up_bytes_per_s: int
    down_bytes_per_s: int
    reason: str | None
    explanation: str | None


class MirrorInfo(msgspec.Struct, frozen=True):
    location: str
    version: int
    bytes_sent: int
    bytes_received: int
    problem: str | None


class Status(msgspec.Struct, frozen=True):
    """docs/monitoring.md describes the fields."""

    format: int
    serial: int
    role: str
    swarm: str
    id: str
    name: str
    pid: int
    ready: bool
    version: int
    position: Position | None
    root: str | None
    is_superseded: bool
    skipped: tuple[int, int] | None
    head: int
    lag: int
    serving: int
    fork: int | None
    secret_generation: int
    reserved: int
    patch: PatchInfo | None
    patches: list[PatchInfo]
    codec: str | None
    addresses: list[str]
    metrics: str | None
    peers: list[PeerInfo]
    dialling: int
    nodes: list[NodeInfo]
    silent_nodes: list[NodeInfo]
    segments: int
    segments_missing: int
    patch_bytes_wanted: int
    patch_bytes_here: int
    disk_bytes: int
    kept_versions: int
    oldest_kept: int | None
    bytes_sent: int
    bytes_received: int
    up_bytes_per_s: int
    down_bytes_per_s: int
    uplink_bytes_per_s: int
    counters: dict[str, int]
    reason: str | None
    explanation: str | None
    problem: str | None
    failure: Failure | None
    mirror: MirrorInfo | None = None
    is_revoked: bool = False

    def raise_if_useless(self) -> None:
        """For a node with no goal. One that only lacks room for a patch still serves, and may catch up later."""
        if self.failure is not None and not (self.version and self.failure.kind == errors.NoRoomError.__name__):
            raise self.failure.as_error()

    def holds(self, version: int) -> bool:
        """Whether it has the swarm's weights of that number, or later ones.

        A number may come again in a later term, so weights that the new trainer has not built on do not count. From a
        known fork on, a number names two sets of weights, and neither counts.
        """
        is_ambiguous = self.fork is not None and version >= self.fork
        return self.version >= version and not self.is_superseded and not is_ambiguous


class Reply(Packed, frozen=True):
    failure: Failure | None
    value: object = None


def framed(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)  # many times faster than `pack`, which tells in a large swarm's status
    return LENGTH.pack(len(data)) + data


def attachment(files: Sequence[RawFile]) -> list[tuple[int, int, bytes]]:
    descriptors = struct.pack(f"{len(files)}i", *(file.descriptor for file in files))
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)] if files else []


class Inbox:
    """Collects one framed message, and the files that came with it."""

    ANCILLARY_BYTES = socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)

    def __init__(self) -> None:
        self.files: list[RawFile] = []
        self._data = bytearray()

    @property
    def needs(self) -> int:
        length: int = LENGTH.unpack_from(self._data)[0] if len(self._data) >= LENGTH.size else 0
        return min(LENGTH.size + length - len(self._data), 1 << 20)

    @property
    def body(self) -> bytes:
        return bytes(self._data[LENGTH.size :])

    def add(self, data: bytes, ancillary: list[tuple[int, int, bytes]]) -> None:
        for _, _, descriptors in ancillary:
            for (descriptor,) in struct.iter_unpack("i", descriptors):
                os.set_inheritable(descriptor, False)
                self.files.append(RawFile(descriptor))
        if not data:
            raise EOFError
        self._data += data


def socket_path(home: Home) -> Path:
    """In a folder that only this user can enter: inside the home, unless that path is too long for a socket."""
    path = home / "run" / "node.sock"
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        # Not $TMPDIR: every process of this user must arrive at the same place.
        path = Path(f"/tmp/p2psync-{os.getuid()}", blake3(os.fsencode(home.path)).hexdigest(12))
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        found = path.parent.lstat()
    except OSError as error:
        raise errors.HomeError(f"{path.parent} cannot be used: {error.strerror}") from error
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise errors.HomeError(f"{path.parent} is not a folder of this user's")
    if found.st_mode & 0o077:
        path.parent.chmod(0o700)
    return path
