"""Running a scenario: a swarm forms, patches are published, and nodes come and go."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from random import Random

from p2psync.protocol.addresses import Address
from p2psync.protocol.messages import NO_ROUTE, NO_WEIGHTS_HOPS, Records
from p2psync.protocol.parts import chunk_size_for
from p2psync.simulator.clock import Clock
from p2psync.simulator.network import SimulatedNetwork
from p2psync.simulator.node import SimulatedNode, Traffic
from p2psync.simulator.results import Result, Spread, bound_seconds, share_needed, shared_link_seconds
from p2psync.simulator.scenario import Group, Scenario
from p2psync.simulator.shares import SIGNERS_SHARE, SimulatedShare, owners_share, workers_share
from p2psync.simulator.versions import Versions
from p2psync.swarm.config import Role
from p2psync.swarm.events import Received

_JOINING_SECONDS = 5.0  # in which the first nodes start
_FORMING_SECONDS = 20.0  # before the first publication
_STALL_SECONDS = 90.0  # longer than any ban or back-off
_STEP_SECONDS = 0.25
_AUDIT_SLACK_BYTES = 1 << 16  # for control messages that were on their way at the start


@dataclass
class _Lifetime:
    """When one node comes and goes, and when it reached each version, by the clock."""

    node: SimulatedNode
    joins_at: float
    is_newcomer: bool
    leaves_at: float = math.inf
    reached: list[tuple[int, float]] = field(default_factory=list)  # versions, and when

    def time_of(self, version: int) -> float | None:
        return next((at for held, at in self.reached if held >= version), None)


def simulate(scenario: Scenario, on_progress: Callable[[float], None] = lambda share: None) -> Result:
    # Nearly every object lives as long as the run, so the collector would only walk them again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return Run(scenario).run(on_progress)
    finally:
        if was_collecting:
            gc.enable()


class Run:
    """One simulation of a scenario. It plans every arrival, departure and publication, and then runs the clock.

    It owns the clock, the network and the nodes. `simulate` makes one and calls `run`.
    """

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self.clock = Clock()
        self._random = Random(scenario.seed)
        self._network = SimulatedNetwork(scenario, self.clock, self._random)
        hosts = scenario.source.count
        versions = Versions(scenario.model, hosts if scenario.has_shares else 0)
        self._versions = versions
        self.source = self._trainers_node("trainer", SIGNERS_SHARE if hosts > 1 else None)
        shares = [owners_share(number, hosts, versions.segments) for number in range(hosts if hosts > 1 else 0)]
        self.owners = [self._trainers_node("owner", share) for share in shares]
        self._shares = cache(partial(workers_share, segments=versions.segments))
        self.introducer: SimulatedNode | None = None
        self.lives: dict[SimulatedNode, _Lifetime] = {}
        self._published_at = [_FORMING_SECONDS + number * (scenario.step or 0) for number in range(scenario.patches)]
        self._last_planned = self._published_at[-1]
        for node in (self.source, *self.owners):
            self._cut(node)
        for group in scenario.groups:
            self._populate(group)
        self._entry = self._invite_addresses()
        for node in (self.source, *self.lives):
            is_first = node is self.source or node.address in self._entry
            self.clock.at(0.0 if is_first else self.lives[node].joins_at, node.start, self._entry)
        for owner in self.owners:
            self.clock.at(0.0, lambda owner=owner: owner.start([self.source.address], self.source.id))
        self.clock.at(_FORMING_SECONDS, self._start_counting)
        for moment in self._published_at:
            self.clock.at(moment, self._publish)

    def run(self, on_progress: Callable[[float], None]) -> Result:
        """Runs until every honest node that stays has the last version, or until nothing moves any more."""
        slowest = min(min(it.upload, it.download) for it in (self._scenario.source, *self._scenario.groups))
        patience = max(_STALL_SECONDS, min(16 * chunk_size_for(self._scenario.patch) / slowest, 20 * _STALL_SECONDS))
        progress = 0
        progress_at = 0.0
        work = self._useful_work()
        while self.clock.now < self._published_at[-1] or self._unfinished():
            self.clock.run_until(self.clock.now + _STEP_SECONDS)
            useful = sum(node.swarm.counters().useful_bytes for node in self._started())
            if useful > progress:
                progress = useful
                progress_at = self.clock.now
            if self.clock.now > max(progress_at, self._last_planned) + patience:
                break
            on_progress(min(useful / work, 1.0))
        result = self._result()
        self._audit(result)
        return result

    def _trainers_node(self, role: Role, share: SimulatedShare | None) -> SimulatedNode:
        versions = self._versions
        return SimulatedNode(
            self._network, versions, self._scenario.source, versions.first, lambda _: None, role, share
        )

    def _publish(self) -> None:
        """Encoding takes no time, nor does the signer's exchange with its owners."""
        patch = self._versions.add(self._scenario.patch)
        for node in (self.source, *self.owners):
            node.produce(patch)
        for part, owner in zip(patch.parts, patch.owners, strict=True):
            if owner is not None:
                self.source.handle(Received(self.owners[owner].id, Records([part.raw])))
        for node in (self.source, *self.owners):
            node.commit(patch)

    def _invite_addresses(self) -> list[Address]:
        """The introducer's, or else the source's. If that cannot be dialled, that of one node which can."""
        if self._scenario.introducer:
            group = Group("introducer", rtt=self._scenario.source.rtt)
            self.introducer = SimulatedNode(self._network, self._versions, group, None, lambda _: None, "relay")
            self.clock.at(0.0, self.introducer.start, [])
            return [self.introducer.address]
        if not self._scenario.source.nat:
            return [self.source.address]
        public = [node for node, life in self.lives.items() if not (node.group.nat or life.is_newcomer)]
        public.sort(key=lambda node: (-self.lives[node].leaves_at, node.group.behaviour != "honest"))
        return [node.address for node in public[:1]]

    def _populate(self, group: Group) -> None:
        for number in range(group.count):
            joins_at = _JOINING_SECONDS * self._random.random() if group.joins is None else self._moment(group.joins)
            life = self._add(group, number, joins_at, is_newcomer=group.joins is not None)
            if group.lifetime is not None:  # their ages are spread evenly, as in a fleet that has run for long
                replaced_at = max(joins_at, _FORMING_SECONDS) + group.lifetime * (number + 0.5) / group.count
                while replaced_at < min(self._published_at[-1], life.leaves_at):
                    self._plan_exit(life, replaced_at)
                    life = self._add(group, number, replaced_at, is_newcomer=True)
                    replaced_at += group.lifetime

    def _add(self, group: Group, number: int, joins_at: float, is_newcomer: bool) -> _Lifetime:
        start = None if is_newcomer else self._versions.first
        share = None if group.parts == 1 else self._shares(number % group.parts, group.parts)
        node = SimulatedNode(self._network, self._versions, group, start, self._note_version, share=share)
        life = _Lifetime(node, joins_at, is_newcomer)
        self.lives[node] = life
        self._cut(node)
        if group.vanishes is not None:
            self._plan_exit(life, _FORMING_SECONDS + group.vanishes)
        return life

    def _plan_exit(self, life: _Lifetime, moment: float) -> None:
        life.leaves_at = moment
        self.clock.at(moment, setattr, life.node.links, "is_gone", True)

    def _cut(self, node: SimulatedNode) -> None:
        start = node.group.cut_from
        end = node.group.cut_until
        if start is not None:
            node.links.cut = (self._moment(start), math.inf if end is None else self._moment(end))

    def _moment(self, seconds: float) -> float:
        """Turns a scenario's time into the clock's. The run does not give up before it."""
        self._last_planned = max(self._last_planned, _FORMING_SECONDS + seconds)
        return _FORMING_SECONDS + seconds

    def _note_version(self, node: SimulatedNode) -> None:
        self.lives[node].reached.append((node.version, self.clock.now))

    def _started(self) -> list[SimulatedNode]:
        return [node for node, life in self.lives.items() if life.joins_at <= self.clock.now]

    def _stayers(self) -> list[_Lifetime]:
        return [it for it in self.lives.values() if it.leaves_at == math.inf and it.node.group.behaviour == "honest"]

    def _unfinished(self) -> list[_Lifetime]:
        return [life for life in self._stayers() if life.node.version <= self._scenario.patches]

    def _useful_work(self) -> int:
        patches = self._scenario.patch * self._scenario.patches
        copies = sum(group.count / group.parts for group in self._scenario.groups)
        newcomers = sum(life.is_newcomer / node.group.parts for node, life in self.lives.items())
        return max(int(copies * patches + newcomers * self._versions.snapshot_bytes), 1)

    def _start_counting(self) -> None:
        for node in (self.source, *self.owners, *self.lives):
            node.traffic = Traffic()
            node.links.delivered_from = 0
            node.links.delivered_to = 0

    def _result(self) -> Result:
        scenario = self._scenario
        nodes = self._started()
        counters = [node.swarm.counters() for node in nodes]
        control = sum(node.traffic.control_bytes_received for node in (self.source, *self.owners, *nodes))
        sent = sum(node.traffic.chunk_bytes_sent for node in (self.source, *self.owners))
        # The swarm forms with version 1, so the first patch makes version 2.
        spreads = [self._spread(version, at) for version, at in enumerate(self._published_at, 2)]
        return Result(
            patches=spreads[scenario.warm_up :],
            newcomers=self._newcomers(),
            source_copies=sent / (scenario.patch * scenario.patches),
            retransmissions=sum(it.retransmissions for it in counters),
            received_bytes=control + sum(node.traffic.data_bytes_received for node in nodes),
            useful_bytes=sum(it.useful_bytes for it in counters),
            left={
                f"{life.node.name} ({life.node.group.name})": self._why_left(life.node) for life in self._unfinished()
            },
            region_copies=self._region_copies(),
        )

    def _region_copies(self) -> dict[str, float]:
        """The bytes that entered each region, over one copy of each patch and, if it had newcomers, of the weights."""
        scenario = self._scenario
        copies = {}
        for region in sorted({group.region for group in scenario.groups} - {""}):
            lives = [life for life in self.lives.values() if life.node.group.region == region]
            needed = self._versions.snapshot_bytes if any(life.is_newcomer for life in lives) else 0
            needed += scenario.patch * scenario.patches
            copies[region] = sum(life.node.traffic.imported_bytes for life in lives) / needed
        return copies

    def _spread(self, version: int, published_at: float) -> Spread:
        """Times the honest nodes that held a version when it was published, less those that left without it."""
        counted = []
        helpers = []
        for life in self.lives.values():
            was_ready = not life.is_newcomer or bool(life.reached and life.reached[0][1] <= published_at)
            has_stayed = life.leaves_at == math.inf or (life.node.group.lifetime and life.time_of(version))
            if was_ready and has_stayed and life.node.group.behaviour == "honest":
                counted.append(life)
            elif life.leaves_at > published_at:
                helpers.append(life.node.group)
        times = sorted(at - published_at for life in counted if (at := life.time_of(version)) is not None)
        groups = [life.node.group for life in counted]
        bound = bound_seconds(self._scenario.patch, self._scenario.source, groups, helpers)
        regions = {
            name: share_needed([it for it in groups if it.region == name]) for name in {it.region for it in groups}
        }
        shared = shared_link_seconds(self._scenario, regions, self._scenario.patch, is_relayed=True)
        return Spread(len(counted), max([bound, *shared.values()]), times)

    def _newcomers(self) -> Spread | None:
        lives = [it for it in self.lives.values() if it.is_newcomer and it.node.group.behaviour == "honest"]
        lives = [life for life in lives if life.reached or life.leaves_at == math.inf]
        if not lives:
            return None
        snapshot = self._versions.snapshot_bytes
        uplinks = sum(group.upload * group.count for group in (self._scenario.source, *self._scenario.groups))
        crowd = max(sum(other.joins_at == life.joins_at for other in lives) for life in lives)
        groups = [life.node.group for life in lives]
        slowest = min(group.download * group.parts for group in groups)
        bound = snapshot * max(1 / slowest, crowd / max(group.parts for group in groups) / uplinks)
        return Spread(len(lives), bound, sorted(life.reached[0][1] - life.joins_at for life in lives if life.reached))

    def _why_left(self, node: SimulatedNode) -> str:
        status = node.swarm.status()
        neighbours = [it for it in status.neighbours if not it.is_silent]
        if node.links.cut_off_until(self.source.links, self.clock.now) is not None:
            return "it is cut off from the source"
        if not self._entry:
            return "every node that is there from the start is behind NAT, so none can be dialled: try an introducer"
        if status.counters.bans:
            return "what its neighbours sent kept failing its hash"
        if not neighbours:
            return "it could not reach any peer, or keep a connection to one"
        if status.hops == NO_ROUTE:
            return "none of its neighbours has a route to the source"
        if status.hops >= NO_WEIGHTS_HOPS:
            return "it only reaches the source through the introducer, which holds no weights"
        return "its neighbours did not deliver what it asked for"

    def _audit(self, result: Result) -> None:
        """Checks the model itself: a link that carried more than its rate would make every figure too good."""
        seconds = self.clock.now - _FORMING_SECONDS
        for node in (self.source, *self.owners, *self.lives):
            links = node.links
            for carried, rate in [
                (links.delivered_from, node.group.uplink),
                (links.delivered_to, node.group.downlink),
            ]:
                if carried > rate * seconds + _AUDIT_SLACK_BYTES:
                    raise AssertionError(f"a link of {node.name} carried {carried / seconds:,.0f} of {rate:,.0f} B/s")
        # A limit lets a first burst through, and segments may be fewer bytes than a patch.
        is_limited = any(it.max_upload or it.max_download for it in (self._scenario.source, *self._scenario.groups))
        is_bounded = not is_limited and self._scenario.patch < self._versions.snapshot_bytes
        ratio = result.patches[0].ratio or 1
        if is_bounded and ratio < 1:
            raise AssertionError(f"a patch spread in {ratio:.2f} of the least time possible")
