"""Making and parsing the names of a mirror's objects."""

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


class Stamp(NamedTuple):
    """The secret and the version that an object's name gives. A later writer's stamps compare as greater."""

    secret_generation: int
    position: Position


def folder_of(invite: Invite) -> str:
    """The swarm's folder in a mirror's location. Swarms can share a location, and none looks outside its own."""
    return "p2psync-" + blake3(b"p2psync mirror\0" + invite.swarm).hexdigest(8)


def name_of(invite: Invite, seal: Seal, kind: Kind, number: int | None = None) -> str:
    """The name of an object or of its block. With the seal's digest in it, two trainers never write to one name."""
    stem = "-".join(map(str, [invite.secret_generation, *seal.position, seal.digest[:8].hex()]))
    return f"{stem}.{kind}" if number is None else f"{stem}.{kind}.{number}"


def finished_name(name: str) -> str:
    """The name that an object has once it is whole.

    In a folder, an object has a temporary name while it is written, and keeps that if its writer dies.
    """
    match = _UNFINISHED.fullmatch(name)
    return name if match is None else match[1]


def stamp_of(name: str) -> Stamp | None:
    """The stamp in a name. None for the head, and for whatever no writer would have put there."""
    match = _NAME.fullmatch(finished_name(name))
    if match is None:
        return None
    secret_generation, generation, epoch, version = map(int, match.groups()[:4])
    return Stamp(secret_generation, Position(generation, epoch, version))
