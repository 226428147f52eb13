"""Hosts that can only dial out, a relay for them, and forwarded ports."""

import pytest

from simulations.netlab.link import Nat
from tests.network.swarm import EVERYWHERE, PORT, STRICT
from tests.support.processes import eventually

pytestmark = pytest.mark.network

PUBLIC_PORT = 14001
FORWARDING = Nat(forwards=((PUBLIC_PORT, PORT),))


def trainer_behind_nat(lab, swarm):
    """The trainer, and the relay that is the invite's only address."""
    hidden = lab.add_host(nat=Nat())
    public = lab.add_host()
    swarm.init(hidden, public.endpoint(PORT))
    trainer = swarm.trainer(hidden)
    assert swarm.invite_addresses() == [(public.address, PORT)]
    return trainer, swarm.relay(public, "--listen", EVERYWHERE)


def test_a_swarm_behind_strict_nat_converges_through_one_relay(lab, swarm):
    trainer, relay = trainer_behind_nat(lab, swarm)
    workers = [swarm.worker(lab.add_host(nat=STRICT)) for _ in range(2)]
    swarm.follow(*workers)
    workers.append(swarm.worker(lab.add_host(nat=STRICT)))  # a newcomer, whose whole weights only the relay can serve
    swarm.follow(*workers, versions=1)
    for node in (trainer, *workers):
        assert [peer["id"] for peer in node.status()["peers"]] == [relay.status()["id"]]


def test_nodes_behind_nat_dial_a_worker_that_they_learn_of_at_the_relay(lab, swarm):
    trainer, relay = trainer_behind_nat(lab, swarm)
    reachable = swarm.worker(lab.add_host())
    hidden = swarm.worker(lab.add_host(nat=STRICT))
    swarm.follow(reachable, hidden, versions=1)
    eventually(lambda: hidden.neighbour(reachable) and trainer.neighbour(reachable))
    relay.stop()
    swarm.follow(reachable, hidden)


def test_a_worker_is_dialled_at_the_address_that_it_announces(lab, swarm):
    swarm.trainer(lab.add_host())
    host = lab.add_host(nat=FORWARDING)
    forwarded = swarm.worker(host, "--listen", EVERYWHERE, "--announce", host.endpoint(PUBLIC_PORT))
    hidden = swarm.worker(lab.add_host(nat=STRICT))  # cannot be dialled or punched, so it must be the one to dial
    eventually(lambda: hidden.neighbour(forwarded))
    swarm.follow(forwarded, hidden)


def test_an_invite_carries_the_address_that_the_trainer_announces(lab, swarm):
    host = lab.add_host(nat=FORWARDING)
    swarm.trainer(host, "--listen", EVERYWHERE, "--announce", host.endpoint(PUBLIC_PORT))
    assert (host.address, PUBLIC_PORT) in swarm.invite_addresses()
    assert not {"0.0.0.0", "::"} & {address for address, _ in swarm.invite_addresses()}
    swarm.follow(swarm.worker(lab.add_host(nat=Nat())))
