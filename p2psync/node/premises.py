"""What a node must secure before it can run: its home, its ports and its place in a swarm."""

import socket
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.node import ipc
from p2psync.node.listening import DEFAULT_PORT, EVERYWHERE, address_of, dialable, open_port
from p2psync.node.settings import Settings
from p2psync.protocol.addresses import Address, parse_address, parse_dialable
from p2psync.protocol.invite import Invite
from p2psync.store.home import Home


@dataclass(frozen=True)
class Premises:
    home: Home
    invite: Invite
    key: Ed25519PrivateKey | None  # only a trainer has one
    peers: list[Address]
    listeners: list[socket.socket]
    control: socket.socket

    @property
    def listening(self) -> list[Address]:
        return [address_of(listener) for listener in self.listeners]


def take_premises(settings: Settings) -> Premises:
    home = Home(settings.home)
    home.lock()
    invite = None if settings.invite is None else Invite.decode(settings.invite)
    if invite is not None:
        home.check_swarm(invite)
    listeners, key = _open_ports(settings, home), None
    if invite is None:
        invite, key = home.own_swarm()
        peers = home.addresses()
        invite = invite.with_addresses(addresses_for_invite(peers, [address_of(listener) for listener in listeners]))
        home.save_invite(invite)
    else:
        peers = list(invite.addresses)
    if listeners:
        home.save_port(address_of(listeners[0]).port)
    return Premises(home, invite, key, [*map(parse_dialable, settings.peers), *peers], listeners, _open_control(home))


def addresses_for_invite(chosen: list[Address], listening: list[Address]) -> list[Address]:
    """Interface addresses are a guess, made only when the user has named none."""
    specific = [address for address in listening if not address.is_wildcard]
    return [*chosen, *specific] if chosen else dialable(listening)


def _open_ports(settings: Settings, home: Home) -> list[socket.socket]:
    if settings.listen is None:
        return [open_port(EVERYWHERE, home.port() or (DEFAULT_PORT if settings.invite is None else None))]
    return [open_port(parse_address(text), home.port()) for text in settings.listen]


def _open_control(home: Home) -> socket.socket:
    """Opened before the weights are restored: a client that comes early waits in the backlog."""
    path, control = ipc.socket_path(home), socket.socket(socket.AF_UNIX)
    path.unlink(missing_ok=True)
    control.bind(str(path))
    path.chmod(0o600)
    control.listen(128)
    return control
