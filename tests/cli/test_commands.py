"""The command line, run as users run it."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import p2psync
from p2psync.client.checkpoints import open_checkpoint
from p2psync.protocol.invite import Invite
from tests.support.processes import LOOPBACK, PATIENCE, free_port, is_gone, read_until
from tests.support.weights import Run, assert_same


def save(folder, state, sharded=False):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text('{"model_type": "test"}')
    (folder / "optimizer.pt").write_text("never sent")
    if not sharded:
        save_file(state, folder / "model.safetensors")
        return state
    shards = {name: f"model-{number}.safetensors" for number, name in enumerate(state)}
    for name, shard in shards.items():
        save_file({name: state[name]}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return state


def assert_checkpoint(folder, state):
    assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors"]
    assert_same(load_file(folder / "model.safetensors"), state)


def status_of(nodes, home):
    return json.loads(nodes.run("status", "--home", home, "--json")[0])


def test_version(nodes):
    assert nodes.run("--version")[0] == f"p2psync {p2psync.__version__}\n"


def test_diff_inspect_apply(nodes, tmp_path):
    run = Run()
    old = save(tmp_path / "old é", run.state(), sharded=True)
    new = save(tmp_path / "new", run.step())
    nodes.run("diff", "old é", "new", "-o", "step.patch")
    facts = json.loads(nodes.run("inspect", "step.patch", "--json")[0])
    assert facts["changed"] == sum(int((old[name] != new[name]).sum()) for name in old)
    assert f"{facts['changed']:,} values" in nodes.run("inspect", "step.patch")[0]
    nodes.run("apply", "old é", "step.patch", "-o", "out")
    assert_checkpoint(tmp_path / "out", new)

    p2psync.apply(old, (tmp_path / "step.patch").read_bytes())
    assert_same(old, new)

    before = sorted(os.listdir(tmp_path))
    assert "for other weights" in nodes.fails("apply", "new", "step.patch", "-o", "twice")
    assert "already exists" in nodes.fails("apply", "old é", "step.patch", "-o", "new")
    assert "is not a patch" in nodes.fails("diff", "old é", "new", "-o", "new/model.safetensors")
    assert "not a p2psync patch" in nodes.fails("inspect", "new/config.json")
    assert "No such file" in nodes.fails("inspect", "nothing")
    assert sorted(os.listdir(tmp_path)) == before


def test_torch_files_are_read_safely(tmp_path):
    state = Run().state()
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "good.pt")
    assert sorted(open_checkpoint(tmp_path / "good.pt").table.tensors) == sorted(state)
    torch.save({"w": Run}, tmp_path / "code.pt")
    with pytest.raises(p2psync.CheckpointError, match="objects other than tensors"):
        open_checkpoint(tmp_path / "code.pt")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "shard .* is missing"),
        (lambda path: os.truncate(path, 5000), "truncated"),
        (lambda path: os.truncate(path, 20), "truncated"),
        (lambda path: os.truncate(path, 0), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git-lfs pointer"),
        (lambda path: path.write_text("<html>not found</html>"), "not a safetensors file"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"1500", b"1499", 1)), "do not fit its shape"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'"dtype"', b"'dtype'", 1)), "header cannot be read"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, damage, message):
    save(tmp_path / "model", Run().state(), sharded=True)
    damage(tmp_path / "model" / "model-0.safetensors")
    with pytest.raises(p2psync.CheckpointError, match=message):
        open_checkpoint(tmp_path / "model")


@pytest.mark.operations
def test_a_worker_starts_before_the_trainer_and_both_stop_cleanly(nodes, tmp_path):
    run = Run()
    address = f"127.0.0.1:{free_port()}"
    states = [save(tmp_path / f"step-{step}", run.step(), sharded=step == 1) for step in range(3)]
    nodes.run("init", "--home", "trainer", "--address", address)
    assert "already belongs to a swarm" in nodes.fails("init", "--home", "trainer", "--address", address)
    worker = nodes.start("join", "trainer/invite", "--home", "worker", "--out", "out", "--listen", LOOPBACK)
    assert "connection refused); still trying" in worker.stderr.readline()
    trainer = nodes.start("publish", "step-0", "step-1", "--home", "trainer", "--listen", address)
    read_until(worker, "current is version 2")
    assert_checkpoint(tmp_path / "out" / "current", states[1])

    assert "Published version 3" in nodes.run("publish", "step-2", "--home", "trainer")[0]
    read_until(worker, "current is version 3")
    assert_checkpoint(tmp_path / "out" / "current", states[2])
    assert len(list((tmp_path / "out").glob("version-*"))) == 2

    assert "is in use" in nodes.fails("join", "trainer/invite", "--home", "worker", "--listen", LOOPBACK)
    assert f"port {address.split(':')[1]} is in use" in nodes.fails(
        "publish", "step-0", "--home", "b", "--listen", address
    )
    assert "in use by another" in nodes.fails(
        "join", "trainer/invite", "--home", "b", "--out", "out", "--listen", "none"
    )
    statuses = [status_of(nodes, home) for home in ("trainer", "worker")]
    assert [(each["version"], each["head"], len(each["peers"])) for each in statuses] == [(3, 3, 1)] * 2
    assert statuses[0]["bytes_sent"] > 10**6 > statuses[0]["bytes_received"]
    assert statuses[1]["id"] in nodes.run("status", "--home", "trainer")[0]

    invite = nodes.run("invite", "--home", "trainer", "--address", statuses[1]["addresses"][0])[0]
    assert [str(each) for each in Invite.decode(invite).addresses] == statuses[1]["addresses"]
    trainer.send_signal(signal.SIGTERM)
    assert trainer.wait(PATIENCE) == 0
    flags = ["--home", "late", "--base", "step-0", "--out", "late-out", "--until", "2", "--listen", "none"]
    nodes.run("join", *flags, env=os.environ | {"P2PSYNC_INVITE": invite})
    assert_checkpoint(tmp_path / "late-out" / "current", states[2])

    worker.send_signal(signal.SIGINT)
    assert worker.wait(PATIENCE) == 0
    assert all(is_gone(each["pid"]) for each in statuses)
    assert "Traceback" not in worker.stderr.read() + trainer.stderr.read()
    assert "no node is running" in nodes.fails("status", "--home", "worker")


@pytest.mark.operations
def test_watch_publishes_in_order_and_each_checkpoint_once(nodes, tmp_path):
    run = Run()
    folder = tmp_path / "run"

    def expect(trainer, version, state):
        read_until(trainer, f"Published version {version}")
        with p2psync.Subscriber(tmp_path / "trainer" / "invite", tmp_path / "trainer") as attached:
            assert_same(attached.state_dict(), state)
        assert attached.version == version

    watch = ["publish", "--watch", "run", "--home", "trainer", "--listen", LOOPBACK]
    trainer = nodes.start(*watch)
    assert "run does not exist yet" in trainer.stderr.readline()
    save(tmp_path / "staged" / "checkpoint-10", tenth := run.step())
    save(tmp_path / "staged" / "checkpoint-9", run.step())
    (tmp_path / "staged" / "checkpoint-11").mkdir()
    (tmp_path / "staged").rename(folder)
    expect(trainer, 2, tenth)
    trainer.terminate()
    assert trainer.wait(PATIENCE) == 0

    (folder / "checkpoint-10" / "scheduler.pt").write_text("written later")
    save_file(eleventh := run.step(), folder / "checkpoint-11" / "model.safetensors")
    expect(trainer := nodes.start(*watch), 3, eleventh)
    save_file(resumed := run.step(), folder / "checkpoint-9" / "model.safetensors")
    expect(trainer, 4, resumed)


@pytest.mark.operations
def test_bad_input_gets_one_line(nodes, tmp_path):
    nodes.run("init", "--home", "trainer", "--address", f"127.0.0.1:{free_port()}")
    join = ["join", "trainer/invite", "--home", "worker", "--listen", "none"]
    assert "connection refused" in nodes.fails(*join, "--until", "1", "--timeout", "2")
    assert "not an address" in nodes.fails(*join, "--peer", "nowhere")
    assert "no checkpoint at gone" in nodes.fails(*join, "--base", "gone")
    assert "neither an invite nor a file" in nodes.fails("join", "invite.txt", "--home", "fresh")
    assert "no checkpoint at gone" in nodes.fails("publish", "gone", "--home", "fresh")
    assert "belongs to no swarm" in nodes.fails("invite", "--home", "fresh")
    assert "a trainer's home" in nodes.fails("join", "trainer/invite", "--home", "trainer", "--listen", "none")
    assert not (tmp_path / "fresh").exists()


@pytest.mark.integrations
def test_the_example(nodes):
    out, _ = nodes.run(program=[Path(__file__).parents[2] / "examples" / "two_processes.py"])
    assert "worker: serving version 5" in out


@pytest.mark.integrations
def test_the_tiny_demo_on_a_lossy_network(nodes):
    out, _ = nodes.run("demo", "--tiny", "--loss", "5%", "--steps", "3")
    assert len(re.findall(r"same same -$", out, re.MULTILINE)) == 2
    assert len(re.findall(r"same same same$", out, re.MULTILINE)) == 2
    assert int(re.search(r"(\d+) retransmissions", out)[1]) > 0
    assert sum(map(int, re.search(r"Rollouts made.*: A (\d+), B (\d+), C (\d+)", out).groups())) == 3 * 16
