"""The simulator's model, and the protocol's behaviour in it. All times here are virtual."""

from dataclasses import replace
from random import Random

import pytest
from msgspec import structs

from p2psync.protocol.messages import Status
from p2psync.simulator import links
from p2psync.simulator.clock import Clock
from p2psync.simulator.compare import compare
from p2psync.simulator.run import Run, simulate
from p2psync.simulator.scenario import Group, Scenario
from p2psync.swarm.peers import address_book, mesh

MBIT = 1e6 / 8


def swarm(*groups, source=None, patch_mb=4, **rest):
    patch = int(patch_mb * 1e6)
    return Scenario(source=source or replace(groups[0], count=1), groups=groups, patch=patch, **rest)


def finished(scenario):
    run = Run(scenario)
    result = run.run(lambda share: None)
    assert result.left == {}
    return run, result


def one_connection_mbit(size, uplink=100, downlink=1000, rtt=0.1, loss=0.0):
    clock = Clock()
    done = []
    ends = [links.HostLinks(links.LinkQueue(uplink * MBIT), links.LinkQueue(downlink * MBIT), 0.1) for _ in range(2)]
    pipe = links.Pipe(clock, Random(0), *ends, links.Route(rtt, 0, loss, True), lambda _: done.append(clock.now))
    pipe.send_bulk(size, "data")
    clock.run_until(1e4)
    return size / done[0] / MBIT


def test_a_connection_is_held_to_its_narrower_link_less_headers():
    assert 90 < one_connection_mbit(200_000_000, rtt=0.02) < 100 / 1.045
    assert 18 < one_connection_mbit(40_000_000, downlink=20, rtt=0.02) < 20 / 1.045


@pytest.mark.parametrize(("loss", "rtt"), [(0.01, 0.1), (0.01, 0.05), (0.002, 0.02)])
def test_loss_holds_a_connection_to_the_square_root_law(loss, rtt):
    law = 1.22 * 1448 / (rtt * loss**0.5) / MBIT
    assert one_connection_mbit(40_000_000, rtt=rtt, loss=loss) == pytest.approx(law, rel=0.3)


def test_a_link_that_carries_more_than_its_rate_is_caught(monkeypatch):
    carry = links.LinkQueue.carry
    monkeypatch.setattr(links.LinkQueue, "carry", lambda line, size, now: carry(line, size / 2, now))
    with pytest.raises(AssertionError, match=r"a link of node-0 carried"):
        simulate(swarm(Group(count=1, uplink=10 * MBIT, rtt=0.01)))


def test_a_swarm_costs_the_source_about_one_copy_and_beats_the_other_schemes():
    scenario = swarm(Group(count=20, uplink=20 * MBIT, rtt=0.02), patch_mb=15)
    _, result = finished(scenario)
    assert 1.07 < result.worst.ratio < 1.4
    assert result.source_copies < 1.25
    assert result.wasted_bytes < 0.02 * result.received_bytes
    ours, tree, server, dense = (scheme.spread.ratio for scheme in compare(scenario, result))
    assert ours < 2 < tree < 20 < server < dense


def test_a_tiny_patch_is_pushed_to_all_neighbours_at_once():
    _, result = finished(swarm(Group(count=5, rtt=0.2), patch_mb=0.01))
    assert result.worst.seconds[-1] < 0.15
    assert result.source_copies == 5


def test_latecomers_and_early_nodes_end_with_as_many_neighbours():
    run, _ = finished(swarm(Group(count=50), patch_mb=0.01))
    degrees = [len(node.swarm._state.neighbours) for node in (run.source, *run.lives)]
    assert mesh.USUAL_NEIGHBOURS - 2 <= min(degrees) <= max(degrees) <= 1.5 * mesh.USUAL_NEIGHBOURS


def test_a_fast_node_takes_more_neighbours():
    slow = Group(count=24, uplink=5 * MBIT, rtt=0.02)
    fast = Group(count=1, uplink=200 * MBIT, rtt=0.02)
    run, _ = finished(swarm(slow, fast, patch_mb=5))
    assert len(list(run.lives)[-1].swarm._state.neighbours) > 1.5 * mesh.USUAL_NEIGHBOURS


@pytest.mark.parametrize(("loss", "least", "most"), [(0.01, 9, 16), (0, 1, 1)])
def test_connections_are_added_only_where_they_help(loss, least, most):
    link = Group(count=1, uplink=100 * MBIT, rtt=0.1 if loss else 0.001, loss=loss)
    run, _ = finished(swarm(link, patch_mb=30))
    assert least <= next(iter(run.source.swarm._state.neighbours.values())).connections <= most


def test_the_end_that_was_dialled_and_the_end_that_dialled_can_both_widen():
    link = Group(count=1, uplink=100 * MBIT, rtt=0.1, loss=0.01)
    for source, node in [(replace(link, nat=True), link), (link, replace(link, nat=True))]:
        _, result = finished(swarm(node, source=source, patch_mb=30))
        assert 30e6 / result.worst.seconds[0] / MBIT > 4 * one_connection_mbit(30_000_000, loss=0.01)


@pytest.mark.parametrize("limit", ["max_upload", "max_download"])
def test_a_limit_is_kept_and_used(limit):
    _, result = finished(swarm(Group(count=1, rtt=0.02, **{limit: 8 * MBIT}), patch_mb=10))
    assert 9.4 < result.worst.seconds[0] < 11


def test_nodes_behind_nat_meet_at_one_public_node_and_find_the_others():
    hidden = Group(count=14, nat=True)
    run, _ = finished(swarm(hidden, Group(count=2), patch_mb=1))
    public = {node.id for node in run.lives if not node.group.nat}
    assert all(node.swarm._state.neighbours.keys() == public for node in run.lives if node.group.nat)


