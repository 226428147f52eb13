"""A third of a simulated swarm is faulty. All times here are virtual."""

from typing import get_args

import pytest

from p2psync.simulator.loading import load_scenario
from p2psync.simulator.scenario import Behaviour, Group
from tests.simulator.test_simulator import finished, swarm

pytestmark = pytest.mark.faults

FAULTY = [behaviour for behaviour in get_args(Behaviour) if behaviour != "honest"]


@pytest.mark.parametrize("behaviour", FAULTY)
def test_honest_nodes_and_a_newcomer_converge(behaviour):
    groups = Group(count=5), Group(count=1, joins=1), Group(count=3, behaviour=behaviour)
    _, result = finished(swarm(*groups, model=20_000_000, patches=2, step=8))
    assert len(result.newcomers.seconds) == 1
    assert result.patches[-1].seconds[-1] < 4


def test_the_shipped_scenario_has_every_behaviour_in_a_third_of_its_nodes():
    scenario = load_scenario("faulty-peers", {"nodes": 24, "patch": 2_000_000})
    assert sorted(it.behaviour for it in scenario.groups for _ in range(it.count)) == sorted(FAULTY + ["honest"] * 16)
    run, _ = finished(scenario)
    honest = {node.id for node in (run.source, *run.lives) if node.group.behaviour == "honest"}
    assert not any(honest & node.swarm._mesh._bans.banned_until.keys() for node in run.lives if node.id in honest)
