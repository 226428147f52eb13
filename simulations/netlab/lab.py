"""A network of test hosts, from its first namespace to the removal of its last."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from simulations.netlab.addresses import MAX_HOSTS, IpVersion, private_address, public_address
from simulations.netlab.core import Core, Lost
from simulations.netlab.host import Host, set_up_interface
from simulations.netlab.link import Link, Nat
from simulations.netlab.modem import set_up_modem, translate_addresses
from simulations.netlab.namespace import LabError, Namespace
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
        congestion: str = "cubic",
        dns_name: str | None = None,
    ) -> Host:
        """Each host has new addresses. One behind NAT has only IPv4."""
        if self._count == MAX_HOSTS:
            raise LabError(f"a lab has addresses for {MAX_HOSTS} hosts")
        self._count += 1
        number = self._count
        public = {version: public_address(number, version) for version in ip if nat is None or version == 4}
        own = public if nat is None else dict.fromkeys(public, private_address(number))
        modem = self._add_namespace(f"modem{number}")
        namespace = self._add_namespace(f"host{number}")
        dns_name = dns_name or f"host{number}.test"
        host = Host(number, dns_name, public, own, link, namespace, self._names_folder, self._cleanup)
        self._core.plug_in(number, modem, link)
        set_up_modem(modem, namespace, list(own.values()), link)
        if nat is not None:
            translate_addresses(modem, nat, own[4], public[4])
        set_up_interface(host, congestion)
        with (self._names_folder / "hosts").open("a") as names:
            names.writelines(f"{address} {host.dns_name}\n" for address in public.values())
        return host

    def partition(self, *hosts: Host) -> None:
        """These hosts still reach each other, but nothing passes between them and the rest, and no error says so."""
        self._core.partition(host.number for host in hosts)

    def heal(self) -> None:
        """Ends all partitions."""
        self._core.heal()

    def lost(self, host: Host) -> Lost:
        """What the `loss` of its link has taken so far."""
        return self._core.lost(host.number)

    def _add_namespace(self, role: str) -> Namespace:
        namespace = Namespace(f"{self.name}-{role}")
        self._cleanup.callback(namespace.delete)  # first, in case `create` is interrupted halfway
        namespace.create()
        return namespace
