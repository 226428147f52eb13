"""Swarms of real node processes on loopback."""

import os
import signal

import pytest
import torch

import p2psync
from tests.support.processes import PATIENCE, eventually, free_port, is_gone, read_until, without_addresses
from tests.support.weights import Run, assert_same, clone


def counter(client, name):
    return client.status()["counters"][name]


def test_five_nodes_follow_twenty_versions_identically(nodes):
    run = Run()
    publisher = nodes.publisher(codec="small")
    subscribers = nodes.subscribers(publisher.invite, 5)
    models = [{name: torch.zeros_like(tensor) for name, tensor in run.state().items()} for _ in subscribers]
    for version in range(1, 21):
        state = run.step()
        assert publisher.publish(state, step=10 * version) == publisher.version == version
        assert publisher.wait(version, nodes=5, timeout=PATIENCE) == 5
        for subscriber, model in zip(subscribers, models, strict=True):
            assert subscriber.apply(model) == subscriber.version == version
            assert_same(model, state)
    assert {subscriber.position for subscriber in subscribers} == {publisher.position} == {(0, 0, 20)}
    assert publisher.status()["patch"]["patch_bytes"] < 20_000
    eventually(lambda: all(len(subscriber.status()["peers"]) == 5 for subscriber in subscribers))
    publisher.publish(run.step())
    eventually(lambda: all(counter(subscriber, "gossip_heard") for subscriber in subscribers))


def test_a_node_with_no_link_to_the_trainer_converges(nodes):
    port = free_port()
    run = Run()
    publisher = nodes.publisher(listen=[], peers=[f"127.0.0.1:{port}"])
    middle = nodes.subscriber(publisher.invite, "middle", listen=f"127.0.0.1:{port}")
    far = nodes.subscriber(publisher.invite, "far", listen=[], peers=middle.addresses)
    for _ in range(3):
        publisher.wait(publisher.publish(state := run.step()), nodes=2, timeout=PATIENCE)
    assert_same(far.state_dict(), state)
    assert [peer["id"] for peer in far.status()["peers"]] == [middle.status()["id"]]


def test_dropped_and_corrupted_chunks_are_fetched_again(nodes):
    run = Run()
    publisher = nodes.publisher(chunk_loss=0.15)
    subscribers = nodes.subscribers(publisher.invite, 2, chunk_loss=0.15)
    publisher.wait(0, nodes=2, timeout=PATIENCE)
    for _ in range(4):
        publisher.wait(publisher.publish(state := run.step(1e-3)), nodes=2, timeout=PATIENCE)
    for subscriber in subscribers:
        assert_same(subscriber.state_dict(), state)
    assert counter(publisher, "loss_dropped") > 0
    resent, bad = (sum(counter(each, name) for each in subscribers) for name in ("retransmissions", "bad_hashes"))
    assert resent > bad > 0


def test_newcomers_join_while_versions_keep_coming_and_after_the_trainer_has_gone(nodes):
    run = Run()
    publisher = nodes.publisher(linger=PATIENCE)
    publisher.publish(run.step())
    publisher.wait(publisher.publish(run.step()), nodes=0)
    first = nodes.subscriber(publisher.invite, "first")
    while not first.version:
        publisher.publish(run.step())
    assert counter(first, "segments_received") > 0
    version = publisher.publish(state := run.step())
    invite = publisher.invite
    publisher.close()  # straight after the last publish

    second = nodes.subscriber(without_addresses(invite), "second", peers=first.addresses)
    assert second.wait(version, PATIENCE) == version
    assert_same(second.state_dict(), state)


@pytest.mark.faults
def test_restarted_nodes_go_on_from_their_homes(nodes):
    run = Run()
    publisher = nodes.publisher()
    invite = publisher.invite
    subscriber = nodes.subscriber(publisher.invite)
    for _ in range(2):
        subscriber.wait(publisher.publish(held := run.step()), PATIENCE)
    for client in (subscriber, publisher):
        os.kill(pid := client.status()["pid"], signal.SIGKILL)
        eventually(lambda pid=pid: is_gone(pid))
        with pytest.raises(p2psync.NodeError, match="has stopped"):
            client.status()
        client.close()

    subscriber = nodes.subscriber(invite)
    assert subscriber.version == 2
    assert_same(subscriber.state_dict(), held)
    subscriber.close()

    publisher = nodes.publisher()
    assert (publisher.version, publisher.invite) == (2, invite)
    assert [publisher.publish(run.step()) for _ in range(3)] == [3, 4, 5]
    subscriber = nodes.subscriber(invite)
    subscriber.wait(5, PATIENCE)
    assert_same(subscriber.state_dict(), run.state())
    assert counter(subscriber, "segments_received") == 0
    assert subscriber.status()["bytes_received"] < 100_000


