"""How many copies enter a site, and what becomes of one whose members fail. All times here are virtual."""

from dataclasses import replace
from itertools import combinations
from random import Random

import pytest

from p2psync.simulator.compare import compare
from p2psync.simulator.run import Run
from p2psync.simulator.scenario import Group, SharedLink
from p2psync.swarm.peers import mesh
from p2psync.swarm.state.pieces import Pieces
from p2psync.swarm.state.site import Site
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.transfer.site_imports import SiteImports
from p2psync.throttling import RateLimiter
from tests.simulator.test_simulator import MBIT, finished, swarm

SOURCE = Group(uplink=20 * MBIT, rtt=0.002)
EAST = replace(SOURCE, region="east", count=6)
WEST = replace(SOURCE, region="west", count=6)


def regions(*groups, apart=0.06, source=SOURCE, **rest):
    names = {group.region for group in (source, *groups)}
    return swarm(*groups, source=source, distances={frozenset(pair): apart for pair in combinations(names, 2)}, **rest)


def without_sites(monkeypatch, scenario):
    with monkeypatch.context() as patch:
        patch.setattr(mesh, "find_site", lambda state: None)
        return finished(scenario)[1]


def test_a_patch_enters_each_site_about_once_and_is_hardly_later(monkeypatch):
    scenario = regions(EAST, WEST, patch_mb=6)
    _, result = finished(scenario)
    plain = without_sites(monkeypatch, scenario)
    assert 1 <= min(result.region_copies.values()) <= max(result.region_copies.values()) < 1.25
    assert min(plain.region_copies.values()) > 2.5
    assert result.worst.ratio < 1.1 * plain.worst.ratio


@pytest.mark.parametrize(("within", "apart"), [(0.015, 0.09), (0.001, 0.012)])
def test_sites_are_found_at_any_scale(within, apart):
    groups = (replace(group, rtt=within, count=4) for group in (EAST, WEST))
    run, _ = finished(regions(*groups, apart=apart, patch_mb=0.01))
    for node in run.lives:
        mates = {other.id for other in run.lives if other.group.region == node.group.region} - {node.id}
        assert {it.peer for it in node.swarm.status().neighbours if it.is_mate} == mates


def test_a_site_behind_one_nat_is_found_by_its_address_and_its_line_is_used_once():
    office = replace(EAST, nat=True, uplink=1000 * MBIT)
    line = {"east": SharedLink(5 * MBIT, 10 * MBIT)}
    _, result = finished(regions(office, replace(SOURCE, count=3), apart=0.002, shared_links=line, patch_mb=4))
    assert result.worst.bound == pytest.approx(4e6 / (10 * MBIT))
    assert result.region_copies["east"] < 1.25
    assert 1.04 < result.worst.ratio < 1.5


def test_nothing_enters_the_trainers_own_site():
    _, result = finished(regions(EAST, WEST, source=replace(SOURCE, region="east"), patch_mb=4))
    assert result.region_copies["east"] < 0.1


def test_newcomers_bring_the_weights_into_their_site_once():
    _, result = finished(regions(replace(EAST, count=3), replace(WEST, joins=1), patch_mb=0.1, model=100_000_000))
    assert result.region_copies["west"] < 1.5


def test_a_newcomer_gets_the_weights_from_its_mates():
    late = replace(WEST, count=1, joins=1)
    _, result = finished(regions(EAST, WEST, late, patch_mb=0.1, model=200_000_000))
    assert result.region_copies["west"] < 0.15


def test_losing_importers_costs_a_moment():
    _, whole = finished(regions(EAST, patch_mb=6))
    _, result = finished(regions(replace(EAST, count=4), replace(EAST, count=2, vanishes=1), patch_mb=6))
    assert result.worst.seconds[-1] < whole.worst.seconds[-1] + 2
    assert result.region_copies["east"] < 1.5


@pytest.mark.parametrize("behaviour", ["slow", "lying", "corrupt", "silent", "boasting"])
def test_a_faulty_mate_does_not_cut_its_site_off(behaviour):
    _, result = finished(regions(replace(EAST, count=3), replace(EAST, count=1, behaviour=behaviour), patch_mb=4))
    assert result.worst.seconds[-1] < 10


def test_a_member_without_the_features_imports_for_itself_and_holds_nobody_up():
    run = Run(regions(EAST, patch_mb=4))
    next(iter(run.lives)).features = frozenset()
    result = run.run(lambda share: None)
    assert (result.left, result.worst.ratio < 1.6) == ({}, True)


def test_near_homes_are_not_held_to_each_others_slow_uplinks(monkeypatch):
    homes = replace(EAST, uplink=5 * MBIT, rtt=0.012)
    scenario = regions(homes, source=replace(SOURCE, uplink=500 * MBIT), apart=0.04, patch_mb=20)
    _, result = finished(scenario)
    assert result.worst.seconds[-1] < 1.5 * without_sites(monkeypatch, scenario).worst.seconds[-1]  # and not 3.5


def test_an_import_that_is_stuck_does_not_keep_a_node_from_taking_over_the_rest():
    state = SwarmState(Random(0), 0.0, RateLimiter(None, 1), RateLimiter(None, 1), "own", True)
    state.neighbours = {peer: Neighbour(peer, peer, 0.0) for peer in ("mate", "outsider")}
    state.site = Site("site", frozenset({"mate"}), True)
    pieces = Pieces(b"patch")
    pieces.known = (1 << 64) - 1
    imports = SiteImports(
        state, lambda it, _: pieces.known if it.peer == "outsider" else 0, lambda it: it.chunks, lambda *_: -1
    )
    imports.review(pieces, ["own", "mate"])
    assert 16 < (pieces.importable & pieces.known).bit_count() < 48
    for _ in range(40):
        state.now += 0.1
        imports.review(pieces, ["own", "mate"])
    assert pieces.importable & pieces.known == pieces.known


def test_the_other_schemes_pay_for_a_shared_link_too():
    scenario = regions(replace(EAST, count=4), shared_links={"east": SharedLink(downlink=2 * MBIT)}, patch_mb=2)
    ours, tree, server, _ = (scheme.spread.ratio for scheme in compare(scenario, finished(scenario)[1]))
    assert 1 < tree < ours < 4 < server
