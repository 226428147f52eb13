"""Workers that hold some tensors, or keep them on disk, as real processes."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

import p2psync
from tests.support.processes import LOOPBACK, PATIENCE, eventually, is_gone, without_addresses
from tests.support.weights import Run, TiedModel, assert_same

SHAPES = {f"layers.{number}.weight": (1024, 1024) for number in range(4)} | {"norm": (64,)}


def among(state, *layers):
    return {f"layers.{number}.weight": state[f"layers.{number}.weight"] for number in layers}


def test_a_worker_fetches_holds_and_applies_only_its_tensors(nodes):
    run = Run(shapes=SHAPES)
    publisher = nodes.publisher(files={"config.json": b"{}"})
    publisher.publish(run.state())
    whole = nodes.subscriber(publisher.invite)
    part = nodes.subscriber(publisher.invite, "part", only="layers.2.*")
    publisher.wait(nodes=2, timeout=PATIENCE)
    model = {"layers.2.weight": torch.zeros(1024, 1024, dtype=torch.bfloat16)}
    received = []
    for _ in range(2):
        part.apply(model)
        assert_same(model, among(run.state(), 2))
        received.append([it.status()["counters"]["useful_bytes"] for it in (part, whole)])
        assert publisher.wait(publisher.publish(run.step(1e-5)), nodes=2, timeout=PATIENCE) == 2
    (part_first, whole_first), (part_later, whole_later) = received
    assert part_first < 0.3 * whole_first and part_later - part_first < 0.3 * (whole_later - whole_first)
    assert_same(part.state_dict(), among(run.state(), 2))
    assert_same(whole.state_dict(), run.state())
    assert part.files() == {"config.json": b"{}"} and part.status()["root"] == whole.status()["root"]
    assert {node["share_bytes"] for node in publisher.status()["nodes"]} == {None, 2 * 1024 * 1024 + 2}
    with pytest.raises(p2psync.MismatchError, match=r"not expected.* holds only layers\.2\.\*"):
        part.apply(whole.state_dict())
    with pytest.raises(p2psync.UsageError, match=r"holds only layers\.2\.\*"):
        nodes.subscriber(publisher.invite, "part", only="norm")


@pytest.mark.operations
def test_a_newcomer_assembles_the_whole_from_partial_nodes_or_names_what_nobody_holds(nodes):
    run = Run(shapes=SHAPES)
    publisher = nodes.publisher()
    first = nodes.subscriber(publisher.invite, "first", only="layers.[01].*")
    second = nodes.subscriber(publisher.invite, "second", only=["!layers.[01].*"])
    for _ in range(2):
        publisher.wait(publisher.publish(run.step()), nodes=2, timeout=PATIENCE)
    invite = without_addresses(publisher.invite)
    publisher.close()
    second.close()
    newcomer = nodes.subscriber(invite, "newcomer", peers=first.addresses)
    eventually(lambda: newcomer.status()["reason"] == "no_holder")
    with pytest.raises(TimeoutError):
        newcomer.wait(2, 10)  # by when it also knows that the trainer is gone
    assert "'layers.2.weight' and 2 more" in newcomer.status()["problem"]
    nodes.subscriber(invite, "second", only="!layers.[01].*", peers=first.addresses)
    assert newcomer.wait(2, PATIENCE) == 2
    assert_same(newcomer.state_dict(), run.state())


@pytest.mark.operations
def test_join_takes_globs_and_a_home_may_change_its_share(nodes):
    run = Run(shapes=SHAPES)
    publisher = nodes.publisher()
    (nodes.folder / "invite").write_text(publisher.invite)
    join = "join", "invite", "--home", "worker", "--listen", LOOPBACK, "--out", "out"
    for flags, layers in [(["--only", "layers.0.*", "--only", "layers.3.*"], (0, 3)), (["--only=*.[13].*"], (1, 3))]:
        nodes.run(*join, "--until", publisher.publish(run.step()), *flags)
        assert_same(load_file(nodes.folder / "out/current/model.safetensors"), among(run.state(), *layers))
    nodes.run("export", "--home", "worker", "-o", "exported")
    assert_same(load_file(nodes.folder / "exported/model.safetensors"), among(run.state(), 1, 3))
    assert "version 2 on disk matches its signed root" in nodes.run("doctor", "--home", "worker")[0]
    nodes.run(*join, "--until", publisher.publish(run.step()))
    assert_same(load_file(nodes.folder / "out/current/model.safetensors"), run.state())


@pytest.mark.operations
def test_a_tied_tensor_comes_under_whichever_name_is_asked_for(nodes, caplog):
    model = TiedModel().to_serving()
    publisher = nodes.publisher()
    worker = nodes.subscriber(publisher.invite, only=["head.*", "haed.*"])
    worker.wait(publisher.publish(model), PATIENCE)
    assert_same(worker.state_dict(), {"head.weight": model.head.weight})
    assert "matches 'haed.*'" in caplog.text and worker.status()["unmatched_globs"] == ["haed.*"]
    with pytest.raises(p2psync.UsageError, match="no tensor of version 1 matches 'head'"):
        nodes.subscriber(publisher.invite, "mistyped", only="head").wait(1, PATIENCE)


@pytest.mark.parametrize("only", [[], "", [" "], 5, [b"w"]])
def test_only_needs_globs(nodes, only):
    with pytest.raises(p2psync.UsageError, match="only must have one or more globs"):
        nodes.subscriber("unread", only=only)


@pytest.mark.faults
def test_weights_on_disk_outlast_kill_9_and_count_towards_max_disk(nodes):
    run = Run(shapes=SHAPES)
    size = sum(tensor.nbytes for tensor in run.state().values())
    publisher = nodes.publisher(weights_on_disk=True)
    for _ in range(3):
        worker = nodes.subscriber(publisher.invite, weights_on_disk=True)
        worker.wait(publisher.publish(run.step()), PATIENCE)
        assert_same(worker.state_dict(), run.state())
        status = worker.status()
        with open(f"/proc/{status['pid']}/maps") as maps:
            assert str(nodes.folder / "worker/scratch") in maps.read()
        publisher.publish(run.step(1e-4))
        os.kill(status["pid"], signal.SIGKILL)
        eventually(lambda: is_gone(status["pid"]))  # noqa: B023
        worker.close()
    limit = int(2.6 * size)
    with nodes.subscriber(publisher.invite, "in-memory", max_disk=limit) as fitting:
        fitting.wait(publisher.version, PATIENCE)
    with pytest.raises(p2psync.NoRoomError, match="with their mapped file"):
        nodes.subscriber(publisher.invite, "in-memory", max_disk=limit, weights_on_disk=True)
