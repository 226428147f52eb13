"""Holes through real routers: first between bare sockets, and then between nodes."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from p2psync.errors import NetworkError
from p2psync.node.net.punching import punch_tcp, share_port
from p2psync.protocol.addresses import address_at
from p2psync.protocol.limits import PUNCH_SECONDS
from simulations.netlab.link import Link, Nat
from simulations.netlab.modem import forget_connections
from tests.network.swarm import PORT
from tests.support.processes import PATIENCE, eventually

pytestmark = pytest.mark.network

DISTANT = Link(delay_ms=15)
DROPS = {"nat": Nat()}
RESETS = {"nat": Nat(resets=True)}
DOUBLE = {"nat": Nat(is_double=True)}
RANDOM = {"nat": Nat(keeps_ports=False)}
FIREWALL = {"ip": [6], "has_firewall": True}


def punch_between(lab, kinds, late_seconds):
    """What each of two hosts reads from the other, once a third has observed their addresses."""
    hosts = [lab.add_host(DISTANT, **kind) for kind in kinds]
    version = min(hosts[0].addresses)
    observer = lab.add_host(ip=[version])

    async def exchange(local, remote, delay):
        await trio.sleep(delay)
        with trio.move_on_after(PUNCH_SECONDS):
            async with await punch_tcp(local, remote) as tcp:
                await tcp.send_all(b"hello")
                return await tcp.receive_some()

    def run_on(host, *arguments):
        with host.entered():
            try:
                return trio.run(exchange, *arguments)
            except NetworkError:
                return None

    with observer.socket(version) as listener, hosts[0].socket(version) as one, hosts[1].socket(version) as other:
        listener.bind(("", PORT))
        listener.listen()
        seen = []
        for tcp in (one, other):
            tcp.connect((observer.address, PORT))
            share_port(tcp)
            accepted, address = listener.accept()
            accepted.close()
            seen.append(address_at(*address[:2]))
        local = [address_at(*tcp.getsockname()[:2]) for tcp in (one, other)]
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(run_on, hosts, local, seen[::-1], [0, late_seconds]))


@pytest.mark.parametrize(
    ("kinds", "late_seconds"),
    [
        ((DROPS, DROPS), 0),
        ((DROPS, DROPS), 1.5),
        ((RESETS, RESETS), 0),
        ((RESETS, RESETS), 0.5),
        ((DROPS, RESETS), 0.5),
        ((RESETS, DROPS), 0.5),
        ((DOUBLE, DOUBLE), 0.5),
        ((FIREWALL, FIREWALL), 0.5),
    ],
)
def test_a_hole_is_punched(lab, kinds, late_seconds):
    assert punch_between(lab, kinds, late_seconds) == [b"hello", b"hello"]


def test_no_hole_is_punched_where_ports_are_random(lab):
    assert punch_between(lab, (DROPS, RANDOM), 0) == [None, None]


def introduced_trainer(lab, swarm, host):
    """The trainer, and the relay without weights that is the invite's only address."""
    public = lab.add_host()
    swarm.init(host, f"{public.dns_name}:{PORT}")
    relay = swarm.relay(public, "--no-weights")
    return swarm.trainer(host), relay


def way_between(node, other):
    return (node.neighbour(other) or {}).get("connected_by")


def command_output(node, *arguments):
    log = node.folder / arguments[0]
    node.host.start([sys.executable, "-m", "p2psync", *arguments, "--home", node.home], log).wait(PATIENCE)
    return log.read_text()


def test_a_swarm_behind_nat_needs_its_introducer_only_to_meet(lab, swarm):
    trainer, relay = introduced_trainer(lab, swarm, lab.add_host(DISTANT, **DROPS))
    forgetful = lab.add_host(DISTANT, nat=Nat(idle_seconds=10))
    workers = [
        swarm.worker(host) for host in (forgetful, lab.add_host(DISTANT, **RESETS), lab.add_host(DISTANT, **DOUBLE))
    ]
    strict = swarm.worker(lab.add_host(DISTANT, **RANDOM))
    swarm.follow(*workers, versions=1)
    members = [trainer, *workers]
    eventually(
        lambda: all(way_between(one, other) == "punched" for one in members for other in members if one != other)
    )
    assert {node.status()["reach"] for node in members} == {"punched"}
    assert (way_between(trainer, relay), way_between(relay, trainer)) == ("dialled", "accepted")
    assert "punched" in command_output(workers[0], "status")

    status = relay.status()
    assert (status["reach"], status["ready"], status["version"], status["head"]) == ("reachable", True, 0, 2)
    assert (status["reason"], status["lag"], status["counters"]["useful_bytes"]) == (None, 0, 0)
    assert status["disk_bytes"] + status["bytes_received"] < swarm.model_bytes / 2

    eventually(lambda: strict.status()["reason"] == "no_path" and strict.status()["reach"] == "strict")
    checks = json.loads(command_output(strict, "doctor", "--json").splitlines()[0])["checks"]
    assert any("run a relay without --no-weights" in it["message"] for it in checks if it["state"] == "problem")
    assert any("strict" in it["message"] for it in checks)
    assert any("is a relay without weights" in it["message"] for it in checks)
    eventually(lambda: {node["reason"] for node in trainer.status()["nodes"]} == {None, "no_path"})
    swarm.converge(swarm.worker(lab.add_host(DISTANT)), strict)  # a public worker, which joins over IPv6
    assert strict.status()["reason"] != "no_path"

    relay.process.kill()
    swarm.follow(*workers, versions=1)


def test_nodes_meet_again_after_a_router_has_forgotten_its_mappings(lab, swarm):
    trainer, _ = introduced_trainer(lab, swarm, lab.add_host(DISTANT, **RESETS))
    worker = swarm.worker(lab.add_host(DISTANT, nat=Nat(idle_seconds=3, resets=True)))
    swarm.converge(worker)
    time.sleep(5)  # longer than its router keeps an idle mapping
    assert way_between(worker, trainer) == "punched"
    forget_connections(worker.host.modem)
    swarm.follow(worker, versions=1)
    assert way_between(worker, trainer) == "punched"


def test_a_trainer_behind_an_ipv6_firewall_meets_workers_with_either_ip_version(lab, swarm):
    trainer, _ = introduced_trainer(lab, swarm, lab.add_host(DISTANT, nat=Nat(), has_firewall=True))
    workers = [swarm.worker(lab.add_host(DISTANT, **kind)) for kind in (FIREWALL, DROPS)]
    swarm.follow(*workers, versions=1)
    assert [way_between(worker, trainer) for worker in workers] == ["punched", "punched"]


def test_a_far_and_lossy_neighbour_behind_nat_gets_several_connections(lab, swarm):
    link = Link(uplink_mbit=100, loss=0.01, delay_ms=50)
    trainer, _ = introduced_trainer(lab, swarm, lab.add_host(link, **DROPS))
    worker = swarm.worker(lab.add_host(link, **DROPS))
    swarm.converge(worker)
    swarm.publish(share=1.0)
    swarm.converge(worker)
    eventually(lambda: worker.neighbour(trainer)["connections"] > 2)
    assert way_between(worker, trainer) == "punched"
