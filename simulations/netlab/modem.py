"""The router next to one or more hosts, which holds the queue for their uplink and may do NAT."""

import json
import socket
import struct
from collections.abc import Sequence

from simulations.netlab.addresses import MODEM_OUTSIDE, PRIVATE_RANGE, PUBLIC_RANGES, Hop
from simulations.netlab.core import ROUTER_SETTINGS
from simulations.netlab.link import Nat
from simulations.netlab.namespace import LabError, Namespace

_NETLINK_NETFILTER = 12
# A netlink header for IPCTNL_MSG_CT_DELETE that asks for an answer, and a body that names no connection.
_FLUSH_CONNECTIONS = struct.pack("=IHHII4x", 20, 0x102, 0x5, 0, 0)


def set_up_modem(modem: Namespace, gateway: Hop) -> None:
    """Needs its device `wan`."""
    modem.sysctl(ROUTER_SETTINGS)
    modem.ip(
        "link set wan up",
        *MODEM_OUTSIDE.assignments("wan"),
        *(gateway.route(target, "wan") for target in (PRIVATE_RANGE, *PUBLIC_RANGES.values())),
    )


def add_cable(modem: Namespace, number: int, hop: Hop, inner: Namespace, device: str, addresses: Sequence[str]) -> None:
    """Gives a host, or an inner router, its `device`."""
    port = f"lan{number}"
    modem.ip(
        f"link add {port} up type veth peer name {device} netns {inner.name}",
        *hop.assignments(port),
        *(f"route add {address} dev {port}" for address in addresses),
    )


def translate_addresses(modem: Namespace, nat: Nat, private: str, public: str) -> None:
    # Masquerading takes the device's first address, so the public one must be the only one.
    modem.ip(f"address add {public} dev wan", f"address delete {MODEM_OUTSIDE.ipv4}/32 dev wan")
    modem.ip(f"address add {MODEM_OUTSIDE.ipv4} dev lo")
    forwards = "".join(f"iifname wan tcp dport {outer} dnat to {private}:{inner};" for outer, inner in nat.forwards)
    ports = "" if nat.keeps_ports else "fully-random"
    refusal = "meta l4proto tcp reject with tcp reset" if nat.resets else "drop"
    modem.nft(f"""
        table ip nat {{
            chain inbound {{ type nat hook prerouting priority dstnat; {forwards} }}
            chain outbound {{ type nat hook postrouting priority srcnat; oifname wan masquerade {ports}; }}
            chain to_modem {{ type filter hook input priority 0; iifname wan {refusal}; }}
            chain to_host {{ type filter hook forward priority 0; iifname wan ct status ! snat,dnat drop; }}
        }}
    """)
    if nat.idle_seconds is not None:
        timeout = "netfilter.nf_conntrack_tcp_timeout_established"
        modem.sysctl({timeout: nat.idle_seconds, "netfilter.nf_conntrack_tcp_loose": 0})


def add_firewall(modem: Namespace) -> None:
    """Lets in only what belongs to a connection that was opened from inside, as home routers do for IPv6."""
    modem.nft("""
        table inet firewall {
            chain to_host { type filter hook forward priority 0; iifname wan ct state ! established,related drop; }
        }
    """)


def forget_connections(modem: Namespace) -> None:
    """Empties the table of mappings, as a restart does."""
    with modem.entered(), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as netlink:
        netlink.send(_FLUSH_CONNECTIONS)
        (error,) = struct.unpack_from("=i", netlink.recv(4096), 16)
    if error:
        raise LabError(f"the mappings of {modem.name} cannot be flushed: error {-error}")


def bytes_from_outside(modem: Namespace) -> int:
    (device,) = json.loads(modem.run("ip", "-json", "-statistics", "link", "show", "wan"))
    return int(device["stats64"]["rx"]["bytes"])
