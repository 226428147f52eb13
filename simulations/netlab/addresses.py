"""The lab's addresses, all from the ranges for documentation (RFC 5737 and RFC 3849)."""

from typing import Literal, NamedTuple, TypeAlias

IpVersion: TypeAlias = Literal[4, 6]

MAX_HOSTS = 254

PUBLIC_RANGES: dict[IpVersion, str] = {4: "198.51.100.0/24", 6: "2001:db8::/32"}
PRIVATE_RANGE = "192.0.2.0/24"  # behind NAT; the core drops what is sent there


def public_address(number: int, version: IpVersion) -> str:
    return f"198.51.100.{number}" if version == 4 else f"2001:db8::{number}"


def private_address(number: int) -> str:
    return f"192.0.2.{number}"


class Hop(NamedTuple):
    """A router's end of a cable. Cables have two ends and no more, so all hosts' can use the same addresses."""

    ipv4: str
    ipv6: str

    def assignments(self, device: str) -> list[str]:
        return [f"address add {address} dev {device}" for address in self]

    def route(self, target: str, device: str) -> str:
        return f"route add {target} via {self.ipv6 if ':' in target else self.ipv4} dev {device} onlink"


MODEM_INSIDE = Hop("203.0.113.1", "fe80::1")
MODEM_OUTSIDE = Hop("203.0.113.2", "fe80::2")
CORE = Hop("203.0.113.3", "fe80::3")
CARRIER = Hop("203.0.113.4", "fe80::4")  # the inside of the outer of two NATs
BEHIND_TWO_NATS = "203.0.113.100"  # a host's address there
