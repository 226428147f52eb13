"""The router in the middle, which loses packets, delays them and cuts hosts off."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

from simulations.netlab import delay_line
from simulations.netlab.addresses import CORE, MODEM_OUTSIDE, PRIVATE_RANGE, PUBLIC_RANGES, public_address
from simulations.netlab.link import Link
from simulations.netlab.namespace import Namespace
from simulations.netlab.shaping import cap_rate

# A new namespace inherits the machine's reverse-path filter, which would drop what returns from a delay line.
ROUTER_SETTINGS = {
    "ipv4.ip_forward": 1,
    "ipv6.conf.all.forwarding": 1,
    "ipv4.conf.all.rp_filter": 0,
    "ipv4.conf.default.rp_filter": 0,
}

_LOSS_RESOLUTION = 1_000_000
_DELAY_QUEUE_PACKETS = 30_000  # about the most that the kernel takes
_FIRST_ROUTING_TABLE = 1000  # above those that the kernel names

_RULES = """
table inet lab {
    chain loss { type filter hook forward priority 0; }
    chain partition { type filter hook forward priority 1; }
}
"""


class Lost(NamedTuple):
    """What a link's loss has dropped so far."""

    packets: int
    bytes: int


class Core:
    """The router that joins all modems. `Lab` owns it, and names each host to it by the host's number."""

    def __init__(self, namespace: Namespace, cleanup: ExitStack) -> None:
        self._namespace = namespace
        self._cleanup = cleanup
        namespace.sysctl(ROUTER_SETTINGS)
        namespace.ip(*(f"route add blackhole {target}" for target in (PRIVATE_RANGE, *PUBLIC_RANGES.values())))
        namespace.nft(_RULES)

    def plug_in(self, number: int, modem: Namespace, link: Link) -> None:
        """Gives the modem its device `wan`."""
        port = f"port{number}"
        self._namespace.ip(f"link add {port} up type veth peer name wan netns {modem.name}", *CORE.assignments(port))
        self.route(number, through=number)
        cap_rate(self._namespace, port, link.downlink_mbit)
        by_chance = f"numgen random mod {_LOSS_RESOLUTION} < {round(link.loss * _LOSS_RESOLUTION)}"
        self._namespace.nft(f"add counter inet lab {port}")
        if link.loss:
            self._namespace.nft(f"add rule inet lab loss iifname {port} {by_chance} counter name {port} drop")
        if link.delay_ms:
            self._delay(number, link)

    def route(self, number: int, through: int) -> None:
        """Sends what is for one host's public addresses to the modem of another, or to its own."""
        routes = (MODEM_OUTSIDE.route(public_address(number, version), f"port{through}") for version in PUBLIC_RANGES)
        self._namespace.ip(*routes)

    def lost(self, number: int) -> Lost:
        listing = self._namespace.run("nft", "--json", "list", "counter", "inet", "lab", f"port{number}")
        counter = json.loads(listing)["nftables"][-1]["counter"]
        return Lost(counter["packets"], counter["bytes"])

    def partition(self, numbers: Iterable[int]) -> None:
        numbers = list(numbers)
        rules = []
        for version, header in zip(PUBLIC_RANGES, ("ip", "ip6"), strict=True):
            group = "{" + ", ".join(public_address(number, version) for number in numbers) + "}"
            for inside, outside in (("saddr", "daddr"), ("daddr", "saddr")):
                rules.append(
                    f"add rule inet lab partition {header} {inside} {group} {header} {outside} != {group} drop"
                )
        self._namespace.nft("\n".join(rules))

    def heal(self) -> None:
        self._namespace.nft("flush chain inet lab partition")

    def _delay(self, number: int, link: Link) -> None:
        """Routes all that comes from a host through a delay line."""
        device = f"delay{number}"
        table = str(_FIRST_ROUTING_TABLE + number)
        with self._namespace.entered():
            tun = delay_line.attach(device)
            arguments = map(str, (tun, link.delay_ms / 1e3, link.jitter_ms / 1e3))
            try:
                command = [sys.executable, "-I", "-S", delay_line.__file__, *arguments]
                process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[tun], process_group=0)
            finally:
                os.close(tun)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        self._namespace.ip(f"link set {device} up txqueuelen {_DELAY_QUEUE_PACKETS}")
        for version, target in PUBLIC_RANGES.items():
            self._namespace.ip(f"route add {target} dev {device} table {table}")
            self._namespace.run("ip", f"-{version}", "rule", "add", "iif", f"port{number}", "table", table)
