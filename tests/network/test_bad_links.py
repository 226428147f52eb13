"""Loss, delay and partitions."""

import pytest

from simulations.netlab.link import Link
from tests.support.processes import eventually

pytestmark = pytest.mark.network


# At 20% in each direction, TCP spends most of its time waiting for its retransmission timer.
@pytest.mark.parametrize(
    ("loss", "model_bytes"), [(0, 4_000_000), (0.01, 4_000_000), (0.05, 2_000_000), (0.2, 200_000)]
)
def test_nodes_end_identical_under_loss(lab, swarm, loss, model_bytes):
    source, *others = (lab.add_host(Link(uplink_mbit=100, loss=loss)) for _ in range(4))
    swarm.model_bytes = model_bytes
    swarm.trainer(source)
    swarm.follow(*map(swarm.worker, others))
    assert (lab.lost(source).packets > 0) == (loss > 0)


def test_nodes_end_identical_under_delay_and_jitter(lab, swarm):
    source, *others = (lab.add_host(Link(uplink_mbit=50, delay_ms=ms, jitter_ms=ms / 4)) for ms in (40, 10, 40, 120))
    swarm.trainer(source)
    swarm.follow(*map(swarm.worker, others))


def test_nodes_that_were_cut_off_catch_up(lab, swarm):
    trainer = swarm.trainer(lab.add_host())
    near, *far = (swarm.worker(lab.add_host()) for _ in range(3))
    swarm.follow(near, *far, versions=1)

    lab.partition(*(worker.host for worker in far))
    swarm.follow(near)
    # Until both sides have given their connections up, so that TCP's retransmissions alone cannot mend it.
    eventually(lambda: not any(trainer.neighbour(worker) or worker.neighbour(trainer) for worker in far))
    for worker in far:
        assert worker.status()["version"] == worker.status()["head"] == 2
        swarm.assert_holds(worker, 2)

    lab.heal()
    swarm.follow(near, *far, versions=1)


def test_a_far_and_lossy_neighbour_gets_several_connections(lab, swarm):
    link = Link(uplink_mbit=100, loss=0.01, delay_ms=50)
    trainer = swarm.trainer(lab.add_host(link))
    worker = swarm.worker(lab.add_host(link))
    swarm.converge(worker)
    most = 0
    for _ in range(2):
        version = swarm.publish(share=1.0)

        def has_arrived(version=version):
            nonlocal most
            most = max(most, (worker.neighbour(trainer) or {"connections": 0})["connections"])
            return worker.written() == version

        eventually(has_arrived)
        swarm.converge(worker)
    assert most > 1
