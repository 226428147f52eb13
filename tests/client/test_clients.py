"""Publisher and Subscriber on live models. One pair of nodes serves most tests, each with a table of its own."""

import json
import mmap
import multiprocessing
import signal
import socket
import stat
import subprocess
import sys
import threading
from collections import UserDict
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef

import p2psync
from p2psync.client.publishing import flush_and_linger
from p2psync.codec import bulk
from p2psync.ipc.socket_path import socket_path
from p2psync.store.home.home import Home
from tests.support.processes import LOOPBACK, PATIENCE, Nodes, eventually, free_port, is_gone, read_until
from tests.support.weights import ALL_DTYPES, Run, TiedModel, assert_same, bits, clone, random_bits


class Pair:
    def __init__(self, nodes):
        self.nodes = nodes
        self.publisher = nodes.publisher()
        self.subscriber = nodes.subscriber(self.publisher.invite)

    def send(self, weights, **options):
        """With options, through a second client that attaches to the same node."""
        publisher = self.nodes.publisher(**options) if options else self.publisher
        return self.subscriber.wait(publisher.publish(weights), PATIENCE)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    nodes = Nodes(tmp_path_factory.mktemp("pair"))
    yield Pair(nodes)
    nodes.close()


def test_tied_and_untied_live_models_follow_a_trainer(pair):
    trainer = TiedModel()
    models = [TiedModel().to_serving(), TiedModel(tied=False).to_serving()]
    for _ in range(3):
        trainer.train_step()
        version = pair.send(trainer, dtype="bfloat16")
        for model in models:
            seen = model.head.weight._version
            assert pair.subscriber.apply(model) == version
            assert_same(model.state_dict(), trainer.serving_state())
            assert model.head.weight._version > seen
    assert models[0].head.weight is models[0].embed.weight
    assert models[0].norm.running_mean.dtype == torch.float32
    assert pair.publisher.status()["patch"]["dense_bytes"] < 1.1 * models[0].embed.weight.nbytes


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_wrappers_add_no_prefix(pair):
    trainer = TiedModel()
    model = TiedModel()
    pair.send(torch.nn.DataParallel(trainer))
    pair.subscriber.apply(torch.compile(model, backend="eager"))
    assert_same(model.state_dict(), trainer.state_dict())


def test_apply_writes_only_changes_even_across_versions_and_mends_other_writes(pair, monkeypatch):
    run = Run()
    copied = []
    real = bulk.write_rows

    def watched(segments, steps, *others, **options):
        copied.extend(size for rows in steps for _, _, size, width in rows.tolist() if size and not width)
        return real(segments, steps, *others, **options)

    monkeypatch.setattr(bulk, "write_rows", watched)
    everything = sorted([2**20, 1500 * 512 * 2 - 2**20, 300 * 301 * 2, 7 * 2])
    model = {name: torch.zeros_like(tensor) for name, tensor in run.state().items()}

    def segments_copied(steps, full=False):
        for _ in range(steps):
            pair.send(run.step())
        copied.clear()
        pair.subscriber.apply(model, full=full)
        assert_same(model, run.state())
        return sorted(copied)

    assert segments_copied(1) == everything
    assert segments_copied(1) == segments_copied(3) == segments_copied(0) == []
    bits(model["layer.weight"]).numpy()[7, 7] += 1
    assert segments_copied(1) == [300 * 301 * 2]
    assert segments_copied(0, full=True) == segments_copied(20) == everything


@pytest.mark.filterwarnings("ignore:Most fp32")
def test_every_dtype_and_shape_crosses_the_swarm(pair):
    generator = torch.Generator().manual_seed(0)
    model = None
    for _ in range(2):
        state = {str(dtype): random_bits((3, 10), dtype, generator) for dtype in ALL_DTYPES}
        state |= {"scalar": torch.tensor(-0.0), "empty": torch.ones(0, 3), "strided": torch.randn(40, 30).T[::2]}
        pair.send(state)
        model = model or pair.subscriber.state_dict() | {"strided": torch.zeros(40, 15).T}
        pair.subscriber.apply(model)
        assert_same(model, state)


def test_a_generator_may_refill_one_buffer(pair):
    def refilled():
        buffer = torch.empty(1000)
        for number in range(40):
            yield f"w{number}", buffer.fill_(number)

    pair.send(refilled())
    assert_same(
        pair.subscriber.state_dict(), {f"w{number}": torch.full((1000,), float(number)) for number in range(40)}
    )


