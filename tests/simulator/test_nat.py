"""Hole punching and relays without weights, on the simulator's routers. All times here are virtual."""

from collections import Counter
from dataclasses import replace

import pytest

from p2psync.protocol.messages import NO_WEIGHTS_HOPS
from p2psync.protocol.reach import Reach
from p2psync.simulator.network import SimulatedNetwork
from p2psync.simulator.run import Run, simulate
from p2psync.simulator.scenario import Group, SharedLink
from p2psync.swarm.events import Origin
from p2psync.swarm.peers import hole_punching, mesh, quotas
from tests.simulator.test_simulator import MBIT, finished, one_connection_mbit, swarm

PUNCHABLE = Group(nat="punchable", uplink=20 * MBIT, rtt=0.02)
STRICT = replace(PUNCHABLE, nat=True)
PUBLIC = replace(PUNCHABLE, nat=False)


@pytest.fixture
def punches(monkeypatch):
    """The time, the node and the action of each."""
    made = []
    punch = SimulatedNetwork.punch

    def note(network, node, action):
        made.append((network.clock.now, node, action))
        punch(network, node, action)

    monkeypatch.setattr(SimulatedNetwork, "punch", note)
    return made


def test_nodes_behind_nat_are_a_swarm_and_their_introducer_gets_no_weights():
    run, result = finished(swarm(replace(PUNCHABLE, count=14), patch_mb=8, introducer=True))
    assert result.worst.ratio < 1.6
    assert result.source_copies < 1.3
    assert run.introducer.traffic.data_bytes_received == 0
    for status in (node.swarm.status() for node in (run.source, *run.lives)):
        assert status.reach is Reach.PUNCHED
        assert {it.origin for it in status.neighbours if it.holds_weights} == {Origin.PUNCHED}
        assert status.hops <= 2


def test_reports_take_any_way_but_the_introducer_and_that_if_there_is_none():
    run = Run(swarm(replace(PUNCHABLE, count=3), replace(STRICT, count=1), patch_mb=0.01, introducer=True))
    run.clock.run_until(70)
    *others, strict = run.lives
    assert len(run.introducer.swarm.reports()) == 1
    assert len(run.source.swarm.reports()) == 5
    assert strict.swarm.status().hops == NO_WEIGHTS_HOPS + 1
    assert "can only dial out" in strict.swarm.status().why_stranded
    assert [node.swarm.status().why_stranded for node in (run.source, run.introducer, *others)] == [None] * 5


def test_a_run_says_why_a_strict_node_is_left_behind():
    result = simulate(swarm(replace(STRICT, count=1), source=PUNCHABLE, patch_mb=0.01, introducer=True))
    assert ["holds no weights" in why for why in result.left.values()] == [True]


def test_a_pair_that_cannot_be_punched_stops_trying_and_is_fed_by_others(punches):
    run, _ = finished(swarm(replace(PUNCHABLE, count=3), replace(STRICT, count=2), source=PUBLIC, patch_mb=0.1))
    run.clock.run_until(600)
    failed = [(at, node, punch) for at, node, punch in punches if node.group.nat is True]
    assert max(Counter((node, punch.peer) for _, node, punch in failed).values()) <= 2 * hole_punching.TRIES
    assert len([at for at, _, _ in failed if at > 120]) <= 6
    assert [node.swarm.status().reach for node in run.lives] == [Reach.PUNCHED] * 3 + [Reach.STRICT] * 2


def test_reachable_uplinks_serve_the_strict_nodes_without_holding_up_the_rest():
    groups = replace(PUNCHABLE, count=9), PUBLIC, replace(STRICT, count=6)
    run, result = finished(swarm(*groups, source=PUBLIC, patch_mb=6))
    times = {node: life.time_of(2) - 20 for node, life in run.lives.items()}
    assert max(at for node, at in times.items() if node.group.nat is not True) < 2 * result.worst.bound
    assert result.worst.ratio < 4.4  # two uplinks must send six copies, and the source one more


def test_a_punched_connection_is_widened_on_a_lossy_path():
    link = replace(PUNCHABLE, uplink=100 * MBIT, rtt=0.1, loss=0.01)
    _, result = finished(swarm(link, patch_mb=30, introducer=True))
    assert 30e6 / result.worst.seconds[0] / MBIT > 4 * one_connection_mbit(30_000_000, loss=0.01)


def test_members_introduce_each_other_once_the_introducer_is_gone():
    run = Run(swarm(replace(PUNCHABLE, count=5), patch_mb=0.1, introducer=True, reset_every=30, patches=2, step=60))
    run.clock.at(15, setattr, run.introducer.links, "is_gone", True)
    assert run.run(lambda share: None).left == {}
    assert min(len(node.swarm.status().neighbours) for node in run.lives) >= 3


def test_a_full_introducer_serves_a_larger_swarm_in_turns(monkeypatch):
    monkeypatch.setattr(mesh, "MAX_NEIGHBOURS", 8)
    monkeypatch.setattr(quotas, "_KEPT_WITHOUT_WEIGHTS", 4)
    run, _ = finished(swarm(replace(PUNCHABLE, count=24), patch_mb=0.01, introducer=True))
    assert len(run.introducer.swarm.status().neighbours) <= 8


def test_a_node_without_the_features_is_a_full_member_and_is_never_introduced(punches):
    run = Run(swarm(replace(PUNCHABLE, count=4), source=PUBLIC, patch_mb=1))
    old = next(iter(run.lives))
    old.features = frozenset()
    assert run.run(lambda share: None).left == {}
    assert punches
    assert not any(node is old or punch.peer == old.id for _, node, punch in punches)


def test_a_strict_site_counts_as_short_of_sources_however_large_it_is():
    office = replace(STRICT, count=7, region="office", rtt=0.001)
    run, _ = finished(swarm(office, source=PUBLIC, patch_mb=0.01, shared_links={"office": SharedLink()}))
    assert {len(node.swarm.status().neighbours) for node in run.lives} == {7}
    assert all(neighbour.has_few_sources for neighbour in run.source.swarm._state.neighbours.values())
