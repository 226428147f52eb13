"""A serving node's network loop touches no disk and takes no lock that a thread may hold."""

import os
import shutil
import signal
from urllib.request import ProxyHandler, build_opener

import pytest
import torch

from p2psync.ipc.connection import status_if_running
from p2psync.node.storage.chunk_buffer import MAX_UNWRITTEN_BYTES
from p2psync.store.home.home import Home
from p2psync.swarm.state.round_trip import RoundTrip
from tests.support import loop_watch
from tests.support.processes import LOOPBACK, PATIENCE, eventually, is_gone, without_addresses
from tests.support.weights import Run, assert_same


class Watched:
    """Reads the notes of `loop_watch` in each node, and gives it orders."""

    def __init__(self, folder):
        self._folder = folder

    def notes(self):
        return {path.stem: sorted(set(path.read_text().splitlines())) for path in self._folder.glob("*.notes")}

    def stall(self, name):
        (self._folder / f"{name}.stall").touch()

    def resume(self):
        for path in self._folder.glob("*.stall"):
            path.unlink()


@pytest.fixture
def watched(nodes, monkeypatch, tmp_path):
    shutil.copy(loop_watch.__file__, tmp_path / "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    watched = Watched(tmp_path)
    yield watched
    watched.resume()


def noise(size):
    return {"w": torch.randint(256, (size,), dtype=torch.uint8)}


def follows(subscriber, version, state):
    assert subscriber.wait(version, PATIENCE) == version
    assert_same(subscriber.state_dict(), state)


def has_had_a_pong(subscriber, peer_id):
    guess_ms = 1e3 * RoundTrip().rtt  # which the status shows until then
    return any(peer["id"] == peer_id and peer["rtt_ms"] != guess_ms for peer in subscriber.status()["peers"])


@pytest.mark.faults
def test_through_publishing_relaying_a_newcomer_a_mirror_and_a_takeover(nodes, watched):
    run = Run()
    mirror = nodes.folder / "mirror"
    publisher = nodes.publisher(max_disk="1GB", mirror=mirror, metrics="127.0.0.1:0")
    invite = publisher.invite
    publisher.publish(run.state())
    nodes.start("relay", "--home", "relay", "--listen", LOOPBACK, env=os.environ | {"P2PSYNC_INVITE": invite})
    relay = eventually(lambda: status_if_running(Home(nodes.folder / "relay")))
    worker = nodes.subscriber(without_addresses(invite), listen=[], peers=relay.addresses, max_disk="1GB")
    reader = nodes.subscriber(without_addresses(invite), "reader", listen=[], mirror=mirror)
    model = run.state()
    for _ in range(3):
        version = publisher.publish(state := run.step(1e-4))
        follows(worker, version, state)
        follows(reader, version, state)
        worker.apply(model)
    follows(nodes.subscriber(invite, "newcomer"), version, state)
    with build_opener(ProxyHandler({})).open(f"{publisher.status()['metrics']}/metrics") as answer:
        assert b"p2psync_disk_bytes" in answer.read()
    assert eventually(lambda: worker.status()["disk_bytes"]) > 0

    successor = nodes.publisher("successor", invite=invite, key=nodes.folder / "trainer/root.key", takeover=True)
    follows(worker, successor.publish(state := run.step()), state)
    assert (nodes.folder / "worker/evidence").exists()
    assert watched.notes() == {name: [] for name in ("trainer", "relay", "worker", "reader", "newcomer", "successor")}


@pytest.mark.faults
def test_a_node_with_a_stalled_disk_answers_and_slows_its_senders(nodes, watched):
    publisher = nodes.publisher()
    stalled = nodes.subscriber(publisher.invite, "stalled")
    state = noise(2_000_000)
    follows(stalled, publisher.publish(state), state)
    far = nodes.subscriber(without_addresses(publisher.invite), "far", listen=[], peers=stalled.addresses)
    follows(far, 1, state)
    watched.stall("stalled")

    size = MAX_UNWRITTEN_BYTES + (16 << 20)
    before = stalled.status()["counters"]["useful_bytes"]
    version = publisher.publish(state := noise(size))
    follows(far, version, state)
    eventually(lambda: stalled.status()["counters"]["useful_bytes"] - before >= MAX_UNWRITTEN_BYTES)
    visitor = nodes.subscriber(without_addresses(publisher.invite), "visitor", listen=[], peers=stalled.addresses)
    own_id = stalled.status()["id"]
    eventually(lambda: has_had_a_pong(visitor, own_id))
    status = stalled.status()
    assert (status["version"], status["head"]) == (1, version)
    assert status["counters"]["useful_bytes"] - before <= MAX_UNWRITTEN_BYTES + (1 << 20)

    watched.resume()
    follows(stalled, version, state)
    assert stalled.status()["counters"]["useful_bytes"] - before < 1.05 * size  # so nothing was lost and fetched again


@pytest.mark.faults
def test_a_stop_waits_for_the_queued_evidence(nodes, watched):
    run = Run()
    publisher = nodes.publisher()
    middle = nodes.subscriber(publisher.invite, "middle")
    follows(middle, publisher.publish(state := run.state()), state)
    watched.stall("middle")
    options = {"invite": publisher.invite, "key": nodes.folder / "trainer/root.key", "takeover": True}
    successor = nodes.publisher("successor", **options)
    successor.publish(run.step())
    eventually(lambda: middle.status()["head"] == 2)
    assert not (nodes.folder / "middle/evidence").exists()

    pid = middle.status()["pid"]
    os.kill(pid, signal.SIGTERM)
    middle.status()  # which waits for the evidence for longer than a stop takes with nothing to write
    watched.resume()
    eventually(lambda: is_gone(pid))
    assert (nodes.folder / "middle/evidence").exists()


@pytest.mark.faults
def test_a_new_neighbour_hears_the_head_before_its_ping_is_answered_while_evidence_is_unsaved(nodes, watched):
    """A trainer that starts takes the first answer to mean that it has heard all of this neighbour's news."""
    run = Run()
    publisher = nodes.publisher()
    middle = nodes.subscriber(publisher.invite, "middle")
    follows(middle, publisher.publish(state := run.state()), state)
    watched.stall("middle")
    options = {"invite": publisher.invite, "key": nodes.folder / "trainer/root.key", "takeover": True}
    successor = nodes.publisher("successor", **options)
    successor.publish(run.step())
    eventually(lambda: middle.status()["head"] == 2)

    visitor = nodes.subscriber(without_addresses(publisher.invite), "visitor", listen=[], peers=middle.addresses)
    eventually(lambda: visitor.status()["peers"])
    own_id = middle.status()["id"]  # which waits for the evidence for longer than a ping takes
    assert not has_had_a_pong(visitor, own_id)
    watched.resume()
    eventually(lambda: has_had_a_pong(visitor, own_id))
    assert visitor.status()["head"] == 2
