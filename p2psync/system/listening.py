"""Opening a node's ports, and finding the addresses under which others can reach them.

py-libp2p's own listener sets SO_REUSEPORT, so two nodes would share a port without a word.
"""

import errno
import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil

from p2psync.errors import NetworkError
from p2psync.protocol.addresses import Address, address_at
from p2psync.protocol.messages import MAX_ADDRESSES

DEFAULT_PORT = 4001

_HOSTS_PER_FAMILY = MAX_ADDRESSES // 2  # so that IPv4 does not crowd out IPv6 in what peers are told


def open_everywhere(preferred: int | None) -> list[socket.socket]:
    """Listen on every IPv4 interface, and on every IPv6 one too if the system has IPv6."""
    first = open_port(address_at("0.0.0.0", 0), preferred)
    try:
        return [first, open_port(address_at("::", address_of(first).port), None)]
    except NetworkError:
        return [first]


def open_port(address: Address, preferred: int | None) -> socket.socket:
    """Listen on an address.

    For port 0, `preferred` is tried first, so that a restarted node stays where invites expect it.
    """
    if address.port == 0 and preferred:
        with suppress(NetworkError):
            return open_port(address._replace(port=preferred), None)
    family = socket.AF_INET6 if address.kind.endswith("6") else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family, backlog=1024)
    except OSError as error:
        reasons = {
            errno.EADDRINUSE: f"port {address.port} is in use",
            errno.EADDRNOTAVAIL: f"{address.host} is not an address of this machine",
            errno.EACCES: f"port {address.port} needs privileges",
        }
        raise NetworkError(f"cannot listen on {address}: {reasons.get(error.errno or 0, error.strerror)}") from error


def address_of(listener: socket.socket) -> Address:
    return address_at(*listener.getsockname()[:2])


def dialable(listening: Iterable[Address]) -> list[Address]:
    """Replace each wildcard with the addresses of this machine's interfaces, or loopback if there are none at all."""
    found = []
    loopbacks = []
    for address in listening:
        hosts = _interface_hosts(address.kind) if address.is_wildcard else [address.host]
        found += [address_at(host, address.port) for host in hosts]
        loopbacks.append(address_at("::1" if address.kind == "ip6" else "127.0.0.1", address.port))
    return found or loopbacks[:1]


def _interface_hosts(kind: str) -> list[str]:
    family = socket.AF_INET6 if kind == "ip6" else socket.AF_INET
    states = psutil.net_if_stats()
    return [
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and name in states and states[name].isup
        if not entry.address.startswith(("127.", "169.254.", "fe80:")) and entry.address != "::1"
    ][:_HOSTS_PER_FAMILY]
