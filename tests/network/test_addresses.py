"""IPv6, DNS names, and workers that come back somewhere else."""

import time

import pytest

from tests.network.swarm import PORT
from tests.support.processes import eventually

pytestmark = pytest.mark.network


@pytest.mark.parametrize("flags", [("--listen", f"[::]:{PORT}"), ()], ids=["explicit", "default"])
def test_a_swarm_with_only_ipv6(lab, swarm, flags):
    trainer = swarm.trainer(lab.add_host(ip=[6]), *flags)
    assert (trainer.host.address, PORT) in swarm.invite_addresses()
    one, other = (swarm.worker(lab.add_host(ip=[6]), *flags) for _ in range(2))
    swarm.follow(one, other)
    eventually(lambda: one.neighbour(other))


def test_by_default_a_trainer_serves_both_ipv4_and_ipv6(lab, swarm):
    trainer = swarm.trainer(lab.add_host())
    assert set(swarm.invite_addresses()) == {(address, PORT) for address in trainer.host.addresses.values()}
    swarm.follow(swarm.worker(lab.add_host(ip=[4])), swarm.worker(lab.add_host(ip=[6])))


@pytest.mark.parametrize(("version", "everywhere"), [(4, "0.0.0.0"), (6, "[::]")], ids=["A", "AAAA"])
def test_an_invite_with_a_dns_name(lab, swarm, version, everywhere):
    host = lab.add_host(ip=[version])
    swarm.init(host, f"{host.dns_name}:{PORT}")
    swarm.trainer(host, "--listen", f"{everywhere}:{PORT}")
    assert swarm.invite_addresses() == [(host.dns_name, PORT)]
    swarm.follow(swarm.worker(lab.add_host()))


def test_every_worker_is_replaced_while_the_trainer_publishes(lab, swarm):
    swarm.trainer(lab.add_host())
    workers = [swarm.worker(lab.add_host()) for _ in range(3)]
    swarm.follow(*workers, versions=1)
    for _ in range(len(workers)):
        leaving = workers.pop(0)
        lab.partition(leaving.host)  # first, so that it vanishes without a goodbye, as a reclaimed machine does
        leaving.stop()
        workers.append(swarm.worker(lab.add_host()))

        def has_joined():
            swarm.publish(share=0.01)
            time.sleep(0.2)
            return workers[-1].written()

        eventually(has_joined)
    swarm.follow(*workers, versions=1)
