"""Acquires what a node needs before it can run: the lock on its home, its ports, its invite and its keys."""

import socket
from dataclasses import dataclass

from p2psync.ipc.socket_path import socket_path
from p2psync.node.invite_addresses import addresses_for_invite
from p2psync.node.membership import accept_invite, trainers_swarm
from p2psync.node.ports import open_ports
from p2psync.options.mirror_location import Location
from p2psync.options.node_settings import Settings
from p2psync.protocol.addresses import Address, parse_dialable
from p2psync.protocol.credentials import Credentials
from p2psync.protocol.invite import Invite
from p2psync.store.home.home import Home
from p2psync.swarm.config import Role
from p2psync.system.listening import address_of


@dataclass(frozen=True)
class NodeResources:
    """What a node holds for its whole life. `main` acquires it before the slow imports, so mistakes are told early."""

    home: Home  # locked
    invite: Invite
    credentials: Credentials | None  # only a trainer has them
    role: Role
    peers: list[Address]  # to dial: from the user and from the invite
    announced: list[Address]  # at which the user says that others can reach this node
    listeners: list[socket.socket]  # TCP, for other nodes
    control: socket.socket  # Unix, for clients
    mirror: Location | None

    @property
    def listening(self) -> list[Address]:
        return [address_of(listener) for listener in self.listeners]


def acquire_resources(settings: Settings) -> NodeResources:
    """Locks the home and opens the sockets. With no invite to join, the node is a trainer, and saves its own."""
    mirror = None if settings.options.mirror is None else Location.parse(settings.options.mirror)
    if mirror is not None and settings.invite is None:
        mirror.require_writable()
    home = Home(settings.home)
    home.lock()
    invite = None if settings.invite is None else accept_invite(home, settings.invite)
    listeners = open_ports(settings, home)
    credentials = None
    announced = list(map(parse_dialable, settings.options.announce))
    role: Role
    if invite is None:
        role = "trainer"
        invite, credentials = trainers_swarm(home, settings.trainer)
        chosen = home.addresses()
        given = () if settings.trainer.invite is None else invite.addresses
        own = addresses_for_invite(chosen, announced, list(map(address_of, listeners)))
        invite = invite.with_addresses([*own, *given])
        peers = [*chosen, *given]
        home.save_invite(invite)
    else:
        role = "relay" if settings.is_relay else "follower"
        peers = list(invite.addresses)
        if settings.owner is not None:
            role = "owner"
            peers = []  # it is told its signer's addresses, and learns the rest from there
            home.save_invite(invite)  # before it stores any weights
    if listeners:
        home.save_port(address_of(listeners[0]).port)
    peers = [*map(parse_dialable, settings.options.peers), *peers]
    return NodeResources(home, invite, credentials, role, peers, announced, listeners, _open_control(home), mirror)


def _open_control(home: Home) -> socket.socket:
    """Opens the clients' socket. A client that comes before the weights are restored waits in the backlog."""
    path = socket_path(home)
    control = socket.socket(socket.AF_UNIX)
    path.unlink(missing_ok=True)
    control.bind(str(path))
    path.chmod(0o600)
    control.listen(128)
    return control
