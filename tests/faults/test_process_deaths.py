"""Trainers, nodes and clients that die or restart at the worst moment."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

import p2psync
from p2psync.client.local import process
from p2psync.codec import bulk
from tests.support.processes import LOOPBACK, PATIENCE, eventually, free_port, is_gone, read_until, without_addresses
from tests.support.weights import Run, assert_same

pytestmark = pytest.mark.faults

STALL_BEFORE_SEALING = """
import os, sys, threading
if "p2psync.node.main" in " ".join(sys.orig_argv):
    from p2psync.protocol.parts import PartCutter
    def seal(*arguments, real=PartCutter.seal, **options):
        if os.path.exists({order!r}):
            os.rename({order!r}, {done!r})
            threading.Event().wait()
        return real(*arguments, **options)
    PartCutter.seal = seal
"""

# The child lives until the test closes stdin.
FORK = "if not os.fork():\n    sys.stdin.read()\n    os._exit(0)\n"


def customise_python(monkeypatch, folder, program):
    (folder / "sitecustomize.py").write_text(program)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


class Stall:
    """Stops the next version that a trainer's node encodes, with its parts sent and no seal."""

    def __init__(self, monkeypatch, folder):
        self._order = folder / "stall"
        self._done = folder / "stalled"
        customise_python(monkeypatch, folder, STALL_BEFORE_SEALING.format(order=str(self._order), done=str(self._done)))

    def order(self):
        self._done.unlink(missing_ok=True)
        self._order.touch()

    def wait(self):
        eventually(self._done.exists)


@pytest.fixture
def stall(monkeypatch, tmp_path):
    return Stall(monkeypatch, tmp_path)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: is_gone(pid))


def start_script(nodes, program):
    return nodes.start(program=("-c", f"import os, sys, p2psync\n{program}"), stdin=subprocess.PIPE)


def assert_follows(subscriber, version, state):
    assert subscriber.wait(version, PATIENCE) == version
    assert_same(subscriber.state_dict(), state)


def test_a_trainer_that_dies_encoding_and_resumes_from_an_older_checkpoint_makes_no_fork(nodes, stall):
    run = Run()
    publisher = nodes.publisher()
    subscriber = nodes.subscriber(publisher.invite)
    oldest = run.state()
    publisher.publish(oldest)
    subscriber.wait(publisher.publish(held := run.step()), PATIENCE)
    subscriber.apply(model := run.state())
    publisher.close()

    save_file(Run(1).state(), nodes.folder / "lost.safetensors")
    stall.order()
    received = subscriber.status()["bytes_received"]
    trainer = start_script(
        nodes,
        f"publisher = p2psync.Publisher('trainer', {LOOPBACK!r})\n"
        "publisher.wait(nodes=1)\n"
        "print('version', publisher.publish('lost.safetensors'), publisher.status()['pid'], flush=True)\n"
        "sys.stdin.read()\n",
    )
    lost, node = map(int, read_until(trainer, "version").split()[1:])
    stall.wait()
    eventually(lambda: subscriber.status()["bytes_received"] > received + 500_000)
    trainer.kill()
    eventually(lambda: is_gone(node))
    assert_follows(subscriber, 2, held)

    publisher = nodes.publisher()
    assert (publisher.version, lost) == (2, 3)
    assert publisher.publish(oldest, step=0) == 4
    assert_follows(subscriber, 4, oldest)
    assert subscriber.apply(model) == 4
    assert_same(model, oldest)
    assert subscriber.status()["failure"] is None


def test_closing_says_so_if_the_node_died_with_the_last_version(nodes, stall):
    run = Run()
    publisher = nodes.publisher()
    publisher.publish(run.state())
    publisher.wait(nodes=0, timeout=PATIENCE)
    node = publisher.status()["pid"]
    stall.order()
    publisher.publish(run.step())
    stall.wait()
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(publisher.close)
        kill(node)
        with pytest.raises(p2psync.NodeError, match=r"version 2 may be lost, as the node .* was killed"):
            closing.result(PATIENCE)

    publisher = nodes.publisher()
    assert publisher.publish(run.step()) == 3
    publisher.wait(nodes=0, timeout=PATIENCE)
    kill(publisher.status()["pid"])
    publisher.close()  # nothing was pending


def test_a_script_that_just_ends_delivers_its_last_version(nodes):
    nodes.run("init", "--home", "trainer", "--address", f"127.0.0.1:{free_port()}")
    invite = without_addresses((nodes.folder / "trainer" / "invite").read_text().strip())
    subscriber = nodes.subscriber(invite)
    save_file(state := Run().state(), nodes.folder / "last.safetensors")
    program = (
        "import p2psync\n"
        f"publisher = p2psync.Publisher('trainer', [], {subscriber.addresses}, linger={PATIENCE}, max_upload=1e6)\n"
        "publisher.wait(nodes=1)\n"
        "publisher.publish('last.safetensors')\n"
    )
    nodes.run(program=("-c", program))
    assert subscriber.version == 1
    assert_same(subscriber.state_dict(), state)


