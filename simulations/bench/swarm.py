"""The swarm's figures in docs/performance.md: simulated ones, real ones, and how far the two agree."""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import combinations
from multiprocessing import get_context
from unittest import mock

from p2psync.codec.pool import available_threads
from p2psync.simulator.loading import load_scenario
from p2psync.simulator.results import Result
from p2psync.simulator.run import simulate
from p2psync.simulator.scenario import Group, Scenario
from simulations.bench.introducer import visit_introducer
from simulations.bench.loopback import loopback
from simulations.bench.plain_tcp import LOSSY_LINK, one_tcp_connection
from simulations.bench.spread import spread
from simulations.bench.testbed import Delivery, Network, open_testbed
from simulations.bench.torrent import spread_with_libtorrent
from simulations.netlab.availability import why_unavailable

_MBIT = 1e6 / 8
_SEEDS = range(5)
_REAL_VERSIONS = 3


def _over_seeds(scenario: Scenario) -> list[Result]:
    with ProcessPoolExecutor(available_threads(), get_context("fork")) as pool:
        results = list(pool.map(simulate, [replace(scenario, seed=seed) for seed in _SEEDS]))
    if left := [result.left for result in results if result.left]:
        raise SystemExit(f"nodes were left behind: {left}")
    return results


def _describe(results: list[Result], patch: int | None = None) -> str:
    ratios = [(it.worst if patch is None else it.patches[patch]).ratio or 0 for it in results]
    wasted = max(it.wasted_bytes / it.received_bytes for it in results)
    copies = max(it.source_copies for it in results)
    each = ", ".join(f"{ratio:.3f}" for ratio in ratios)
    return f"{max(ratios):.2f} times the bound ({each}); {copies:.2f} copies from the source; {wasted:.2%} wasted"


def even() -> None:
    print("100 nodes at 50 Mbit/s:", _describe(_over_seeds(Scenario(groups=(Group(count=100),)))))


def thousand() -> None:
    started = time.monotonic()
    result = simulate(Scenario(groups=(Group(count=1000),)))
    print(f"1,000 nodes at 50 Mbit/s: {_describe([result])}; simulated in {time.monotonic() - started:.0f} s")


def mixed() -> None:
    groups = tuple(Group(count=count, uplink=mbit * _MBIT) for count, mbit in [(10, 1000), (40, 100), (50, 20)])
    results = _over_seeds(Scenario(source=Group(uplink=1000 * _MBIT), groups=groups, patches=2, step=16))
    print("100 nodes with mixed uplinks, first patch:", _describe(results, 0))
    print("100 nodes with mixed uplinks, second patch:", _describe(results, 1))


def vanishing() -> None:
    groups = (Group(count=70), Group(count=30, vanishes=11.2))
    print("100 nodes, of which 30 vanish:", _describe(_over_seeds(Scenario(groups=groups))))


def spot() -> None:
    scenario = load_scenario("spot-fleet")
    for name, results in [
        ("Spot fleet", _over_seeds(scenario)),
        ("The same with slow start after idle, one seed", [simulate(replace(scenario, slow_start_after_idle=True))]),
    ]:
        ready = max(seconds for it in results if it.newcomers for seconds in it.newcomers.seconds)
        median = statistics.median(patch.ratio or 0 for it in results for patch in it.patches)
        print(f"{name}: {_describe(results)}; the median patch {median:.2f}; newcomers ready in {ready:.0f} s")


def punchable() -> None:
    hidden = Group(nat="punchable")
    scenario = Scenario(source=hidden, groups=(replace(hidden, count=40),), introducer=True)
    print("40 nodes and their source, all behind punchable NAT:", _describe(_over_seeds(scenario)))


def strict() -> None:
    results = _over_seeds(Scenario(groups=(Group(count=27, nat="punchable"), Group(), Group(count=12, nat=True))))
    # The strict nodes are the last by far, since they cannot be done in under six times the bound.
    others = max(it.worst.seconds[27] / it.worst.bound for it in results)
    print(f"40 nodes, of which 12 are strict: {_describe(results)}; the other 28 in {others:.2f}")


def crowd() -> None:
    hidden = Group(nat="punchable")
    scenario = Scenario(source=hidden, groups=(replace(hidden, count=1000),), introducer=True, patch=10_000_000)
    result = simulate(replace(scenario, patches=2, warm_up=1, step=60))
    print(f"1,000 nodes behind NAT, with one relay without weights: {_describe([result])}; {len(result.left)} left")


def sites() -> None:
    near = Group(rtt=0.002)
    for sizes in [(5, 5, 5, 5), (12, 12), (20, 20)]:
        groups = tuple(replace(near, count=size, region=f"region {number}") for number, size in enumerate(sizes))
        pairs = combinations(["", *(group.region for group in groups)], 2)
        scenario = Scenario(
            source=near, groups=groups, distances={frozenset(pair): 0.08 for pair in pairs}, patch=30_000_000
        )
        with_sites = _over_seeds(scenario)
        with mock.patch("p2psync.swarm.peers.mesh.find_site"):  # the simulations' processes are forks of this one
            without = _over_seeds(scenario)
        for name, results in [(f"{len(sizes)} regions of {sizes[0]} nodes", with_sites), ("  with no sites", without)]:
            entered = max(copies for it in results for copies in it.region_copies.values())
            print(f"{name}: {_describe(results)}; {entered:.2f} copies entered a region")


