"""What a client tells the node that it starts."""

import msgspec


class Settings(msgspec.Struct, frozen=True):
    home: str
    invite: str | None = None  # None for a trainer, whose home has its own
    listen: list[str] | None = None  # None for the default; empty to only dial out
    peers: list[str] = []
    base: str | None = None  # a safetensors file or folder
    loss: float = 0.0