def test_a_lazy_mapping_makes_no_false_ties(pair):
    expected = {f"w{number}": torch.full((1000,), float(number)) for number in range(64)}

    class Lazy(UserDict):
        def __getitem__(self, name):
            return self.data[name].clone()

    pair.send(Lazy(expected))
    assert_same(pair.subscriber.state_dict(), expected)
    p2psync.apply(state := {}, p2psync.diff({}, Lazy(expected)))
    assert_same(state, expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_lease_does_not_keep_it(pair):
    pair.send({"w": torch.ones(1)})
    with pair.subscriber._session.lease():
        child = multiprocessing.get_context("fork").Process(target=signal.pause)
        child.start()
    try:
        assert pair.send({"w": torch.zeros(1)}) == pair.publisher.version
    finally:
        child.kill()
        child.join()


def test_a_failed_publish_publishes_nothing(pair):
    def failing():
        yield "w", torch.ones(3)
        raise KeyError("the trainer's own")

    version = pair.send({"w": torch.zeros(3)})
    with pytest.raises(KeyError):
        pair.publisher.publish(failing())
    for weights, message in [({}, "no tensors"), ([("w", torch.ones(1))] * 2, "twice"), (3, "not int"), ([1], "pairs")]:
        with pytest.raises(p2psync.UsageError, match=message):
            pair.publisher.publish(weights)
    with pytest.raises(p2psync.CheckpointError, match="no checkpoint"):
        pair.publisher.publish(pair.nodes.folder / "nothing")
    assert pair.send({"w": torch.ones(3)}) == version + 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: {"a": torch.zeros(3)}, "'b' is missing"),
        (lambda: {"a": torch.zeros(3), "b": torch.zeros(3), "c": torch.zeros(1)}, "'c' is not expected"),
        (lambda: {"a": torch.zeros(3), "b": torch.zeros(4)}, r"'b' is F32 \[4\], not F32 \[3\]"),
        (lambda: {"a": torch.zeros(3), "b": torch.zeros(3).half()}, "'b' is F16"),
        (lambda: dict.fromkeys("ab", torch.zeros(3)), "ties 'a' to 'b'"),
        (lambda: {"a": torch.zeros(3), "b": torch.zeros(1).expand(3)}, "expanded"),
        (lambda: {"a": (flat := torch.zeros(5))[:3], "b": flat[2:]}, "overlap in memory"),
    ],
)
def test_a_model_that_does_not_fit_is_left_alone(pair, model, message):
    pair.send({"a": torch.ones(3), "b": torch.arange(3.0)})
    with pytest.raises(p2psync.Error, match=message):
        pair.subscriber.apply(model := model())
    assert not any(tensor.any() for tensor in model.values())


def test_damage_in_the_nodes_memory_never_reaches_a_model_unnoticed(pair):
    version = pair.send({"w": torch.arange(9.0)})
    model = {"w": torch.zeros(9)}
    with pair.subscriber._session.lease() as lease:
        mmap.mmap(lease.weights.file.descriptor, 36)[5] ^= 1
    with pytest.raises(p2psync.NodeError, match="fails its checksum"):
        pair.subscriber.apply(model)

    def is_mended():
        with suppress(p2psync.NodeError, p2psync.NotReadyError):
            return pair.subscriber.apply(model) == version

    eventually(is_mended)
    assert model["w"].tolist() == list(range(9))


@pytest.mark.parametrize("bytes_left", [0, 100])
def test_a_tensor_whose_storage_was_freed_is_refused(pair, bytes_left):
    pair.send({"w": torch.ones(1000)})
    pair.subscriber.apply(model := {"w": torch.zeros(1000)})
    model["w"].untyped_storage().resize_(bytes_left)
    for use in (pair.subscriber.apply, pair.publisher.publish, lambda state: p2psync.diff({}, state)):
        with pytest.raises(p2psync.UsageError, match="storage freed"):
            use(model)


def test_a_model_that_moves_during_apply_keeps_its_old_memory_alive(pair, monkeypatch):
    pair.send(torch.nn.Linear(40, 40))
    model = torch.nn.Linear(40, 40)
    real = bulk.write_rows
    storage = StorageWeakRef(model.weight.untyped_storage())

    def move_first(*arguments, **options):
        model.bfloat16()
        assert not storage.expired()
        return real(*arguments, **options)

    monkeypatch.setattr(bulk, "write_rows", move_first)
    pair.subscriber.apply(model)
    assert storage.expired()


def test_state_dict_is_a_copy(pair):
    pair.send({"w": torch.ones(5)})
    first = pair.subscriber.state_dict()
    pair.subscriber.state_dict()["w"].zero_()
    pair.send({"w": torch.tensor([1.0, 1, 1, 1, 2])})
    assert first["w"].tolist() == [1] * 5
    assert pair.subscriber.state_dict()["w"].tolist() == [1, 1, 1, 1, 2]


def test_readers_never_see_a_mixture(pair):
    names = [f"w{number}" for number in range(8)]
    stop = threading.Event()
    first = pair.send({name: torch.zeros(100_000, dtype=torch.int32) for name in names})

    def keep_publishing():
        for number in range(1, 31):
            pair.publisher.publish({name: torch.full((100_000,), number, dtype=torch.int32) for name in names})
        stop.set()

    (thread := threading.Thread(target=keep_publishing)).start()
    model = pair.subscriber.state_dict()
    versions = set()
    while not stop.is_set():
        versions.add(version := pair.subscriber.apply(model))
        assert all(bool((tensor == version - first).all()) for tensor in model.values())
    thread.join()
    assert len(versions) > 1


