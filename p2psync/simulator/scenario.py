"""What to simulate. Rates are in bytes a second, sizes in bytes and times in seconds from the first publication."""

from dataclasses import dataclass, field
from typing import Literal

Behaviour = Literal["honest", "slow", "lying", "corrupt", "silent", "boasting", "trickling", "greedy", "flooding"]
NatKind = bool | Literal["punchable"]  # True is a strict NAT


@dataclass(frozen=True)
class Group:
    """Nodes that are alike."""

    name: str = "nodes"
    count: int = 1
    uplink: float = 50e6 / 8
    downlink: float = 1e9 / 8
    rtt: float = 0.08
    jitter: float = 0.0
    loss: float = 0.0
    buffer: float = 0.1
    max_upload: float | None = None
    max_download: float | None = None
    region: str = ""
    nat: NatKind = False
    behaviour: Behaviour = "honest"
    joins: float | None = None  # with an empty home
    vanishes: float | None = None
    lifetime: float | None = None  # after which each is replaced by a newcomer
    cut_from: float | None = None
    cut_until: float | None = None
    parts: int = 1  # each node holds one of so many equal parts of the model, in turn

    @property
    def upload(self) -> float:
        """The most that it can send: its link, or its limit."""
        return min(self.uplink, self.max_upload or self.uplink)

    @property
    def download(self) -> float:
        return min(self.downlink, self.max_download or self.downlink)


@dataclass(frozen=True)
class SharedLink:
    """The one link between a region and the rest. Its nodes reach each other without it, and share any NAT."""

    uplink: float = 1e12 / 8
    downlink: float = 1e12 / 8


@dataclass(frozen=True)
class Scenario:
    """The nodes, their links and the patches of one run. docs/simulation.md explains each field."""

    name: str = "default"
    description: str = ""
    source: Group = Group("source")
    groups: tuple[Group, ...] = (Group(count=30),)
    distances: dict[frozenset[str], float] = field(default_factory=dict)
    shared_links: dict[str, SharedLink] = field(default_factory=dict)  # by region
    introducer: bool = False  # the invite names a relay without weights
    patch: int = 140_000_000
    model: int = 14_000_000_000
    patches: int = 1
    warm_up: int = 0  # of the patches, how many are not timed
    step: float | None = None
    drop: float = 0.0
    corrupt: float = 0.0
    reset_every: float | None = None
    slow_start_after_idle: bool = True
    seed: int = 0

    @property
    def nodes(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def has_shares(self) -> bool:
        """Whether any node holds only part of the model, so that patches have format 2."""
        return self.source.count > 1 or any(group.parts > 1 for group in self.groups)

    def rtt_between(self, one: Group, other: Group) -> float:
        return self.distances.get(frozenset((one.region, other.region)), max(one.rtt, other.rtt))
