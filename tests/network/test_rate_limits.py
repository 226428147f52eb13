"""--max-upload and --max-download, on links that have no cap of their own."""

import time

import pytest

import p2psync
from p2psync.codec.limits import SEGMENT_BYTES
from simulations.netlab.link import Nat
from tests.network.swarm import EVERYWHERE, PORT, STRICT

pytestmark = pytest.mark.network

RATE = "8Mbit"
BYTES_PER_SECOND = 1_000_000
BURST_BYTES = 500_000  # what a limiter may let through at once


@pytest.fixture(autouse=True)
def _several_seconds_of_weights(swarm):
    swarm.model_bytes = 3_000_000


def least_seconds(size):
    return (size - BURST_BYTES) / BYTES_PER_SECOND


def seconds_for_new_weights(swarm, *workers):
    """All bits are new and random, so the patch is as large as the model."""
    swarm.converge(*workers)
    start = time.monotonic()
    swarm.publish(share=1.0)
    swarm.converge(*workers)
    return time.monotonic() - start


@pytest.mark.parametrize(
    ("middle", "flag"),
    [("worker", "--max-upload"), ("worker", "--max-download"), ("relay", "--max-upload"), ("relay", "--max-download")],
)
def test_a_node_in_the_middle_keeps_to_its_limit(lab, swarm, middle, flag):
    hidden = lab.add_host(nat=STRICT)
    public = lab.add_host()
    swarm.init(hidden, public.endpoint(PORT))
    getattr(swarm, middle)(public, "--listen", EVERYWHERE, flag, RATE)
    last = swarm.worker(lab.add_host(nat=STRICT))
    swarm.trainer(hidden)
    assert seconds_for_new_weights(swarm, last) > least_seconds(swarm.model_bytes)
    swarm.follow(last, versions=1)


def test_a_trainer_shares_its_limit_among_its_neighbours(lab, swarm):
    swarm.trainer(lab.add_host(), "--max-upload", RATE)
    workers = [swarm.worker(lab.add_host(nat=STRICT)) for _ in range(2)]  # which cannot help each other
    assert seconds_for_new_weights(swarm, *workers) > least_seconds(2 * swarm.model_bytes)
    swarm.follow(*workers, versions=1)


def test_a_newcomer_shares_its_limit_among_its_neighbours(lab, swarm):
    swarm.model_bytes = 8_000_000  # a segment comes whole, on top of the burst
    swarm.trainer(lab.add_host())
    swarm.follow(swarm.worker(lab.add_host()), versions=1)
    newcomer = swarm.worker(lab.add_host(), "--max-download", RATE)
    newcomer.status()  # starting takes seconds, which must not count
    start = time.monotonic()
    missing = swarm.model_bytes - newcomer.status()["bytes_received"]
    swarm.converge(newcomer)
    assert time.monotonic() - start > least_seconds(missing - SEGMENT_BYTES)
    swarm.follow(newcomer, versions=1)


def test_a_publisher_takes_the_same_settings_in_python(lab, swarm):
    host = lab.add_host(nat=Nat(forwards=((PORT + 1, PORT),)))
    settings = {"announce": host.endpoint(PORT + 1), "max_upload": RATE, "linger": 0}
    with host.entered():
        publisher = p2psync.Publisher(swarm.invite.parent, EVERYWHERE, **settings)
    with publisher:
        worker = swarm.worker(lab.add_host())
        publisher.publish(swarm.next_checkpoint(1.0))
        swarm.converge(worker)
        start = time.monotonic()
        publisher.publish(swarm.next_checkpoint(1.0))
        swarm.converge(worker)
        assert time.monotonic() - start > least_seconds(swarm.model_bytes)
