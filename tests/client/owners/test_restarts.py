"""A job with owners dies, loses disks, changes its size, and comes back."""

import os
import shutil
import signal

import pytest
from safetensors.torch import load_file

import p2psync
from tests.client.owners.trainer import by_rows, cut_by_rows, each_starts, model_bytes, state_at
from tests.release.freeze import FROZEN, VERSIONS
from tests.support.processes import PATIENCE, eventually, free_port, is_gone, without_addresses
from tests.support.weights import assert_same

pytestmark = pytest.mark.integrations

SMALL_PATCH = model_bytes() / 20


def test_a_node_dies_and_the_job_comes_back_on_other_hosts(trainer, nodes):
    listen = f"127.0.0.1:{free_port()}"
    trainer.start("abc", listen=listen)
    worker = nodes.subscriber(trainer.invite)
    worker.wait(trainer.publish(by_rows, 0), PATIENCE)
    pid = trainer.owner_status(1).pid
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: is_gone(pid))
    assert trainer.try_to_publish(by_rows, 1).startswith("NodeError")
    assert trainer.status()["version"] == worker.status()["version"] == 1

    trainer.start("aabb", listen=listen)
    worker.wait(trainer.publish(by_rows, 1), PATIENCE)
    assert_same(worker.state_dict(), state_at(1))
    assert trainer.status()["patch"]["patch_bytes"] < SMALL_PATCH
    assert trainer.call("rollback", 1) == 3  # which three owners stored
    trainer.call("wait", nodes=1, timeout=PATIENCE)
    assert_same(worker.state_dict(), state_at(0))

    trainer.close()
    alone = nodes.publisher(listen=listen)
    worker.wait(alone.publish(state_at(1)), PATIENCE)
    assert_same(worker.state_dict(), state_at(1))
    assert alone.status()["patch"]["patch_bytes"] < SMALL_PATCH
    alone.close()
    assert "it keeps versions 1 to 4" in nodes.run("doctor", "--home", "trainer")[0]


def test_hosts_that_share_no_disk_get_their_baseline_from_partial_workers(trainer, nodes):
    listen = f"127.0.0.1:{free_port()}"
    home = nodes.folder / "{host}"
    trainer.start("ab", home, listen=listen, hidden_ranks=[1])
    first = nodes.subscriber(trainer.invite, "first", only="layers.[01].*")
    second = nodes.subscriber(trainer.invite, "second", only=["layers.[23].*", "norm", "odd"])
    for step in range(2):
        trainer.publish(by_rows, step)
        trainer.call("wait", nodes=2, timeout=PATIENCE)
    assert_same(first.state_dict() | second.state_dict(), state_at(1))
    assert "which the trainer's other hosts held" in nodes.fails("export", "--home", "a", "-o", "out")
    assert "which the trainer's other hosts held" in nodes.run("doctor", "--home", "a")[0]
    assert trainer.call("rollback", 1) == 3
    trainer.call("wait", nodes=2, timeout=PATIENCE)
    assert_same(first.state_dict() | second.state_dict(), state_at(0))

    trainer.close()
    shutil.rmtree(nodes.folder / "b")
    trainer.start("acd", home, listen=listen)
    trainer.publish(by_rows, 1)
    trainer.call("wait", nodes=2, timeout=PATIENCE)
    assert_same(first.state_dict() | second.state_dict(), state_at(1))
    assert trainer.status()["patch"]["patch_bytes"] < SMALL_PATCH


def frozen_version(version):
    return load_file(FROZEN / f"1/version-{version}.safetensors")


def frozen_by_rows(version):
    return cut_by_rows(frozen_version(version))


def test_a_home_of_the_first_release_switches_with_its_mirror(trainer, nodes):
    for name in ("trainer", "follower", "mirror"):
        shutil.copytree(FROZEN / "1" / name, nodes.folder / name, ignore=shutil.ignore_patterns("peers", "port"))
    trainer.start("ab", mirror=nodes.folder / "mirror")
    invite = without_addresses(trainer.invite)
    follower = nodes.subscriber(invite, "follower", peers=trainer.status()["addresses"])
    assert trainer.publish(frozen_by_rows, 3) == VERSIONS + 1
    assert trainer.call("rollback", 2) == VERSIONS + 2
    follower.wait(VERSIONS + 2, PATIENCE)
    assert_same(follower.state_dict(), frozen_version(2))
    for version, stored in ((1, 1), (VERSIONS + 1, 3)):
        nodes.run("export", version, "--home", "trainer", "-o", f"out-{version}")
        exported = load_file(nodes.folder / f"out-{version}/model.safetensors")
        assert_same(exported, frozen_version(stored))
    eventually(lambda: trainer.status()["mirror"]["version"] == VERSIONS + 2)
    trainer.close()
    late = nodes.subscriber(invite, "late", listen=[], mirror=nodes.folder / "mirror", only="layer.*")
    late.wait(VERSIONS + 2, PATIENCE)
    assert_same(late.state_dict(), {"layer.weight": frozen_version(2)["layer.weight"]})


def test_a_small_limit_does_not_cost_a_home_its_weights_as_it_switches(trainer, nodes):
    with nodes.publisher() as alone:
        alone.publish(state_at(0))
    errors = trainer.run(each_tries_to_start, str(trainer.home), ranks=[0, 1])
    assert all("publish one version with a higher limit" in error for error in errors)
    nodes.run("export", "--home", "trainer", "-o", "out")
    assert_same(load_file(nodes.folder / "out/model.safetensors"), state_at(0))


def each_tries_to_start(home):
    with pytest.raises(p2psync.NoRoomError) as refusal:
        each_starts(home, "ab", {"max_disk": "5 MB"})
    return str(refusal.value)