def test_every_node_can_be_replaced_many_times_over(monkeypatch):
    monkeypatch.setattr(address_book, "MAX_CONTACTS", 16)
    fleet = Group(count=5, lifetime=12, rtt=0.02)
    scenario = swarm(fleet, source=Group(rtt=0.02), patch_mb=0.05, model=3_000_000, patches=12, step=6)
    run, result = finished(scenario)
    assert len(result.newcomers.seconds) > 20
    known = {contact.peer for contact in run.source.swarm._mesh.contacts.by_address.values()}
    assert len(known) <= 16
    assert list(run.lives)[-1].id in known


def test_those_that_stay_hardly_notice_a_third_vanishing():
    link = Group(uplink=20 * MBIT, rtt=0.02)
    _, result = finished(swarm(replace(link, count=10), replace(link, count=5, vanishes=4), patch_mb=20))
    assert (result.worst.nodes, result.worst.ratio < 1.6) == (10, True)


def test_a_partition_heals():
    island = Group(count=3, cut_from=0.1, cut_until=50)
    _, result = finished(swarm(Group(count=3), island, patch_mb=1, patches=3, step=5))
    assert result.patches[-1].seconds[2] < 2
    assert 40 < result.patches[-1].seconds[3] <= result.patches[-1].seconds[-1] < 65


@pytest.mark.parametrize("behaviour", ["slow", "lying", "corrupt"])
def test_honest_nodes_converge_among_faulty_ones(behaviour):
    _, result = finished(swarm(Group(count=6), Group(count=3, behaviour=behaviour)))
    assert result.retransmissions > 0
    assert result.worst.seconds[-1] < 15


@pytest.mark.parametrize("seed", range(4))
def test_dropped_messages_damage_and_resets_only_delay_a_swarm(seed):
    old = Group(count=4, loss=0.02, jitter=0.05)
    new = Group(count=2, joins=1)
    faults = {"drop": 0.05, "corrupt": 0.03, "reset_every": 10}
    run, result = finished(swarm(old, new, patch_mb=1, model=20_000_000, patches=3, step=3, seed=seed, **faults))
    assert result.retransmissions > 0
    run.clock.run_until(run.clock.now + 60)
    assert [node.swarm._state.uplink.bytes_in_flight for node in (run.source, *run.lives)] == [0] * 7


def test_a_crowd_of_newcomers_feeds_itself():
    crowd = Group(count=10, joins=1, rtt=0.02)
    _, result = finished(swarm(crowd, source=Group(rtt=0.02), patch_mb=0.1, model=150_000_000))
    one_snapshot = 100e6 / crowd.uplink
    assert result.newcomers.seconds[-1] < 2.5 * one_snapshot


def test_a_snapshot_comes_from_several_peers_and_yields_to_patches():
    settled = Group(count=4, rtt=0.02)
    newcomer = Group(count=1, joins=0, rtt=0.02)
    quiet = swarm(settled, patch_mb=10, model=1_000_000_000, patches=2, step=10)
    _, alone = finished(quiet)
    _, beside = finished(replace(quiet, groups=(settled, newcomer)))
    assert 15 < beside.newcomers.seconds[0] < 667e6 / settled.uplink / 3
    assert beside.patches[1].seconds[-1] < 1.6 * alone.patches[1].seconds[-1]


@pytest.mark.parametrize(
    ("group", "reason"),
    [(Group(count=2, loss=1), "could not reach any peer"), (Group(count=2, nat=True), "is behind NAT")],
)
def test_a_hopeless_run_ends_with_a_reason(group, reason):
    result = simulate(swarm(group))
    assert [reason in why for why in result.left.values()] == [True, True]
    assert result.worst.to_share(0.5) is None


def test_a_relay_with_too_many_neighbours_keeps_its_routes_to_the_trainer():
    """Only the trainer's side can dial, and it has neighbours enough without the relay."""
    run = Run(swarm(Group(count=1), Group(count=18, nat=True), source=Group(nat=True), patch_mb=0.01))
    run.clock.run_until(15)
    relay = next(iter(run.lives)).swarm
    for _ in range(100):
        relay._state.neighbours[run.source.id].status = structs.replace(Status(hops=0), neighbours=12)
        run.clock.run_until(run.clock.now + 0.05)
        assert run.source.id in relay._state.neighbours


def test_a_trainer_that_goes_silent_causes_no_storm():
    run = Run(swarm(Group(count=6, rtt=0.02), patch_mb=0.01))
    run.clock.run_until(25)
    run.source.links.is_gone = True
    node = next(iter(run.lives))
    run.clock.run_until(35)
    before = node.traffic.control_bytes_received
    run.clock.run_until(45)
    assert node.traffic.control_bytes_received - before < 20_000


@pytest.mark.operations
def test_schemes_are_compared_with_limits_and_without_a_backlog():
    scenario = swarm(Group(count=4, max_upload=8 * MBIT), patch_mb=2, step=0.2)
    one, many = (compare(it, simulate(it)) for it in (scenario, replace(scenario, patches=6)))
    assert one[0].spread.bound == 2
    assert one[1].spread.ratio > 2
    assert many[0].waiting_share(0.2) == pytest.approx(one[0].waiting_share(0.2), abs=0.03)
    only_newcomers = swarm(Group(count=2, joins=1), source=Group(), patch_mb=0.01)
    result = simulate(only_newcomers)
    assert compare(only_newcomers, result) == []
    assert result.worst is result.newcomers
