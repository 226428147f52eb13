"""The router next to a host, which holds the queue for its uplink and may do NAT."""

from collections.abc import Sequence

from simulations.netlab.addresses import CORE, MODEM_INSIDE, MODEM_OUTSIDE, PRIVATE_RANGE, PUBLIC_RANGES
from simulations.netlab.core import ROUTER_SETTINGS
from simulations.netlab.link import Link, Nat
from simulations.netlab.namespace import Namespace
from simulations.netlab.shaping import cap_rate


def set_up_modem(modem: Namespace, host: Namespace, host_addresses: Sequence[str], link: Link) -> None:
    """Needs its device `wan`, and gives the host its `eth0`."""
    modem.sysctl(ROUTER_SETTINGS)
    modem.ip(
        f"link add lan up type veth peer name eth0 netns {host.name}",
        "link set wan up",
        *MODEM_INSIDE.assignments("lan"),
        *MODEM_OUTSIDE.assignments("wan"),
        *(f"route add {address} dev lan" for address in host_addresses),
        *(CORE.route(target, "wan") for target in (PRIVATE_RANGE, *PUBLIC_RANGES.values())),
    )
    cap_rate(modem, "wan", link.uplink_mbit)


def translate_addresses(modem: Namespace, nat: Nat, private: str, public: str) -> None:
    # Masquerading takes the device's first address, so the public one must be the only one.
    modem.ip(f"address add {public} dev wan", f"address delete {MODEM_OUTSIDE.ipv4}/32 dev wan")
    modem.ip(f"address add {MODEM_OUTSIDE.ipv4} dev lo")
    forwards = "".join(f"iifname wan tcp dport {outer} dnat to {private}:{inner};" for outer, inner in nat.forwards)
    modem.nft(f"""
        table ip nat {{
            chain inbound {{ type nat hook prerouting priority dstnat; {forwards} }}
            chain outbound {{ type nat hook postrouting priority srcnat; oifname wan masquerade; }}
            chain to_modem {{ type filter hook input priority 0; iifname wan drop; }}
            chain to_host {{ type filter hook forward priority 0; iifname wan ct status ! snat,dnat drop; }}
        }}
    """)
