"""A network of test hosts, from its first namespace to the removal of its last."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from simulations.netlab.addresses import (
    BEHIND_TWO_NATS,
    CARRIER,
    CORE,
    MAX_HOSTS,
    MODEM_INSIDE,
    IpVersion,
    private_address,
    public_address,
)
from simulations.netlab.core import Core, Lost
from simulations.netlab.host import Host, set_up_interface
from simulations.netlab.link import Link, Nat
from simulations.netlab.modem import add_cable, add_firewall, set_up_modem, translate_addresses
from simulations.netlab.namespace import LabError, Namespace
from simulations.netlab.shaping import cap_rate
from simulations.netlab.signals import cleanup_stack

_PERFECT = Link()


@contextmanager
def open_lab() -> Iterator["Lab"]:
    with cleanup_stack() as cleanup:
        yield Lab(cleanup)


class Lab:
    """Adds hosts around one core router, and cuts them off. `open_lab` makes it, and removes all that it built."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.name = f"p2psync-{os.getpid()}-{secrets.token_hex(3)}"  # the start of its namespaces' names
        self._cleanup = cleanup
        self._count = 0
        self._names_folder = Path(cleanup.enter_context(TemporaryDirectory(prefix=self.name)))
        (self._names_folder / "hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
        (self._names_folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")  # so that other names fail at once
        self._core = Core(self._add_namespace("core"), cleanup)

    def add_host(
        self,
        link: Link = _PERFECT,
        *,
        ip: Sequence[IpVersion] = (4, 6),
        nat: Nat | None = None,
        has_firewall: bool = False,
        congestion: str = "cubic",
        dns_name: str | None = None,
    ) -> Host:
        """Each host has new addresses. One behind NAT has only IPv4, unless that is behind a firewall."""
        number = self._next_number()
        public = {version: public_address(number, version) for version in ip if not nat or has_firewall or version == 4}
        own = dict(public)
        if nat is not None:
            own[4] = BEHIND_TWO_NATS if nat.is_double else private_address(number)
        modem = self._add_namespace(f"modem{number}")
        self._core.plug_in(number, modem, link)
        set_up_modem(modem, CORE)
        cap_rate(modem, "wan", link.uplink_mbit)
        if nat is not None:
            translate_addresses(modem, nat, private_address(number), public[4])
        if has_firewall:
            add_firewall(modem)
        router = modem
        if nat is not None and nat.is_double:
            router = self._add_namespace(f"router{number}")
            add_cable(modem, number, CARRIER, router, "wan", [private_address(number)])
            set_up_modem(router, CARRIER)
            translate_addresses(router, nat, own[4], private_address(number))
        namespace = self._add_namespace(f"host{number}")
        dns_name = dns_name or f"host{number}.test"
        host = Host(number, dns_name, public, own, link, namespace, modem, self._names_folder, self._cleanup)
        return self._connect(host, router, congestion)

    def add_beside(self, first: Host, congestion: str = "cubic") -> Host:
        """Adds a host behind the modem of one from `add_host`. The two share its link and any single NAT."""
        number = self._next_number()
        if first.addresses == first.own_addresses:
            public = {version: public_address(number, version) for version in first.addresses}
            own = public
            self._core.route(number, through=first.number)
        else:
            public = {4: first.addresses[4]}
            own = {4: private_address(number)}
        namespace = self._add_namespace(f"host{number}")
        name = f"host{number}.test"
        host = replace(first, number=number, dns_name=name, addresses=public, own_addresses=own, namespace=namespace)
        return self._connect(host, first.modem, congestion)

    def partition(self, *hosts: Host) -> None:
        """These hosts still reach each other, but nothing passes between them and the rest, and no error says so."""
        self._core.partition(host.number for host in hosts)

    def heal(self) -> None:
        """Ends all partitions."""
        self._core.heal()

    def lost(self, host: Host) -> Lost:
        """What the `loss` of its link has taken so far."""
        return self._core.lost(host.number)

    def _next_number(self) -> int:
        if self._count == MAX_HOSTS:
            raise LabError(f"a lab has addresses for {MAX_HOSTS} hosts")
        self._count += 1
        return self._count

    def _connect(self, host: Host, router: Namespace, congestion: str) -> Host:
        add_cable(router, host.number, MODEM_INSIDE, host.namespace, "eth0", list(host.own_addresses.values()))
        set_up_interface(host, congestion)
        with (self._names_folder / "hosts").open("a") as names:
            names.writelines(f"{address} {host.dns_name}\n" for address in host.addresses.values())
        return host

    def _add_namespace(self, role: str) -> Namespace:
        namespace = Namespace(f"{self.name}-{role}")
        self._cleanup.callback(namespace.delete)  # first, in case `create` is interrupted halfway
        namespace.create()
        return namespace
