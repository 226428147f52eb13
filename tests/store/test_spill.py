"""`max_disk` counts changes that spill to disk, and a model that can never fit is refused before it is read."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import p2psync
from p2psync.store.memory import changeset, draft
from p2psync.system.files import RawFile
from p2psync.tensors.capturing import capture, host_comparing
from tests.support.keeping import Keeper, Trainer, bytes_in, rebuilds
from tests.support.processes import PATIENCE
from tests.support.weights import assert_same

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="finds nameless files through /proc")

MODEL_BYTES = 8_000_000
SMALL_FILES = 330_000  # that docs/versions.md adds to each threshold


@pytest.fixture(autouse=True)
def early_spills(monkeypatch):
    """As for a large model: a sixteenth of it stays in memory."""
    for module in (capture, draft):
        monkeypatch.setattr(module, "memory_budget", lambda *_: MODEL_BYTES // 16)
    monkeypatch.setattr(changeset, "_RESERVE_BYTES", 1 << 16)


def nameless_bytes(home):
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            found = link.stat()
            is_spill = Path(os.readlink(link)).parent == home / "scratch" and "pack" not in os.readlink(link)
            if is_spill and not found.st_nlink and found.st_mode & 0o170000 == 0o100000:
                sizes[found.st_ino] = found.st_size
    return sum(sizes.values())


def noise():
    return {f"w{number}": torch.randint(256, (MODEL_BYTES // 8,), dtype=torch.uint8) for number in range(8)}


def nudged(state):
    return {name: torch.cat([tensor[:100] + 1, tensor[100:]]) for name, tensor in state.items()}


@pytest.mark.parametrize(("factor", "dense_versions"), [(2.1, 0), (3.05, 4)])
def test_a_trainer_stays_under_each_documented_threshold(nodes, monkeypatch, factor, dense_versions):
    limit = int(factor * MODEL_BYTES) + SMALL_FILES
    publisher = nodes.publisher(max_disk=limit, keep_versions=20)
    home = nodes.folder / "trainer"
    reader = nodes.subscriber(publisher.invite, "trainer", listen=None)  # for whom the node would copy the changes
    spills = []
    totals = []
    is_over = threading.Event()

    def used():
        return bytes_in(home) + nameless_bytes(home)

    def sample():
        spills.append(nameless_bytes(home))
        totals.append(min(used(), used()))  # one count beside a compaction adds up files that never met

    def keep_sampling():
        while not is_over.wait(0.001):
            sample()

    def write_and_sample(file, offset, data):
        write(file, offset, data)
        sample()  # a spill may come and go between two turns of the thread

    write = RawFile.write
    monkeypatch.setattr(RawFile, "write", write_and_sample)
    sampler = threading.Thread(target=keep_sampling)
    sampler.start()
    try:
        model = noise()
        for _ in range(1 + dense_versions):
            for state in (dense := noise(), nudged(dense)):
                publisher.wait(publisher.publish(state), nodes=0, timeout=PATIENCE)
                reader.apply(model)
    finally:
        is_over.set()
        sampler.join()
    assert_same(model, state)
    assert max(spills) > MODEL_BYTES // 2
    assert max(totals) <= limit


def test_a_follower_stays_under_the_threshold_for_any_patch(tmp_path, monkeypatch, no_fsync):
    limit = int(3.05 * MODEL_BYTES) + SMALL_FILES
    trainer = Trainer(tmp_path / "trainer", {f"w{number}": (MODEL_BYTES // 16,) for number in range(8)})
    node = Keeper(tmp_path / "node", max_disk=limit, keep_versions=20)
    samples = []
    write = RawFile.write

    def write_and_sample(file, offset, data):
        write(file, offset, data)
        samples.append((bytes_in(node.home.path), nameless_bytes(node.home.path)))

    monkeypatch.setattr(RawFile, "write", write_and_sample)
    for rate in (0, 1e-7, 1, 1e-7, 1e-7, 1, 1, 1e-7, 1, 1):
        seal = trainer.publish(rate)
        node.follow(trainer, seal)
        node.maintain()
    assert max(spilled for _, spilled in samples) > MODEL_BYTES // 2
    assert max(map(sum, samples)) <= limit
    assert rebuilds(node.home, 10, trainer.states[10])


def test_a_compaction_and_a_spill_take_turns_at_the_same_room(tmp_path, no_fsync, monkeypatch):
    monkeypatch.setattr("p2psync.store.disk.compaction._STEP_BYTES", MODEL_BYTES // 4)
    trainer = Trainer(tmp_path / "trainer", {f"w{number}": (MODEL_BYTES // 16,) for number in range(8)})
    node = Keeper(tmp_path / "node", max_disk=int(3.5 * MODEL_BYTES))
    node.follow(trainer, trainer.publish())
    node.store.disk.awaited_bytes = 2 * MODEL_BYTES  # which calls for a compaction
    assert node.store.maintain()
    assert list(node.home.scratch.glob("*.pack"))

    seal = trainer.publish(1)
    node._receive(trainer, seal)
    node.store.decode_ahead(node.store.log.find(seal.attempt), seal.parts - 1)
    node.maintain()
    assert nameless_bytes(node.home.path) > MODEL_BYTES // 2
    assert not list(node.home.scratch.glob("*.pack"))

    node.store.log.discard(seal.attempt)  # as when its trainer dies
    node.maintain()
    assert nameless_bytes(node.home.path) == 0
    assert list(node.home.path.glob("snapshot/0-0-1.base"))


@pytest.mark.filterwarnings("ignore:.* has holes")
@pytest.mark.parametrize(("limit", "cause"), [("100 MB", "max_disk is 100,000,000 bytes"), (None, "GB of memory")])
def test_a_checkpoint_that_can_never_fit_is_refused_from_its_header(nodes, monkeypatch, limit, cause):
    size = 1 << 30
    count = 200
    places = {
        f"w{at}": {"dtype": "U8", "shape": [size], "data_offsets": [at * size, (at + 1) * size]} for at in range(count)
    }
    header = json.dumps(places).encode()
    with open(nodes.folder / "huge.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + count * size)
    publisher = nodes.publisher(max_disk=limit)
    with monkeypatch.context() as patch:
        patch.setattr(host_comparing.HostComparer, "_read_and_compare", lambda *_: pytest.fail("a segment was read"))
        with pytest.raises(p2psync.NoRoomError, match=cause):
            publisher.publish(nodes.folder / "huge.safetensors")
    assert publisher.publish({"w": torch.ones(3)}) == 1


def test_a_stream_is_refused_once_it_is_known_not_to_fit_and_leaves_nothing_on_disk(nodes):
    publisher = nodes.publisher(max_disk=MODEL_BYTES)
    taken = []

    def stream():
        for name, tensor in noise().items():
            taken.append(name)
            yield name, tensor

    with pytest.raises(p2psync.NoRoomError) as refusal:
        publisher.publish(stream())
    assert len(taken) == 4
    assert refusal.traceback and nameless_bytes(nodes.folder / "trainer") == 0  # though its frames hold the file


def test_too_many_side_files_are_refused_before_any_weight_is_read(nodes):
    publisher = nodes.publisher(files={f"vocab{number}.txt": b"a" for number in range(201)})
    weights = iter(noise().items())
    with pytest.raises(p2psync.Error, match="side files"):
        publisher.publish(weights)
    assert len(list(weights)) == 8
