"""Other ways to send the same version over the same links, and what each does to a training run.

These are worked out, not simulated, and in their favour: perfect pipelining, no slow start, no control messages, and
as many connections as loss calls for. They pay only for TCP's headers, for distance and for shared links.
"""

import heapq
import math
from collections import Counter
from dataclasses import dataclass, replace

from p2psync.protocol.parts import chunk_size_for
from p2psync.simulator.congestion import MSS
from p2psync.simulator.links import PACKET_OVERHEAD
from p2psync.simulator.results import Result, Spread, shared_link_seconds
from p2psync.simulator.scenario import Group, Scenario

_WIRE_BYTES_PER_BYTE = 1 + PACKET_OVERHEAD / MSS
_FAN_OUTS = (2, 3, 4, 8)


@dataclass(frozen=True)
class Scheme:
    """One way to send a version, and when each node would have it."""

    id: str  # for programs, since the name's words may change
    name: str
    size: int  # that each node receives for a version
    spread: Spread

    def staleness(self, step: float) -> float | None:
        """How many steps behind the last node is when it switches, if the trainer never waits."""
        last = self.spread.to_share(1)
        return None if last is None else last / step

    def waiting_share(self, step: float) -> float | None:
        """The share of a run's time that the trainer waits, if it waits for every node after each step."""
        last = self.spread.to_share(1)
        return None if last is None else last / (last + step)


def compare(scenario: Scenario, result: Result) -> list[Scheme]:
    """Lists p2psync's result, and then the other schemes on the same links.

    Like the others, p2psync is taken with no backlog: by its worst patch that did not wait for an earlier one.
    """
    patches = [spread for spread in result.patches if spread.nodes]
    if not patches:
        return []
    ours = replace(result, patches=_before_backlog(patches, scenario.step or 0)).worst
    timed = [it for it in scenario.groups if it.behaviour == "honest" and it.vanishes is None]
    from_the_start = [group for group in timed if group.joins is None]
    receivers = [group for group in from_the_start or timed for _ in range(group.count)]
    trees = {fan_out: _tree(scenario, receivers, fan_out) for fan_out in _FAN_OUTS}
    fan_out = min(trees, key=lambda fan_out: trees[fan_out][-1])

    def scheme(id: str, name: str, size: int, seconds: list[float]) -> Scheme:
        return Scheme(id, name, size, Spread(len(receivers), ours.bound, sorted(seconds)))

    return [
        Scheme("p2psync", "p2psync", scenario.patch, ours),
        scheme("tree", f"patches down a relay tree, {fan_out} wide", scenario.patch, trees[fan_out]),
        scheme("server", "patches from one server", scenario.patch, _one_server(scenario, receivers, scenario.patch)),
        scheme(
            "dense", "dense weights from one server", scenario.model, _one_server(scenario, receivers, scenario.model)
        ),
    ]


def _before_backlog(patches: list[Spread], step: float) -> list[Spread]:
    """The patches up to the first that was still on its way when the next was published."""
    for count, spread in enumerate(patches, 1):
        if (spread.to_share(1) or math.inf) > step:
            return patches[:count]
    return patches


def _one_server(scenario: Scenario, receivers: list[Group], size: int) -> list[float]:
    """Works out the seconds to each receiver, from the source alone.

    The uplink is shared evenly, and what a slow downlink cannot take goes to the others.
    """
    source = scenario.source
    waiting = sorted(receivers, key=lambda group: group.download)
    left = [size * _WIRE_BYTES_PER_BYTE] * len(waiting)
    shared = shared_link_seconds(scenario, Counter(group.region for group in receivers), size * _WIRE_BYTES_PER_BYTE)
    now = 0.0
    seconds = []
    while waiting:
        rates = []
        spare = source.upload
        for number, group in enumerate(waiting):
            rates.append(min(group.download, spare / (len(waiting) - number)))
            spare -= rates[-1]
        passed = left[-1] / rates[-1]
        left = [bytes_left - rate * passed for bytes_left, rate in zip(left, rates, strict=True)]
        now += passed
        while left and left[-1] < 1:
            left.pop()
            group = waiting.pop()
            seconds.append(max(now, shared[group.region]) + scenario.rtt_between(source, group) / 2)
    return seconds


def _tree(scenario: Scenario, receivers: list[Group], fan_out: int) -> list[float]:
    """Works out the seconds to each receiver, down a tree of relays.

    The fastest nodes that can be dialled are nearest the root, and each passes a chunk on as soon as it has it.
    """
    size = scenario.patch * _WIRE_BYTES_PER_BYTE
    chunk = min(chunk_size_for(scenario.patch), scenario.patch)
    order = sorted(receivers, key=lambda group: (bool(group.nat), -group.upload))
    shared = shared_link_seconds(
        scenario, dict.fromkeys((group.region for group in receivers), 1), size, is_relayed=True
    )
    parents = [(0, scenario.source, math.inf, 0.0)]
    seconds = []
    placed = 0
    while placed < len(order):
        _, parent, parent_rate, parent_start = heapq.heappop(parents)
        children = order[placed : placed + fan_out]
        for child in children:
            rate = min(parent_rate, parent.upload / len(children), child.download)
            start = parent_start + scenario.rtt_between(parent, child) / 2
            seconds.append(start + max(size / rate, shared[child.region]))
            placed += 1
            heapq.heappush(parents, (placed, child, rate, start + chunk / rate))
    return sorted(seconds)
