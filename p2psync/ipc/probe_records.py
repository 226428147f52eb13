"""What `doctor` asks of a probe, and what it gets back."""

import msgspec


class Order(msgspec.Struct, frozen=True):
    invite: str
    addresses: list[str]


class Dialled(msgspec.Struct, frozen=True):
    address: str
    peer: str | None = None
    version: int | None = None  # None if it did not say
    head: int | None = None
    has_route: bool | None = None  # to the trainer
    fault: str | None = None
    is_refusal: bool = False  # a node answered, and would not have this invite
