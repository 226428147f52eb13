"""What a mirror's objects are called."""

import re
from typing import Literal, NamedTuple, TypeAlias

from blake3 import blake3

from p2psync.protocol.invite import Invite
from p2psync.protocol.records import Position, Seal

HEAD = "head"

Kind: TypeAlias = Literal["index", "patch", "snapshot"]

_NUMBER = "(0|[1-9][0-9]{0,18})"
_NAME = re.compile(rf"{'-'.join([_NUMBER] * 4)}-[0-9a-f]{{16}}\.(?:index|patch|snapshot)(?:\.{_NUMBER})?")
_UNFINISHED = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")


class Age(NamedTuple):
    secret_generation: int
    position: Position


def folder_of(invite: Invite) -> str:
    """Swarms can share a location, and none need look at what is outside its own folder."""
    return "p2psync-" + blake3(b"p2psync mirror\0" + invite.swarm).hexdigest(8)


def name_of(invite: Invite, seal: Seal, kind: Kind, number: int | None = None) -> str:
    """With the seal's digest in it, two trainers never write to one name."""
    stem = "-".join(map(str, [invite.secret_generation, *seal.position, seal.digest[:8].hex()]))
    return f"{stem}.{kind}" if number is None else f"{stem}.{kind}.{number}"


def finished_name(name: str) -> str:
    """In a folder, an object has another name while it is written, and keeps that if its writer dies."""
    return match[1] if (match := _UNFINISHED.fullmatch(name)) else name


def age_of(name: str) -> Age | None:
    """None for the head, and for whatever no writer would have put there."""
    match = _NAME.fullmatch(finished_name(name))
    return None if match is None else Age(int(match[1]), Position(int(match[2]), int(match[3]), int(match[4])))