def _real(network: Network, patch_bytes: int, with_libtorrent: bool = False) -> list[Delivery]:
    """Also simulates the same links, and the same run of versions."""
    with open_testbed(network) as testbed:
        ours = spread(testbed, patch_bytes, _REAL_VERSIONS)
        theirs = spread_with_libtorrent(testbed, patch_bytes, _REAL_VERSIONS) if with_libtorrent else []
    for name, deliveries in [("p2psync", ours), ("libtorrent", theirs)]:
        for delivery in deliveries:
            print(f"  {name}: {delivery}")
    link = Group(rtt=max(network.rtt_ms, 0.5) / 1e3, loss=network.loss)
    seconds = statistics.mean(delivery.seconds for delivery in ours)
    scenario = Scenario(
        source=replace(link, uplink=network.source_mbit * _MBIT),
        groups=tuple(replace(link, uplink=mbit * _MBIT) for mbit in network.receivers_mbit),
        patch=patch_bytes,
        patches=1 + _REAL_VERSIONS,
        warm_up=1,
        step=60,
    )
    simulated = statistics.mean(patch.seconds[-1] for result in _over_seeds(scenario) for patch in result.patches)
    print(f"  real {seconds:.2f} s, simulated {simulated:.2f} s: {simulated / seconds - 1:+.0%}")
    return ours


def twelve() -> None:
    print("12 real receivers at 20 Mbit/s:")
    _real(Network(20, (20,) * 12), 10_000_000, with_libtorrent=True)


def lossy() -> None:
    print("Two real nodes at 100 Mbit/s, 1% loss and 100 ms:")
    ours = statistics.mean(delivery.mbit for delivery in _real(LOSSY_LINK, 20_000_000))
    for congestion in ("cubic", "reno"):
        one = one_tcp_connection(LOSSY_LINK, congestion, seconds=20).mbit
        print(f"  {ours:.1f} Mbit/s, {ours / one:.1f} times the {one:.2f} of one {congestion} connection")


def uneven() -> None:
    print("Five real receivers with uplinks of 10 to 50 Mbit/s, and 40 ms:")
    _real(Network(50, (50, 30, 20, 20, 10), rtt_ms=40), 15_000_000)


def _real_only(title: str, network: Network) -> None:
    print(title)
    with open_testbed(network) as testbed:
        for delivery in spread(testbed, 10_000_000, _REAL_VERSIONS):
            print(f"  {delivery}")


def nat() -> None:
    six = Network(20, (20,) * 6, nat=True, relay="with weights")
    _real_only("A source and 6 real receivers, each behind its own NAT, and a relay:", six)
    twelve = Network(20, (20,) * 12, nat=True, relay="without weights")
    _real_only("A source and 12 real receivers, each behind its own NAT, and a relay without weights:", twelve)


def site() -> None:
    office = Network(20, (20,) * 8, nat=True, relay="without weights", site=5)
    _real_only("8 real receivers behind NAT, of which 5 share one router:", office)
    region = Network(20, (20,) * 12, rtt_ms=40, site=10)
    _real_only("12 real receivers with public addresses, of which 10 are 40 ms from the rest:", region)


def introducer() -> None:
    visit = visit_introducer(1000)
    print(f"A real relay without weights introduced {visit.introduced:,} members in {visit.peak_bytes / 1e6:.0f} MB")


def local() -> None:
    for it in loopback():
        rates = [("finished", it.encoded_mb_per_s), ("still being encoded", it.encoding_mb_per_s)]
        ours = "; ".join(f"{name} {rate:.0f} MB/s, {rate / it.stock_mb_per_s:.1f} times" for name, rate in rates)
        print(f"Loopback, beside a stock stream's {it.stock_mb_per_s:.0f} MB/s: a patch that is {ours}")


_NEED_ROOT = [twelve, lossy, uneven, nat, site]
_CASES: dict[str, Callable[[], None]] = {
    case.__name__: case
    for case in [
        even,
        mixed,
        vanishing,
        spot,
        thousand,
        punchable,
        strict,
        crowd,
        sites,
        *_NEED_ROOT,
        introducer,
        local,
    ]
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(_CASES)}; by default all")
    names = parser.parse_args().cases or list(_CASES)
    if unknown := set(names) - _CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}")
    for name in names:
        if _CASES[name] in _NEED_ROOT and (reason := why_unavailable()):
            print(f"Skipped {name}: {reason}")
        else:
            _CASES[name]()


if __name__ == "__main__":
    main()
