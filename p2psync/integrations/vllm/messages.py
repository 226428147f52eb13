"""What `serve` and vLLM's processes tell each other, over sockets in a folder that only their user can enter."""

import hmac
import socket
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import msgspec

from p2psync.codec.packing import unpack
from p2psync.errors import EngineError
from p2psync.node import ipc
from p2psync.protocol.records import Position
from p2psync.store.changeset import Slot
from p2psync.store.files import RawFile

T = TypeVar("T")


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


Order: TypeAlias = Describe | Pause | WriteWeights | LoadAdapter | Resume | Generate


class Envelope(msgspec.Struct, frozen=True):
    secret: str
    order: Order

    def check(self, secret: str) -> None:
        if not hmac.compare_digest(self.secret.encode(), secret.encode()):
            raise EngineError("the secret is not that of this run of 'p2psync serve'")


class Description(msgspec.Struct, frozen=True):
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


class Offer(msgspec.Struct, frozen=True):
    """It comes with the node's memory, then a file for each of `changes`."""

    table: bytes
    names: dict[str, str]  # from those in the checkpoint that vLLM started with, to those of the table's tensors
    changes: list[list[tuple[int, Slot]]] | None  # since the last offer; None if they are not known
    is_full: bool  # nothing that the worker holds is to be trusted


class Outcome(msgspec.Struct, frozen=True):
    why_dense: str | None = None  # if all its updates will be
    error: str | None = None


def send(line: socket.socket, message: object, files: Sequence[RawFile] = ()) -> None:
    data = memoryview(ipc.framed(message))
    if rest := data[line.sendmsg([data], ipc.attachment(files)) :]:
        line.sendall(rest)


def receive(line: socket.socket, schema: type[T]) -> tuple[T, list[RawFile]]:
    inbox = ipc.Inbox()
    while inbox.needs:
        inbox.add(*line.recvmsg(inbox.needs, ipc.Inbox.ANCILLARY_BYTES)[:2])
    return unpack(inbox.body, schema, "a message between p2psync and vLLM"), inbox.files
