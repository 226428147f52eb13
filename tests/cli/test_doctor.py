"""`doctor`, on real homes and beside real nodes."""

import json
import os
import signal
import socket

import pytest
import torch

import p2psync
from p2psync.protocol.addresses import parse_dialable
from p2psync.protocol.invite import Invite
from tests.support.processes import PATIENCE, eventually, free_port, without_addresses
from tests.support.weights import Run

pytestmark = pytest.mark.operations


def diagnose(nodes, *arguments, status=0):
    found = json.loads(nodes.run("doctor", *arguments, "--json", status=status)[0])
    assert found["ok"] == (status == 0)
    return found


def problems(found):
    return [(check["subject"], check["message"]) for check in found["checks"] if check["state"] == "problem"]


def swarm_at_version_two(nodes, **options):
    run = Run()
    publisher = nodes.publisher(**options)
    subscriber = nodes.subscriber(publisher.invite)
    for _ in range(2):
        subscriber.wait(publisher.publish(run.step()), PATIENCE)
    return publisher, subscriber


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_healthy_home_then_a_damaged_one(nodes, tmp_path):
    publisher, subscriber = swarm_at_version_two(nodes)
    found = diagnose(nodes, "--home", "worker")
    assert (found["version"], found["root"]) == (2, subscriber.status()["root"])
    assert [(it["peer"], it["version"]) for it in found["dials"]] == [(publisher.status()["id"], 2)]
    assert "is this node" in nodes.run("doctor", "--home", "trainer")[0]

    subscriber.close()
    largest = max((tmp_path / "worker").rglob("*.pa*"), key=lambda path: path.stat().st_size)
    damaged = bytearray(largest.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    largest.write_bytes(damaged)
    before = contents(tmp_path / "worker")
    found = diagnose(nodes, "--home", "worker", status=1)
    assert found["version"] == 0 and any(largest.name in message for _, message in problems(found))
    assert contents(tmp_path / "worker") == before


def test_each_address_gets_its_own_cause(nodes):
    publisher = nodes.publisher()
    stranger = nodes.publisher("stranger")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        places = [f"127.0.0.1:{free_port()}", stranger.addresses[0], f"127.0.0.1:{mute.getsockname()[1]}"]
        flags = [word for place in places for word in ("--peer", place)]
        found = diagnose(nodes, without_addresses(publisher.invite), "--home", "new", *flags, status=1)
    closed, foreign, silent = found["dials"]
    assert "refused" in closed["fault"] and not closed["is_refusal"]
    assert "another swarm" in foreign["fault"] and foreign["is_refusal"]
    assert "does not answer as a p2psync node" in silent["fault"]
    assert len(problems(found)) == 3 and not (nodes.folder / "new").exists()
    # One peer that answers is enough.
    assert diagnose(nodes, "trainer/invite", "--home", "new", *flags[:2])["dials"][1]["version"] == 0


def test_a_node_that_never_connected_and_one_that_is_suspended(nodes):
    invite = Invite.decode(nodes.publisher().invite).with_addresses([parse_dialable(f"127.0.0.1:{free_port()}")])
    subscriber = nodes.subscriber(invite.encode())
    eventually(lambda: subscriber.status()["problem"])
    ((subject, message),) = problems(diagnose(nodes, "--home", "worker", status=1))
    assert subject == "node" and "connection refused" in message
    os.kill(pid := subscriber.status()["pid"], signal.SIGSTOP)
    try:
        assert "does not answer" in nodes.run("doctor", "--home", "worker", status=1)[0]
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_mirror_stands_in_for_peers_and_a_wrong_invite_is_named(nodes, tmp_path):
    with p2psync.Publisher(tmp_path / "trainer", "127.0.0.1:0", mirror=tmp_path / "bucket") as publisher:
        publisher.publish(Run().state())
    arguments = "trainer/invite", "--home", "new", "--mirror"
    assert "holds version 1" in nodes.run("doctor", *arguments, "bucket")[0]
    assert [subject for subject, _ in problems(diagnose(nodes, *arguments, "empty", status=1))] == ["peer", "mirror"]
    ((subject, message),) = problems(diagnose(nodes, nodes.publisher("other").invite, "--home", "trainer", status=1))
    assert subject == "invite" and "another swarm" in message


def test_folders_that_are_no_homes(nodes, tmp_path):
    assert "not a p2psync home" in nodes.fails("doctor", "--home", "absent")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("buy GPUs")
    assert "not a p2psync home" in nodes.run("doctor", "--home", "notes", status=1)[0]
    assert os.listdir(tmp_path / "notes") == ["todo.txt"]


def test_workers_that_reach_only_each_other_do_not_pass_for_healthy(nodes, tmp_path):
    publisher, first = swarm_at_version_two(nodes)
    second = nodes.subscriber(publisher.invite, "second", peers=first.addresses)
    second.wait(2, PATIENCE)
    publisher.close()
    nodes.run("key", "rotate-secret", "--home", "trainer")
    nodes.publisher()  # on its last port
    for worker in (first, second):
        eventually(lambda worker=worker: "another secret" in (worker.status()["problem"] or ""))
        assert worker.status()["reason"] == "no_trainer" and worker.status()["peers"]
    second.close()
    found = problems(diagnose(nodes, "--home", "second", "--peer", first.addresses[0], status=1))
    assert "another secret" in found[0][1] and "route to the trainer" in found[1][1]


def test_a_first_download_is_no_damage_and_a_failed_first_join_is_no_success(nodes):
    publisher, _ = swarm_at_version_two(nodes)
    base = Run().state() | {"embed": torch.zeros(1500, 512, dtype=torch.bfloat16)}  # so it comes as segments
    slow = nodes.subscriber(publisher.invite, "slow", base=base, max_download="100 kbit/s")
    eventually(lambda: slow.status()["segments_missing"])
    assert slow.status()["reason"] == "fetching_weights"
    assert diagnose(nodes, "--home", "slow")["version"] == 0

    stranger = without_addresses(nodes.publisher("stranger").invite)
    nodes.run("join", stranger, "--home", "lost", "--listen", "none", "--peer", publisher.addresses[0], status=1)
    assert [subject for subject, _ in problems(diagnose(nodes, "--home", "lost", status=1))] == ["invite"]
