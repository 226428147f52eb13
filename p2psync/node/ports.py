"""Which ports a node listens on."""

import socket

from p2psync.options.node_settings import Settings
from p2psync.protocol.addresses import parse_address, parse_dialable
from p2psync.store.home.home import Home
from p2psync.system.listening import DEFAULT_PORT, open_everywhere, open_port


def open_ports(settings: Settings, home: Home) -> list[socket.socket]:
    """Opens the listeners. Where the user names no port, it prefers the announced one, or else the last run's."""
    listen = settings.options.listen
    announce = settings.options.announce
    # Most routers forward a port to the same one inside.
    preferred = parse_dialable(announce[0]).port if announce else home.port()
    if listen is None:
        is_dialled_first = settings.invite is None or settings.is_relay
        default = DEFAULT_PORT if is_dialled_first else None
        return open_everywhere(preferred or default)
    return [open_port(parse_address(text), preferred) for text in listen]
