"""What a run measured, and the least time that any scheme could have taken."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from p2psync.simulator.scenario import Group, Scenario, SharedLink


def bound_seconds(size: float, source: Group, receivers: list[Group], helpers: Iterable[Group] = ()) -> float:
    """No scheme gets `size` bytes to these receivers sooner. `helpers` need not receive, but may upload."""
    sources = source.upload * (source.count + (source.count > 1))  # a signer could pass chunks on too
    if not receivers:
        return size / sources
    uplinks = sources + sum(group.upload for group in (*receivers, *helpers))
    slowest = min(group.download * group.parts for group in receivers)
    copies = sum(1 / group.parts for group in receivers)
    return size * max(share_needed(receivers) / sources, 1 / slowest, copies / uplinks)


def share_needed(receivers: list[Group]) -> float:
    """Returns a share of each patch that these nodes need at the least, between them. It takes one group for each."""
    return max(min(count / group.parts, 1.0) for group, count in Counter(receivers).items())


def shared_link_seconds(
    scenario: Scenario, copies: Mapping[str, float], size: float, is_relayed: bool = False
) -> dict[str, float]:
    """For each region, the least time in which its number of `copies` can cross the shared links on the way.

    If they are relayed, only one need leave the source's region.
    """
    home = scenario.source.region
    links = defaultdict(lambda: SharedLink(math.inf, math.inf), scenario.shared_links)
    away = [count for region, count in copies.items() if region != home]
    leaving = max(away, default=0) if is_relayed else sum(away)
    return {
        region: 0.0 if region == home else size * max(leaving / links[home].uplink, count / links[region].downlink)
        for region, count in copies.items()
    }


@dataclass
class Spread:
    """How one version reached the nodes that it was meant for."""

    nodes: int
    bound: float
    seconds: list[float]  # to each node that got it, in order

    def to_share(self, share: float) -> float | None:
        """The seconds until this share of the nodes had it. None if that many never did."""
        needed = max(math.ceil(share * self.nodes - 1e-9), 1)
        return self.seconds[needed - 1] if needed <= len(self.seconds) else None

    @property
    def ratio(self) -> float | None:
        """The time to the last node, as a multiple of the bound."""
        last = self.to_share(1)
        return None if last is None else last / self.bound


@dataclass
class Result:
    """The figures of one run, simulated or live."""

    patches: list[Spread]
    newcomers: Spread | None  # from joining to holding a version
    source_copies: float  # of each patch
    retransmissions: int
    received_bytes: int
    useful_bytes: int
    left: dict[str, str] = field(default_factory=dict)  # the nodes that did not converge, and why
    region_copies: dict[str, float] = field(default_factory=dict)  # of what each region needed, that entered it

    @property
    def worst(self) -> Spread:
        """The patch that spread worst. If no node held a version when a patch came, the newcomers' times instead."""
        timed = [spread for spread in self.patches if spread.nodes] or [self.newcomers or self.patches[0]]
        return max(timed, key=lambda spread: (spread.nodes - len(spread.seconds), spread.ratio or 0))

    @property
    def wasted_bytes(self) -> int:
        """Duplicates, damaged data and control messages."""
        return self.received_bytes - self.useful_bytes
