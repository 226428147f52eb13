"""What a client tells the node that it starts."""

import msgspec


class FaultSettings(msgspec.Struct, frozen=True):
    """A bad network, made inside the node."""

    loss: float = 0.0  # the share of outgoing chunks and segments to drop or corrupt
    uplink: float | None = None  # bytes a second
    delay: float = 0.0  # seconds, one way


class NetworkSettings(msgspec.Struct, frozen=True):
    listen: list[str] | None = None  # None for the default; empty to only dial out
    peers: list[str] = []
    announce: list[str] = []
    max_upload: float | None = None  # bytes a second
    max_download: float | None = None
    faults: FaultSettings = FaultSettings()


class TrainerSettings(msgspec.Struct, frozen=True):
    invite: str | None = None  # None for the home's own
    key: str | None = None  # a file; None for the home's own
    takeover: bool = False


class Settings(msgspec.Struct, frozen=True):
    home: str
    invite: str | None = None  # None for a trainer
    network: NetworkSettings = msgspec.field(default_factory=NetworkSettings)
    base: str | None = None  # a safetensors file or folder
    is_relay: bool = False
    trainer: TrainerSettings = TrainerSettings()
