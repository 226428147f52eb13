"""Several hosts behind one router, whose line should carry each byte once."""

import pytest

from simulations.netlab.link import Link, Nat
from simulations.netlab.modem import bytes_from_outside
from tests.support.processes import eventually

pytestmark = pytest.mark.network


def mates_of(node):
    return {peer["id"] for peer in node.status()["peers"] if peer["same_site"]}


def test_a_patch_enters_a_site_once_and_a_newcomer_is_served_inside(lab, swarm):
    swarm.model_bytes = 8_000_000
    swarm.trainer(lab.add_host(Link(uplink_mbit=20, delay_ms=20)))
    outsider = swarm.worker(lab.add_host(Link(uplink_mbit=20, delay_ms=20)))
    first = lab.add_host(Link(uplink_mbit=20), nat=Nat())
    site = [swarm.worker(host) for host in (first, *(lab.add_beside(first) for _ in range(3)))]
    swarm.converge(outsider, *site)
    ids = {node.status()["id"] for node in site}
    eventually(lambda: all(mates_of(node) == ids - {node.status()["id"]} for node in site))

    before = bytes_from_outside(first.modem)
    swarm.publish(share=1.0)
    swarm.converge(outsider, *site)
    assert 1 < (bytes_from_outside(first.modem) - before) / swarm.model_bytes < 1.5

    site.pop().process.kill()
    swarm.follow(*site, versions=1)

    before = bytes_from_outside(first.modem)
    swarm.converge(swarm.worker(lab.add_beside(first)))
    assert (bytes_from_outside(first.modem) - before) / swarm.model_bytes < 0.5
