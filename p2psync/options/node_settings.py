"""What a client tells the node that it starts."""

from typing import Literal, TypeAlias

import msgspec

from p2psync.store.retention import KeepVersions

LogFormat: TypeAlias = Literal["plain", "json"]
LogLevel: TypeAlias = Literal["debug", "info", "warning", "error"]


class FaultSettings(msgspec.Struct, frozen=True):
    """A bad network, made inside the node."""

    loss: float = 0.0  # the share of outgoing chunks and segments to drop or corrupt
    uplink: float | None = None  # bytes a second
    delay: float = 0.0  # seconds, one way


class NodeOptions(msgspec.Struct, frozen=True):
    """What a user may set for a node of any role."""

    listen: list[str] | None = None  # None for the default; empty to only dial out
    peers: list[str] = []
    announce: list[str] = []
    max_upload: float | None = None  # bytes a second
    max_download: float | None = None
    faults: FaultSettings = FaultSettings()
    mirror: str | None = None  # a URL, or an absolute path
    metrics: str | None = None  # an address to serve them on
    log_format: LogFormat = "plain"
    log_level: LogLevel = "info"
    keep_versions: KeepVersions | None = None  # None for what the home has stored
    max_disk: int | None = None  # bytes
    name: str | None = None  # for people who read a status; None for the host's


class TrainerSettings(msgspec.Struct, frozen=True):
    invite: str | None = None  # None for the home's own
    key: str | None = None  # a file; None for the home's own
    takeover: bool = False
    dtype: str | None = None  # this and the next hold for checkpoints that other clients hand to the node
    keep_dtype: tuple[str, ...] = ()


class Settings(msgspec.Struct, frozen=True):
    home: str
    invite: str | None = None  # None for a trainer
    options: NodeOptions = msgspec.field(default_factory=NodeOptions)
    base: str | None = None  # a safetensors file or folder
    is_relay: bool = False
    trainer: TrainerSettings = TrainerSettings()
    has_engine: bool = False  # the node is not ready until that serves
