"""Why a node is not ready or not advancing, in a form small enough for every report."""

from enum import IntEnum
from typing import Annotated, NamedTuple

import msgspec

from p2psync.codec.packing import Count, Packed

MAX_NAME_BYTES = 63
MAX_CAUSE_BYTES = 120  # what fits in a report


class Reason(IntEnum):
    """Why a node is not ready or not advancing. The numbers travel, and the names, in lower case, are public."""

    NONE = 0
    NO_VERSION = 1
    NO_PEERS = 2
    NO_SOURCE = 3
    FETCHING_WEIGHTS = 4
    FETCHING_PATCH = 5
    TOO_SLOW = 6
    DISK_FULL = 7
    DISK_LIMIT = 8
    NO_MEMORY = 9
    DAMAGED = 10
    FORK = 11
    LEASE = 12
    ENGINE_STARTING = 13
    ENGINE_BEHIND = 14
    ERROR = 15
    MIRROR = 16
    REPLACED = 17
    NO_TRAINER = 18
    ENGINE_FAILED = 19
    NO_PATH = 20
    NO_HOLDER = 21


class Condition(NamedTuple):
    """A reason, with two figures whose meaning for each reason is in protocol/swarm.md."""

    reason: Count = 0  # not a `Reason`, since a later release may know more of them
    first: Count = 0
    second: Count = 0


class Vitals(Packed, frozen=True):
    """The part of a report that is for people. No decision of the protocol rests on it."""

    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME_BYTES)] = ""
    up: Count = 0  # bytes a second, lately
    down: Count = 0
    condition: Condition = Condition()
    cause: Annotated[str, msgspec.Meta(max_length=MAX_CAUSE_BYTES)] = ""  # of ENGINE_FAILED


def shortened(text: str, most_bytes: int) -> str:
    """Cut text to `most_bytes` of UTF-8, between two characters."""
    return text.encode(errors="replace")[:most_bytes].decode(errors="ignore")