def test_a_short_script_delivers_to_a_peer_that_it_is_still_dialling(nodes):
    nodes.run("init", "--home", "trainer", "--address", f"127.0.0.1:{free_port()}")
    subscriber = nodes.subscriber(nodes.folder / "trainer" / "invite")
    with nodes.publisher(listen=[], peers=subscriber.addresses, linger=PATIENCE) as publisher:
        publisher.publish({"w": torch.ones(1)})
    assert subscriber.version == 1


def test_a_base_model_is_not_downloaded_again(nodes):
    run = Run()
    publisher = nodes.publisher()
    base = clone(run.state())
    for state in (base, run.step(), run.step()):
        publisher.publish(state)
    base["layer.bias"] += 1
    subscriber = nodes.subscriber(publisher.invite, base=base)
    subscriber.wait(3, PATIENCE)
    assert_same(subscriber.state_dict(), state)
    assert subscriber.status()["bytes_received"] < 100_000


def test_without_linux_only_calls(nodes, monkeypatch, tmp_path):
    """As on macOS: no memfd and no CPU affinity, in the nodes too, and a home whose path is too long for a socket."""
    (tmp_path / "sitecustomize.py").write_text("import os\ndel os.memfd_create, os.sched_getaffinity\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    run = Run()
    publisher = nodes.publisher("é " + "long" * 30)
    subscriber = nodes.subscriber(publisher.invite)
    model = run.state()
    for _ in range(3):
        subscriber.wait(publisher.publish(state := run.step()), PATIENCE)
        subscriber.apply(model)
        assert_same(model, state)
    if os.path.exists(maps := f"/proc/{subscriber.status()['pid']}/maps"):
        with open(maps) as file:
            mapped = file.read()
        assert "/p2psync-" in mapped
        assert "memfd:p2psync" not in mapped
        assert "libtorch" not in mapped


@pytest.mark.faults
def test_a_relay_joins_nodes_that_only_dial_out_and_serves_newcomers_from_disk(nodes):
    address = f"127.0.0.1:{free_port()}"
    run = Run()
    nodes.run("init", "--home", "trainer", "--address", address)
    publisher = nodes.publisher(listen=[])
    relay = nodes.start("relay", "trainer/invite", "--home", "relay", "--listen", address)
    invite = publisher.invite
    early = nodes.subscriber(publisher.invite, "early", listen=[])
    for _ in range(3):
        version = publisher.publish(state := run.step())
        assert publisher.wait(version, timeout=PATIENCE) == 1
    assert sorted(node["relay"] for node in publisher.status()["nodes"]) == [False, True]
    read_until(relay, "Verified version 3")
    publisher.close()
    early.close()
    late = nodes.subscriber(invite, "late", listen=[])
    late.wait(3, PATIENCE)
    assert_same(late.state_dict(), state)
    with pytest.raises(p2psync.HomeError, match="a relay runs in"):
        nodes.subscriber(invite, "relay")
    relay.terminate()
    relay.wait(PATIENCE)
    without_weights = "relay", "trainer/invite", "--home", "relay", "--listen", address, "--no-weights"
    assert "needs another --home" in nodes.fails(*without_weights)
    assert "no use for a mirror" in nodes.fails(*without_weights, "--mirror", "bucket")


def test_bad_network_options_are_refused_before_a_node_starts(nodes):
    for options, complaint in [
        ({"announce": "0.0.0.0:4001"}, "cannot be dialled"),
        ({"announce": "127.0.0.1:4001", "listen": []}, "no address to announce"),
        ({"max_upload": "50"}, "max_upload must be a rate"),
        ({"max_download": 50}, "max_download must be at least"),
    ]:
        with pytest.raises(p2psync.Error, match=complaint):
            nodes.publisher(**options)
    assert not (nodes.folder / "trainer").exists()
