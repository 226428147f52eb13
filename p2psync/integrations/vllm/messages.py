"""What `serve` and vLLM's processes tell each other, over sockets in a folder that only their user can enter."""

import hmac
import socket
from collections.abc import Sequence
from typing import Literal, TypeAlias, TypeVar

import msgspec

from p2psync.codec.packing import unpack
from p2psync.errors import EngineError
from p2psync.ipc.framing import MessageReader, attachment, framed
from p2psync.protocol.records import Position
from p2psync.store.memory.changeset import Slot
from p2psync.system.files import RawFile

T = TypeVar("T")

# What a worker does with an offer: compare its dtypes with its own, find where it lies in its parameters, or write it.
Action: TypeAlias = Literal["check", "place", "sparse", "dense"]


class Describe(msgspec.Struct, frozen=True, tag=True):
    pass


class Pause(msgspec.Struct, frozen=True, tag=True):
    pass


class WriteWeights(msgspec.Struct, frozen=True, tag=True):
    """Each worker asks the lender for an `Offer`, and answers with an `Outcome`."""


class LoadAdapter(msgspec.Struct, frozen=True, tag=True):
    path: str


class Resume(msgspec.Struct, frozen=True, tag=True):
    position: Position


class Generate(msgspec.Struct, frozen=True, tag=True):
    request: bytes  # as it travels in the swarm


class Probe(msgspec.Struct, frozen=True, tag=True):
    """For the proof, before vLLM's port is open. The answer is a list of logprobs."""

    tokens: list[int]


ControlRequest: TypeAlias = Describe | Pause | WriteWeights | LoadAdapter | Resume | Generate | Probe


class ControlEnvelope(msgspec.Struct, frozen=True):
    secret: str
    order: ControlRequest

    def check(self, secret: str) -> None:
        if not hmac.compare_digest(self.secret.encode(), secret.encode()):
            raise EngineError("the secret is not that of this run of 'p2psync serve'")


class VllmSettings(msgspec.Struct, frozen=True):
    """How vLLM has set itself up, from flags, a config file and its defaults."""

    workers: int
    replicas: int
    hosts: int
    api_servers: int
    dtype: str  # as torch names it
    adapter_dtype: str | None
    quantization: str | None
    logprobs_mode: str
    has_outside_cache: bool = False
    model: str = ""  # the path that it has loaded
    load_format: str = "auto"
    refused_flags: tuple[str, ...] = ()  # those of `command.REFUSED_FLAGS` that are on
    requantises_fp8: bool = False
    host: str | None = None  # None for a Unix socket
    has_key: bool = False
    vocabulary: int = 0
    context: int = 0


class Offer(msgspec.Struct, frozen=True):
    """It comes with the node's memory, then a file for each of `changes`."""

    table: bytes
    names: dict[str, str]  # from those in the checkpoint that vLLM started with, to those of the table's tensors
    changes: list[list[tuple[int, Slot]]] | None  # since the last offer; None if they are not known
    action: Action


class Outcome(msgspec.Struct, frozen=True):
    why_dense: str | None = None  # after "place", if it found no places
    error: str | None = None
    rounded: dict[str, str] = {}  # after "check": what it holds rounded and may, with the dtype


def send(line: socket.socket, message: object, files: Sequence[RawFile] = ()) -> None:
    data = memoryview(framed(message))
    if rest := data[line.sendmsg([data], attachment(files)) :]:
        line.sendall(rest)


def receive(line: socket.socket, schema: type[T]) -> tuple[T, list[RawFile]]:
    inbox = MessageReader()
    while inbox.needs:
        inbox.add(*line.recvmsg(inbox.needs, MessageReader.ANCILLARY_BYTES)[:2])
    return unpack(inbox.body, schema, "a message between p2psync and vLLM"), inbox.files
