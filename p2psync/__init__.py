"""Lossless sparse weight sync for RL post-training, over a libp2p swarm.

This module has the public names: `Publisher`, `Subscriber`, `diff`, `apply`, three records and the errors. Each package
below may import only those that come after it. docs/glossary.md defines the words, and docs/design.md has the reasons.

- `cli`: the `p2psync` command.
- `integrations`: trainers and inference engines, each optional.
- `simulator`: the swarm's core on modelled links, in virtual time.
- `client`: `Publisher`, `Subscriber`, `diff` and `apply`.
- `tensors`: reading changes out of torch tensors, and writing changes into them.
- `node`: the background process that stores the weights and talks to other nodes.
- `ipc`: what a node and its clients say to each other.
- `options`: a node's settings.
- `store`: a node's home on disk, and its weights in shared memory.
- `checkpoint`: safetensors files and model folders.
- `system`: files, memory and ports, as the operating system provides them.
- `swarm`: the core, which decides what to fetch and send, and does no I/O.
- `protocol`: the formats of signed records, messages and invites.
- `codec`: segments, frames and the kernels that code them.

Any package may import the single modules beside this one: `bounded`, `throttling`, `units`, `platforms` and `errors`.
"""

import importlib
from typing import TYPE_CHECKING

from p2psync.errors import (
    CheckpointError,
    EngineError,
    Error,
    ForkError,
    FormatError,
    HomeError,
    HomeInUseError,
    InviteError,
    MismatchError,
    MissingExtraError,
    NetworkError,
    NodeError,
    NoRoomError,
    NotKeptError,
    NotReadyError,
    QueueFullError,
    ReplacedError,
    UsageError,
    WaitTimeoutError,
)
from p2psync.platforms import refuse_windows as _refuse_windows

if TYPE_CHECKING:
    from p2psync.client.diff import diff
    from p2psync.client.patches import apply
    from p2psync.client.publisher import Publisher
    from p2psync.client.subscriber import Subscriber
    from p2psync.protocol.records import Position
    from p2psync.protocol.rollouts import Rollout
    from p2psync.tensors.sharding.slices import Slice

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "EngineError",
    "Error",
    "ForkError",
    "FormatError",
    "HomeError",
    "HomeInUseError",
    "InviteError",
    "MismatchError",
    "MissingExtraError",
    "NetworkError",
    "NoRoomError",
    "NodeError",
    "NotKeptError",
    "NotReadyError",
    "Position",
    "Publisher",
    "QueueFullError",
    "ReplacedError",
    "Rollout",
    "Slice",
    "Subscriber",
    "UsageError",
    "WaitTimeoutError",
    "apply",
    "diff",
]

# Loaded on first use: torch and numba take seconds to import, and the command line often needs neither.
_MODULES = {
    "Position": "p2psync.protocol.records",
    "Publisher": "p2psync.client.publisher",
    "Rollout": "p2psync.protocol.rollouts",
    "Slice": "p2psync.tensors.sharding.slices",
    "Subscriber": "p2psync.client.subscriber",
    "apply": "p2psync.client.patches",
    "diff": "p2psync.client.diff",
}


def _load(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'p2psync' has no attribute {name!r}")
    _refuse_windows()  # not on import, which the command also does before it can print one plain line
    return getattr(importlib.import_module(_MODULES[name]), name)


if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
