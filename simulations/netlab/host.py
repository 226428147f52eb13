"""A test host: where sockets are opened and programs run."""

import socket
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

from simulations.netlab.addresses import MODEM_INSIDE, PRIVATE_RANGE, PUBLIC_RANGES, IpVersion
from simulations.netlab.link import Link
from simulations.netlab.namespace import Namespace

# `ip netns exec` gives the program mounts of its own, so the machine's files stay as they are.
_WITH_LAB_NAMES = 'for file in hosts resolv.conf; do mount --bind "$0/$file" "/etc/$file" || exit; done; exec "$@"'


@dataclass(frozen=True, eq=False)
class Host:
    """One host of a lab, made by `Lab.add_host`. Tests open sockets and start programs on it."""

    number: int
    dns_name: str
    addresses: dict[IpVersion, str]  # as others see it, so behind NAT the modem's
    own_addresses: dict[IpVersion, str]  # on its interface
    link: Link
    namespace: Namespace
    modem: Namespace  # the router that is joined to the core
    _names_folder: Path
    _cleanup: ExitStack

    @property
    def address(self) -> str:
        """IPv4, unless it has only IPv6."""
        return self.addresses[min(self.addresses)]

    def endpoint(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"

    def entered(self) -> AbstractContextManager[None]:
        """Sockets, threads and processes made in this block are on the host. They cannot resolve the lab's names."""
        return self.namespace.entered()

    def socket(self, version: IpVersion = 4, kind: int = socket.SOCK_STREAM) -> socket.socket:
        with self.entered():
            return socket.socket(socket.AF_INET if version == 4 else socket.AF_INET6, kind)

    def start(self, command: Sequence[str | Path], log: Path) -> subprocess.Popen[bytes]:
        """Runs a program that can resolve the lab's names, until the lab closes at the latest."""
        inside = ["ip", "netns", "exec", self.namespace.name, "sh", "-c", _WITH_LAB_NAMES, str(self._names_folder)]
        with log.open("ab") as output:
            process = subprocess.Popen([*inside, *command], stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process


def set_up_interface(host: Host, congestion: str) -> None:
    targets = [PUBLIC_RANGES[version] for version in host.own_addresses]
    if 4 in host.own_addresses:
        targets.append(PRIVATE_RANGE)
    host.namespace.ip(
        "link set eth0 up",
        *(f"address add {address} dev eth0" for address in host.own_addresses.values()),
        # Set on the routes, because a namespace's sysctl takes only what the whole machine allows every user.
        *(f"{MODEM_INSIDE.route(target, 'eth0')} congctl {congestion}" for target in targets),
    )
    # With offload a packet is up to 64 KB all the way, and a loss would take 45 segments at once.
    host.namespace.run("ethtool", "--offload", "eth0", "tso", "off", "gso", "off")
    # Or a connection would start from what an earlier one learned, and measurements would depend on their order.
    host.namespace.sysctl({"ipv4.tcp_no_metrics_save": 1})
