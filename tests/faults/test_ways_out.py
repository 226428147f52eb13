"""Nothing leaves a node unchecked, nothing is written over, and a suspended node holds nobody up for good."""

import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import p2psync
from p2psync.checkpoint.out_folder import OutFolder
from p2psync.cli.handlers import follow_loop
from p2psync.cli.ui.output import bar
from p2psync.client.publishing import flush_and_linger
from p2psync.ipc import connection
from p2psync.ipc.connection import ask_status
from p2psync.store.home.home import Home
from tests.support.processes import LOOPBACK, PATIENCE, eventually, read_until, without_addresses
from tests.support.weights import Run, assert_same, clone

pytestmark = pytest.mark.faults

CONFIG = b'{"note": "a side file to find in memory"}'


def flip_a_bit(pid, needle):
    """In the shared memory of a node that the test started."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        if link.exists() and "memfd:p2psync" in os.readlink(link) and link.stat().st_size > 1_000_000:
            with open(link, "r+b", buffering=0) as memory:
                at = memory.read().index(needle)
                os.pwrite(memory.fileno(), bytes([needle[0] ^ 1]), at)
                return
    raise AssertionError("the node's memory was not found")


def part_of(tensor):
    return tensor.view(torch.uint8).flatten()[5000:5064].numpy().tobytes()


@contextmanager
def suspended(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        if Path(f"/proc/{pid}").exists():
            os.kill(pid, signal.SIGCONT)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connection, "_GRACE_SECONDS", 1.0)
    monkeypatch.setattr(flush_and_linger, "_SILENCE_SECONDS", 1.0)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="reaches the node's memory through /proc")
@pytest.mark.parametrize("way", ["folder", "file", "files"])
def test_damage_in_memory_is_never_handed_out_and_is_mended(nodes, way):
    state = Run().state()
    publisher = nodes.publisher(files={"config.json": CONFIG})
    worker = nodes.subscriber(publisher.invite)
    worker.wait(publisher.publish(state), PATIENCE)
    out = nodes.folder / "out" / ("saved.safetensors" if way == "file" else "saved")
    take = worker.files if way == "files" else lambda: worker.save(out)

    flip_a_bit(worker.status()["pid"], CONFIG if way == "files" else part_of(state["embed"]))
    with pytest.raises(p2psync.NotReadyError):
        take()
    assert not list(nodes.folder.glob("out/*"))
    eventually(lambda: worker.status()["counters"]["segments_received"] and worker.version)
    if way == "files":
        assert take() == {"config.json": CONFIG}
    else:
        take()
        assert_same(load_file(out if way == "file" else out / "model.safetensors"), state)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="reaches the node's memory through /proc")
def test_join_writes_and_announces_only_what_it_has_checked(nodes):
    state = Run(shapes={f"w{number:02}": (512, 1024) for number in range(40)}).state()  # too many for the scrub
    publisher = nodes.publisher()
    publisher.publish(state)
    joined = nodes.start("join", "trainer/invite", "--home", "worker", "--listen", LOOPBACK, "--out", "out")
    read_until(joined, "is version 1")
    flip_a_bit(ask_status(Home(nodes.folder / "worker")).pid, part_of(state["w39"]))
    state["w00"][0, 0] += 1
    publisher.publish(state)
    read_until(joined, "is version 2")
    assert_same(load_file(nodes.folder / "out/current/model.safetensors"), state)


def test_no_checkpoint_is_written_over_a_file(nodes):
    run = Run()
    old = run.state()
    save_file(old, nodes.folder / "old.safetensors")
    save_file(run.step(), nodes.folder / "new.safetensors")
    publisher = nodes.publisher()
    worker = nodes.subscriber(publisher.invite)
    worker.wait(publisher.publish(run.state()), PATIENCE)
    (nodes.folder / "link.safetensors").symlink_to("nowhere")
    for name in ("old.safetensors", "link.safetensors"):
        with pytest.raises(p2psync.CheckpointError, match="already exists"):
            worker.save(nodes.folder / name)
    nodes.run("diff", "old.safetensors", "new.safetensors", "-o", "patch")
    assert "already exists" in nodes.fails("apply", "old.safetensors", "patch", "-o", "old.safetensors")
    assert_same(load_file(nodes.folder / "old.safetensors"), old)


def test_weights_from_a_replaced_key_reach_no_model(nodes):
    run = Run()
    nodes.run("init", "--home", "trainer", "--address", "127.0.0.1:1")
    nodes.run("key", "delegate", "--home", "trainer")
    leaked = nodes.folder / "leaked.key"
    leaked.write_bytes((nodes.folder / "trainer/trainer.key").read_bytes())
    with nodes.publisher() as trainer:
        invite = without_addresses(trainer.invite)
        worker = nodes.subscriber(invite, peers=trainer.addresses)
        worker.wait(trainer.publish(run.state()), PATIENCE)
    with nodes.publisher("thief", invite=invite, key=leaked, takeover=True, peers=worker.addresses) as thief:
        worker.wait(thief.publish(Run(seed=9).state()), PATIENCE)
    nodes.run("key", "replace", "--home", "trainer")

    # So slow that the worker hears of the new key long before it has the honest weights again.
    trainer = nodes.publisher(peers=worker.addresses, max_upload=12_500)
    eventually(lambda: worker.status()["is_revoked"])
    model = Run(seed=5).state()
    before = clone(model)
    for take in (lambda: worker.apply(model), worker.state_dict, worker.files, lambda: worker.save(nodes.folder / "o")):
        with pytest.raises(p2psync.NotReadyError, match="key that has been replaced"):
            take()
    assert_same(model, before)
    assert not worker.status()["ready"]

    trainer.close()
    nodes.publisher(peers=worker.addresses)
    worker.wait(1, PATIENCE)
    worker.apply(model)
    assert_same(model, run.state())


def test_a_node_that_is_only_behind_a_new_key_still_gives_its_weights(nodes):
    first = Run().state()
    with nodes.publisher() as trainer:
        invite = without_addresses(trainer.invite)
        with nodes.subscriber(invite, peers=trainer.addresses) as worker:
            worker.wait(trainer.publish(first), PATIENCE)
        for seed in (1, 2):
            trainer.publish(Run(seed).state())
    nodes.run("key", "delegate", "--home", "trainer")
    trainer = nodes.publisher(max_upload=12_500)
    eventually(lambda: trainer.status()["position"][0] == 1)
    worker = nodes.subscriber(invite, peers=trainer.addresses)
    model = Run(seed=5).state()

    def has_heard():
        assert worker.apply(model) == 1  # at every moment on the way
        return worker.status()["head"] == 3 and worker.status()["reason"] in ("fetching_patch", "fetching_weights")

    eventually(has_heard)
    assert worker.apply(model) == 1
    assert_same(model, first)


def test_timeouts_hold_while_a_node_is_suspended_and_it_then_goes_on(nodes, impatient):
    run = Run()
    publisher = nodes.publisher()
    worker = nodes.subscriber(publisher.invite)
    worker.wait(publisher.publish(run.state()), PATIENCE)
    model = Run(seed=1).state()
    calls = [
        lambda: worker.wait(1, timeout=0),
        lambda: worker.apply(model, timeout=0),
        lambda: publisher.wait(timeout=0),
        lambda: publisher.generate(["x"], timeout=0),
    ]
    with suspended(publisher.status()["pid"]), suspended(worker.status()["pid"]):
        for call in calls:
            with pytest.raises(p2psync.WaitTimeoutError, match="suspended"):
                call()
        for _ in range(300):  # more than its socket's backlog
            with pytest.raises(p2psync.WaitTimeoutError, match="suspended"):
                ask_status(Home(nodes.folder / "worker"), deadline=0)
    worker.wait(publisher.publish(state := run.step()), PATIENCE)
    worker.apply(model)
    assert_same(model, state)


def test_close_ends_and_loses_no_version_when_its_node_is_suspended(nodes):
    state = Run().state()
    publisher = nodes.publisher()
    pid = publisher.status()["pid"]
    publisher.publish(state)
    with suspended(pid):
        publisher.close()
    assert nodes.publisher().version == 1


def test_close_ends_when_the_suspended_node_is_another_clients(nodes, impatient):
    owner = nodes.publisher()
    pid = owner.status()["pid"]
    guest = nodes.publisher(listen=None)
    reader = nodes.subscriber(owner.invite, "trainer", listen=None)
    guest.publish(Run().state())
    with suspended(pid):
        reader.close()
        with pytest.raises(p2psync.NodeError, match=r"version 1 may be lost, as .* suspended"):
            guest.close()


def test_the_timeout_of_join_holds_when_its_node_is_suspended(nodes):
    nodes.publisher()
    joined = nodes.start("join", "trainer/invite", "--home", "worker", "--listen", LOOPBACK, "--timeout", 3)
    read_until(joined, "Listening")
    with suspended(ask_status(Home(nodes.folder / "worker")).pid):
        assert joined.wait(PATIENCE) == 1
    assert "suspended" in joined.stderr.read()


def test_the_timeout_of_join_holds_when_a_suspended_node_has_its_home(nodes):
    owner = nodes.subscriber(nodes.publisher().invite)
    with suspended(owner.status()["pid"]):
        assert "suspended" in nodes.fails("join", "trainer/invite", "--home", "worker", "--timeout", 0)


def test_the_timeout_of_join_holds_when_its_node_is_suspended_during_a_write(nodes, impatient, monkeypatch):
    publisher = nodes.publisher()
    worker = nodes.subscriber(publisher.invite)
    worker.wait(publisher.publish(Run().state()), PATIENCE)
    session = worker._session
    folder = OutFolder(nodes.folder / "out")
    with ExitStack() as stack, bar("Joining") as progress:
        monkeypatch.setattr(folder, "switch_to", lambda *_: stack.enter_context(suspended(session.node_pid)))
        with pytest.raises(p2psync.WaitTimeoutError, match="suspended"):
            follow_loop.follow(session, folder, 2, 0, progress)
