"""A source and its receivers in network namespaces, for the benchmarks that spread a patch over real sockets."""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from p2psync.simulator.results import bound_seconds
from p2psync.simulator.scenario import Group
from simulations.netlab.availability import why_unavailable
from simulations.netlab.host import Host
from simulations.netlab.lab import open_lab
from simulations.netlab.link import Link, Nat

POLL_SECONDS = 0.02

_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Network:
    """The links of a source and its receivers, as a benchmark asks for them."""

    source_mbit: float
    receivers_mbit: tuple[float, ...]  # the uplink of each
    downlink_mbit: float | None = None
    rtt_ms: float = 0.0  # between any two hosts, with empty queues
    loss: float = 0.0  # in each direction
    congestion: str = "cubic"
    nat: bool = False  # each host, or the site, has a router of its own that does NAT
    relay: Literal["with weights", "without weights"] | None = None  # on a public host with the source's uplink
    site: int = 0  # how many of the last receivers share one router, and its uplink

    def bound_seconds(self, size: int) -> float:
        """No scheme spreads `size` bytes sooner. Headers are not counted: they alone make TCP take 1.046 times this."""
        downlink = (self.downlink_mbit or math.inf) * 1e6 / 8
        uplinks = (self.source_mbit, *self.receivers_mbit)
        source, *receivers = (Group(uplink=mbit * 1e6 / 8, downlink=downlink) for mbit in uplinks)
        return bound_seconds(size, source, receivers)


@dataclass(frozen=True)
class Testbed:
    """The hosts that were built for a `Network`."""

    network: Network
    source: Host
    receivers: list[Host]
    relay: Host | None = None


@dataclass(frozen=True)
class Delivery:
    """One version's way to all receivers. Bytes are the protocol's own, without TCP's headers and retransmissions."""

    seconds: float  # from publishing until the last receiver holds it, verified
    patch_bytes: int
    bound_seconds: float
    source_copies: float
    overhead: float  # duplicate and control bytes, as a share of all that the receivers received
    site_copies: float  # that passed the site's router inward, with all headers

    @property
    def ratio(self) -> float:
        return self.seconds / self.bound_seconds

    @property
    def mbit(self) -> float:
        return self.patch_bytes * 8e-6 / self.seconds

    def __str__(self) -> str:
        return (
            f"{self.patch_bytes / 1e6:.2f} MB in {self.seconds:.2f} s, {self.ratio:.2f} times the bound; "
            f"the source sent {self.source_copies:.2f} copies; {self.overhead:.1%} duplicate and control bytes"
        ) + (f"; {self.site_copies:.2f} copies entered the site" if self.site_copies else "")


@dataclass(frozen=True)
class Traffic:
    """Bytes so far: those that the source has sent, and those that all receivers together have received."""

    source_sent: int
    receivers_received: int
    into_site: int = 0


def delivery_of(network: Network, seconds: float, patch_bytes: int, before: Traffic, after: Traffic) -> Delivery:
    copies = (after.source_sent - before.source_sent) / patch_bytes
    useful = len(network.receivers_mbit) * patch_bytes / (after.receivers_received - before.receivers_received)
    site_copies = (after.into_site - before.into_site) / patch_bytes
    return Delivery(seconds, patch_bytes, network.bound_seconds(patch_bytes), copies, 1 - useful, site_copies)


@contextmanager
def open_testbed(network: Network) -> Iterator[Testbed]:
    if reason := why_unavailable():
        raise SystemExit(reason)
    with open_lab() as lab:

        def add(uplink: float, is_behind_nat: bool) -> Host:
            link = Link(uplink, network.downlink_mbit, network.loss, network.rtt_ms / 2)
            return lab.add_host(link, ip=[4], nat=Nat() if is_behind_nat else None, congestion=network.congestion)

        source = add(network.source_mbit, network.nat)
        with_a_router = len(network.receivers_mbit) - max(network.site - 1, 0)
        receivers = [add(uplink, network.nat) for uplink in network.receivers_mbit[:with_a_router]]
        first_of_site = receivers[-1]
        receivers += [lab.add_beside(first_of_site, network.congestion) for _ in range(network.site - 1)]
        relay = None if network.relay is None else add(network.source_mbit, is_behind_nat=False)
        yield Testbed(network, source, receivers, relay)


def wait_for(is_done: Callable[[], object], what: str, poll_seconds: float = POLL_SECONDS) -> None:
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while not is_done():
        if time.monotonic() > give_up_at:
            raise TimeoutError(f"waited {_PATIENCE_SECONDS} s for {what}")
        time.sleep(poll_seconds)


def run_from_command_line(description: str | None, spread: Callable[[Testbed, int, int], list[Delivery]]) -> None:
    """`spread` takes the bytes of a patch, and the number of versions."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--source-mbit", type=float, default=20)
    parser.add_argument("--receivers-mbit", type=float, nargs="+", default=[20] * 12, help="the uplink of each")
    parser.add_argument("--rtt-ms", type=float, default=0)
    parser.add_argument("--loss", type=float, default=0)
    parser.add_argument("--congestion", default="cubic")
    parser.add_argument("--patch-mb", type=float, default=10)
    parser.add_argument("--versions", type=int, default=3)
    given = parser.parse_args()
    network = Network(given.source_mbit, tuple(given.receivers_mbit), None, given.rtt_ms, given.loss, given.congestion)
    with open_testbed(network) as testbed:
        print(*spread(testbed, round(given.patch_mb * 1e6), given.versions), sep="\n")