def test_a_node_that_dies_under_a_call_gives_an_error_or_exact_weights(nodes, monkeypatch):
    run = Run()
    publisher = nodes.publisher()
    write_rows = bulk.write_rows
    subscriber = nodes.subscriber(publisher.invite)
    model = Run(1).state()
    subscriber.wait(publisher.publish(held := run.state()), PATIENCE)
    follower = subscriber.status()["pid"]
    trainer = publisher.status()["pid"]

    def dying_first(*arguments, **options):
        monkeypatch.undo()
        kill(follower)
        return write_rows(*arguments, **options)

    def dying_halfway():
        yield "embed", run.step()["embed"]
        kill(trainer)
        yield "other", torch.ones(3)

    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(subscriber.wait, 2, PATIENCE), pool.submit(publisher.wait, 1, 2, PATIENCE)]
        monkeypatch.setattr(bulk, "write_rows", dying_first)
        assert subscriber.apply(model) == 1
        assert_same(model, held)
        for call in (
            lambda: publisher.publish(dying_halfway()),
            lambda: subscriber.apply(model),
            *(wait.result for wait in waits),
        ):
            with pytest.raises(p2psync.NodeError, match="has stopped: it was killed"):
                call()
    assert publisher.version == 1
    publisher.close()
    subscriber.close()

    publisher = nodes.publisher()
    assert_follows(nodes.subscriber(publisher.invite), publisher.publish(run.step()), run.state())


def test_a_node_that_dies_as_it_starts_is_named(nodes, monkeypatch):
    monkeypatch.setattr(process, "python_running", lambda module: ["false"])
    many = [f"127.0.0.1:{port}" for port in range(1, 9000)]  # more than a pipe holds
    with pytest.raises(p2psync.NodeError, match=r"has stopped; .*node\.log"):
        nodes.publisher(peers=many)


def test_a_killed_client_holds_no_lease_though_its_forked_child_lives_on(nodes):
    run = Run()
    publisher = nodes.publisher()
    subscriber = nodes.subscriber(publisher.invite)
    subscriber.wait(publisher.publish(run.state()), PATIENCE)
    for client, purpose in [("Subscriber('trainer/invite', 'worker')", "read"), ("Publisher('trainer')", "publish")]:
        holder = start_script(
            nodes,
            f"client = p2psync.{client}\n"
            f"lease = client._session.lease({purpose!r})\n"
            f"lease.__enter__()\n{FORK}"
            "print('holding', flush=True)\n"
            "sys.stdin.read()\n",
        )
        read_until(holder, "holding")
        kill(holder.pid)
        (publishing := threading.Thread(target=publisher.publish, args=[run.step()], daemon=True)).start()
        publishing.join(PATIENCE)
        assert not publishing.is_alive()
        assert_follows(subscriber, publisher.version, run.state())


def test_a_trainer_that_restarts_at_once_does_not_attach_to_its_dying_node(nodes):
    trainer = start_script(
        nodes,
        f"publisher = p2psync.Publisher('trainer', {LOOPBACK!r})\n{FORK}"
        "print('node', publisher.status()['pid'], flush=True)\n"
        "sys.stdin.read()\n",
    )
    node = int(read_until(trainer, "node").split()[1])
    state = Run().state()
    assert p2psync.Publisher  # imported by now
    trainer.kill()
    trainer.wait()
    publisher = nodes.publisher()
    assert publisher.status()["pid"] != node
    assert publisher.publish(state) == 1


def test_a_base_of_another_revision_costs_only_the_segments_that_differ(nodes):
    shapes = {f"layer{number}": (2048, 512) for number in range(4)}  # two segments each
    state = Run(0, shapes).state()
    publisher = nodes.publisher()
    publisher.publish(state)
    base = Run(0, shapes).state() | {"layer1": torch.ones(2048, 512, dtype=torch.int8), "extra": torch.ones(9)}
    base["layer0"][0, 0] += 1
    base["layer2"] = base["layer2"][:-1]
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in base.items()}
    subscriber = nodes.subscriber(publisher.invite, base=wrapped)
    assert_follows(subscriber, 1, state)
    assert subscriber.status()["counters"]["segments_received"] == 5
    assert subscriber.status()["bytes_received"] < 0.75 * 5 * 2**20  # as they compress


@pytest.mark.parametrize(("module", "status"), [("typer", 130), ("numpy", 130), ("numba", 130)])
def test_ctrl_c_while_a_command_loads_prints_no_traceback(nodes, monkeypatch, tmp_path, module, status):
    program = (
        "import signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"sys.addaudithook(lambda event, on: event == 'import' and on[0] == {module!r} and signal.raise_signal(2))"
    )
    customise_python(monkeypatch, tmp_path, program)
    assert nodes.run("inspect", "patch", status=status) == ("", "")


def test_an_fp32_base_matches_a_trainer_that_casts(nodes):
    run = Run()
    publisher = nodes.publisher(dtype="bfloat16")
    publisher.publish(run.masters)
    subscriber = nodes.subscriber(publisher.invite, base=run.masters)
    assert_follows(subscriber, 1, run.state())
    assert subscriber.status()["bytes_received"] < 100_000
