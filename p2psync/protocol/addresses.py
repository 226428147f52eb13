"""TCP addresses, written as multiaddrs or as HOST:PORT."""

import ipaddress
import re
from functools import lru_cache
from typing import NamedTuple

from p2psync.errors import NetworkError

_MULTIADDR = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/([^/]+)/tcp/([0-9]{1,9})(?:/(?:p2p|ipfs)/([1-9A-Za-z]{32,64}))?/?")
_HOST_AND_PORT = re.compile(r"(?:\[([^\]]+)\]|([^:/]+)):([0-9]{1,9})")
_LABEL = re.compile(r"[A-Za-z0-9_-]{1,63}")
_PEER_ID_LENGTHS = {"12D3KooW": 52, "16Uiu2": 53, "Qm": 46}  # for Ed25519, secp256k1 and RSA keys
_SECRET = re.compile(r"p2psync[0-9]+_[a-z2-7]{8}|[a-z2-7]{64}", re.IGNORECASE)
_MAX_LENGTH = 400
# Not `ipaddress`'s `is_private`, which leaves out carrier-grade NAT, and takes in the ranges for documentation.
_PRIVATE_NETWORKS = tuple(
    map(ipaddress.ip_network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"))
)
_CLOSE_PREFIX_BITS = {4: 16, 6: 48}


class Address(NamedTuple):
    """A host and a TCP port, with the peer id that is expected there, if it is known. It prints as a multiaddr."""

    kind: str  # the multiaddr protocol of the host
    host: str
    port: int
    peer: str | None = None

    def __str__(self) -> str:
        return f"/{self.kind}/{self.host}/tcp/{self.port}" + (f"/p2p/{self.peer}" if self.peer else "")

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    def without_peer(self) -> "Address":
        return self._replace(peer=None)


@lru_cache(maxsize=4096)
def is_loopback(host: str) -> bool:
    ip = _as_ip(host)
    return host == "localhost" if ip is None else ip.is_loopback


@lru_cache(maxsize=4096)
def is_private(host: str) -> bool:
    """Whether it is an IP address that only has meaning inside one network."""
    ip = _as_ip(host)
    return ip is not None and any(ip in network for network in _PRIVATE_NETWORKS)


def are_close(host: str, other: str) -> bool:
    """Whether two IP addresses begin alike, as those of one site mostly do."""
    prefix = _prefix_of(host)
    return prefix is not None and prefix == _prefix_of(other)


def may_name(naming_host: str, address: Address) -> bool:
    """Whether a peer at that host could have seen a connection come from this address.

    One out on the internet has no business with this node's own machine or network.
    """
    ip = _as_ip(address.host)
    if ip is None or not address.port or getattr(ip, "ipv4_mapped", None):
        return False
    if ip.is_loopback:
        return is_loopback(naming_host)
    if ip.is_unspecified or ip.is_multicast or ip.is_link_local or ip.is_reserved:
        return False
    return not is_private(address.host) or is_private(naming_host)


def address_at(host: str, port: int) -> Address:
    """The address of an IP address or a host name, in its canonical spelling."""
    ip = _as_ip(host)
    if ip is not None:
        return Address(f"ip{ip.version}", str(ip), port)
    return Address("dns", host.lower() if host.isascii() else host, port)


def parse_address(text: str) -> Address:
    """Parse a multiaddr or HOST:PORT, or raise `NetworkError`. Text that looks like an invite is never quoted."""
    text = str(text).strip()
    if _SECRET.search(text):
        raise NetworkError("an invite is not an address: write HOST:PORT, or a multiaddr like /ip4/192.0.2.1/tcp/4001")
    if len(text) > _MAX_LENGTH:
        raise NetworkError(f"{text[:40]!r}... is not an address: it has more than {_MAX_LENGTH} characters")
    if match := _MULTIADDR.fullmatch(text):
        kind, host, port, peer = match.groups()
        address = address_at(host, int(port))
        if not kind.startswith(address.kind):
            raise NetworkError(f"{text!r} is not an address: {host!r} does not fit /{kind}")
        for start, length in _PEER_ID_LENGTHS.items():
            if peer and peer.startswith(start) and len(peer) != length:
                raise NetworkError(f"{text!r} is not an address: its peer id is cut off or mistyped")
        address = address._replace(kind=kind, peer=peer)
    elif match := _HOST_AND_PORT.fullmatch(text):
        bracketed_host, host, port = match.groups()
        address = address_at(bracketed_host or host, int(port))
    else:
        raise NetworkError(f"{text!r} is not an address: write HOST:PORT, or a multiaddr like /ip4/192.0.2.1/tcp/4001")
    if address.port > 65535:
        raise NetworkError(f"{text!r} is not an address: ports end at 65535")
    if address.kind.startswith("dns") and not _is_host_name(address.host):
        raise NetworkError(f"{text!r} is not an address: {address.host!r} is neither an IP address nor a host name")
    return address


def parse_dialable(text: str) -> Address:
    """Parse an address, and refuse one that can only be listened on."""
    address = parse_address(text)
    if address.is_wildcard or address.port == 0:
        raise NetworkError(f"{str(text)!r} cannot be dialled: give the host's own address and a port other than 0")
    return address


@lru_cache(maxsize=4096)
def parse_if_valid(text: str) -> Address | None:
    """Parse an address that a peer has named, less its peer id. None may be a transport from a later release."""
    try:
        return parse_address(text).without_peer()
    except NetworkError:
        return None


@lru_cache(maxsize=4096)
def _prefix_of(host: str) -> tuple[int, int] | None:
    ip = _as_ip(host)
    return None if ip is None else (ip.version, int(ip) >> ip.max_prefixlen - _CLOSE_PREFIX_BITS[ip.version])


def _is_host_name(host: str) -> bool:
    labels = host.removesuffix(".").split(".")
    return len(host) <= 253 and not labels[-1].isdigit() and all(map(_LABEL.fullmatch, labels))


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return None if "%" in host else ipaddress.ip_address(host)
    except ValueError:
        return None
