"""Lossless sparse weight sync for RL post-training, over a libp2p swarm."""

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
    ReplacedError,
    UsageError,
    WaitTimeoutError,
)
from p2psync.platforms import refuse_windows as _refuse_windows

if TYPE_CHECKING:
    from p2psync.client.patches import apply, diff
    from p2psync.client.publisher import Publisher
    from p2psync.client.subscriber import Subscriber
    from p2psync.protocol.records import Position
    from p2psync.protocol.rollouts import Rollout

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
    "ReplacedError",
    "Rollout",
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
    "Subscriber": "p2psync.client.subscriber",
    "apply": "p2psync.client.patches",
    "diff": "p2psync.client.patches",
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