def test_a_checkpoint_is_cast_and_takes_only_its_side_files(pair, tmp_path):
    state = {"w": torch.randn(600, 600), "norm": torch.randn(9), "ids": torch.arange(4)}
    save_file(state, tmp_path / "model.safetensors")
    for name, text in {"config.json": '{"dtype": "float32"}', "merges.txt": "a b", "trainer_state.json": "{}"}.items():
        (tmp_path / name).write_text(text)
    pair.send(tmp_path, dtype=torch.bfloat16, keep_dtype="nor*")
    pair.subscriber.save(tmp_path / "out")
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), state | {"w": state["w"].bfloat16()})
    assert sorted(pair.subscriber.files()) == ["config.json", "merges.txt"]
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"dtype": "bfloat16"}


@pytest.mark.parametrize("threads", [1, 3])
def test_the_cast_to_bf16_is_torchs_for_every_kind_of_value(pair, threads):
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    values = (upper | lower).view(torch.float32).flatten()
    state = {"numbers": values[~values.isnan()].repeat(4), "with nans": values, "one": values[70_000]}
    pair.send(state, dtype="bfloat16", threads=threads)
    assert_same(pair.subscriber.state_dict(), {name: tensor.bfloat16() for name, tensor in state.items()})


def test_uncast_fp32_masters_get_a_warning(pair):
    run = Run()
    publisher = pair.nodes.publisher()
    publisher.publish(clone(run.masters))
    run.step()
    with pytest.warns(UserWarning, match="dtype='bfloat16'"):
        publisher.publish(run.masters)


def test_waits_that_run_out_say_why(pair):
    version = pair.send({"w": torch.ones(1)})
    assert pair.publisher.wait(version, fraction=1.0, timeout=PATIENCE) == 1
    with pytest.raises(TimeoutError, match="1 of the 2 nodes"):
        pair.publisher.wait(version, nodes=2, timeout=0.1)
    with pytest.raises(p2psync.Error, match="has not been published"):
        pair.publisher.wait(version + 1, timeout=0)
    with pytest.raises(p2psync.WaitTimeoutError, match="know of nothing newer"):
        pair.subscriber.wait(version + 1, timeout=0.1)


def test_a_home_keeps_to_its_swarm_and_its_role(pair, nodes):
    with pytest.raises(p2psync.HomeError, match="no key to publish"):
        pair.nodes.publisher("worker")
    with pytest.raises(p2psync.HomeInUseError, match="in use"):
        pair.nodes.publisher(listen=f"127.0.0.1:{free_port()}")
    nodes.run("init", "--home", "other", "--address", "127.0.0.1:1")
    with pytest.raises(p2psync.InviteError, match="another swarm"):
        pair.nodes.subscriber(nodes.folder / "other" / "invite")
    with pytest.raises(p2psync.InviteError, match="another swarm"):
        nodes.subscriber(pair.publisher.invite, "other")


def test_secrets_are_for_their_owner_alone(pair):
    home = Home(pair.nodes.folder / "trainer")
    for path in (home / "root.key", home / "identity.key", home / "invite", socket_path(home).parent):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
    assert pair.publisher.invite[-40:] not in (home / "node.log").read_text()


def test_a_port_in_use_is_named_and_makes_no_swarm(nodes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(p2psync.NetworkError, match=f"port {port} is in use"):
            nodes.publisher(listen=f"127.0.0.1:{port}")
    assert not (nodes.folder / "trainer" / "root.key").exists()


def test_a_node_ends_with_a_killed_client_whose_forked_child_lives_on(nodes):
    program = (
        "import os, sys, p2psync\n"
        f"publisher = p2psync.Publisher('home', {LOOPBACK!r})\n"
        "if os.fork():\n"
        "    print('node', publisher.status()['pid'], flush=True)\n"
        "sys.stdin.read()\n"
    )
    client = nodes.start(program=("-c", program), stdin=subprocess.PIPE)
    node = int(read_until(client, "node").split()[1])
    client.send_signal(signal.SIGKILL)
    eventually(lambda: is_gone(node))


def test_a_second_close_does_not_stop_the_node_under_the_first(nodes, monkeypatch):
    publisher = nodes.publisher()
    version = publisher.publish({"w": torch.ones(3)})
    flush = flush_and_linger._flush
    sealed = []

    def flush_after_another_close(session):
        other = threading.Thread(target=publisher.close)
        other.start()
        other.join()
        flush(session)
        sealed.append(session.status().version)

    monkeypatch.setattr(flush_and_linger, "_flush", flush_after_another_close)
    publisher.close()
    assert sealed == [version]


def test_a_forked_child_closes_only_its_own_copy_of_a_publisher(pair):
    def close():
        pair.publisher.close()
        with pytest.raises(p2psync.UsageError, match="closed"):
            pair.publisher.status()

    child = multiprocessing.get_context("fork").Process(target=close)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert pair.send({"w": torch.ones(2)}) == pair.publisher.version


def test_importing_the_package_is_light():
    heavy = "{'torch', 'libp2p', 'numba', 'trio'}"
    program = f"import sys, p2psync, p2psync.cli.main; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
