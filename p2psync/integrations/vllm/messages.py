"""What `serve` and vLLM's processes tell each other, over sockets in a folder that only their user can enter."""

import hmac
from typing import Literal, TypeAlias

import msgspec

from p2psync.errors import EngineError
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Delta, Reply

# What a worker does with a version: compare dtypes with its own, find where it lies in the parameters, write it in one
# of two ways, or load its draft model from it.
Action: TypeAlias = Literal["check", "place", "sparse", "dense", "draft"]


class Describe(msgspec.Struct, frozen=True, tag=True):
    """Asks for the `VllmSettings`."""


class Pause(msgspec.Struct, frozen=True, tag=True):
    """Holds all requests, and drops their caches."""


class WriteWeights(msgspec.Struct, frozen=True, tag=True):
    """Has each worker do the `WorkerTask` that is on offer with the shared lease."""

    is_for_draft: bool = False


class LoadAdapter(msgspec.Struct, frozen=True, tag=True):
    """Loads the adapter in that folder, in place of the last."""

    path: str


class Resume(msgspec.Struct, frozen=True, tag=True):
    """Lets requests run again, as that version's. The first also opens vLLM's port."""

    position: Position


class Generate(msgspec.Struct, frozen=True, tag=True):
    """Asks for rollouts. Each answer is a `Generated`, and hanging up cancels it."""

    request: bytes  # as it travels in the swarm
    is_streamed: bool = False


class Generated(msgspec.Struct, frozen=True):
    """A delta, or else the reply, which is the last answer."""

    delta: Delta | None = None
    reply: Reply | None = None


class Probe(msgspec.Struct, frozen=True, tag=True):
    """Asks for the logprobs of the tokens. It is for the proof, before vLLM's port is open."""

    tokens: list[int]


ControlRequest: TypeAlias = Describe | Pause | WriteWeights | LoadAdapter | Resume | Generate | Probe


class ControlEnvelope(msgspec.Struct, frozen=True):
    """A control request, with the secret which shows that it comes from `serve`."""

    secret: str
    request: ControlRequest

    def check(self, secret: str) -> None:
        if not hmac.compare_digest(self.secret.encode(), secret.encode()):
            raise EngineError("the secret is not that of this run of 'p2psync serve'")


class VllmSettings(msgspec.Struct, frozen=True):
    """How vLLM has set itself up, from flags, a config file and its defaults."""

    workers: int  # of all replicas
    replicas: int
    has_unknown_hosts: bool  # replicas on hosts that --nnodes does not count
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
    capacity: int = 1  # how many samples its replicas generate at once
    takes_images: bool = False
    draft: Literal["follows", "stays"] | None = None  # whether its draft model can be loaded from each version


class WorkerTask(msgspec.Struct, frozen=True):
    """What each worker is to do with the shared lease."""

    action: Action
    names: dict[str, str]  # from those in the checkpoint that vLLM started with, to those of the table's tensors
    absent_layers: list[int] = []  # that this host's node leaves to other hosts


class WorkerResult(msgspec.Struct, frozen=True):
    """What one worker has found in a `WorkerTask`."""

    why_dense: str | None = None  # after "place", if it found no places
    rounded: dict[str, str] = {}  # after "check": the tensors that it holds rounded, and may, with their dtypes
