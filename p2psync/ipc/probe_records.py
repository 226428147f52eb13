"""What `doctor` asks of the process that dials for it, and what it gets back."""

import msgspec


class DialRequest(msgspec.Struct, frozen=True):
    """The addresses to dial, and the invite to prove there."""

    invite: str
    addresses: list[str]


class DialResult(msgspec.Struct, frozen=True):
    """What came of dialling one address."""

    address: str
    peer: str | None = None
    version: int | None = None  # None if it did not say
    head: int | None = None
    has_route: bool | None = None  # to the trainer
    fault: str | None = None
    is_refusal: bool = False  # a node answered, and would not have this invite
    holds_weights: bool = True
