"""`invite`: printing a home's invite."""

from pathlib import Path

from p2psync.cli.ui.output import say
from p2psync.errors import HomeError
from p2psync.protocol.addresses import parse_dialable
from p2psync.protocol.invite import Invite
from p2psync.store.home.home import Home


def print_invite(path: Path, addresses: list[str]) -> None:
    home = Home(path)
    chosen = list(map(parse_dialable, addresses))
    invite = invite_in(home)
    say((invite.with_addresses(chosen) if chosen else invite).encode())


def invite_in(home: Home) -> Invite:
    invite = home.invite() if home.exists() else None
    if invite is None:
        raise HomeError(f"{home} belongs to no swarm: 'p2psync init' or 'p2psync publish' makes one")
    return invite
