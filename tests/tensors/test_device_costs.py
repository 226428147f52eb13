"""What `publish` and both kinds of `apply` would cost on a GPU: waits, operations and scratch memory."""

import numpy as np
import pytest
import torch

import p2psync
from p2psync.tensors.writing.windows import OpenWindow
from tests.support.device_watch import DeviceWatch
from tests.support.device_weights import SCRATCH_BYTES, SLAB_BYTES, all_changed, changed, split_into
from tests.support.processes import PATIENCE
from tests.support.weights import assert_same, clone

pytestmark = [pytest.mark.faults, pytest.mark.usefixtures("on_device")]

SLABS = 4


@pytest.fixture(scope="module")
def worker(module_nodes):
    """It shares the trainer's node, which the first publisher keeps up."""
    return module_nodes.subscriber(module_nodes.publisher().invite, "trainer")


@pytest.fixture(params=["host", "device"])
def baseline(request):
    return request.param


@pytest.fixture
def send(module_nodes, worker, baseline):
    with module_nodes.publisher(baseline=baseline) as publisher:
        yield lambda weights: worker.wait(publisher.publish(weights), PATIENCE)


def watched(call, *arguments):
    with DeviceWatch() as watch:
        call(*arguments)
    return watch


@pytest.mark.parametrize("count", [30, 1000])
def test_waits_and_operations_follow_the_bytes(send, worker, count):
    state = split_into(count, SLABS)
    model = clone(state)
    patched = clone(state)
    send(state)
    worker.apply(model)
    new = all_changed(state, 0.01)
    patch = p2psync.diff(state, new)
    for watch in (watched(send, new), watched(worker.apply, model), watched(p2psync.apply, patched, patch)):
        assert 0 < len(watch.waits) <= 2 * SLABS + 1
        assert watch.launches < 70 * SLABS
    assert_same(model, new)
    assert_same(patched, new)


def test_a_generator_of_small_tensors_waits_as_seldom(send, worker):
    """It refills one buffer, as a trainer that gathers each tensor does."""

    def pairs(state):
        buffer = torch.empty(max(map(len, state.values())), dtype=torch.bfloat16)
        return ((name, buffer[: len(tensor)].copy_(tensor)) for name, tensor in state.items())

    state = split_into(300, SLABS)
    send(pairs(state))
    new = all_changed(state, 0.01)
    assert len(watched(send, pairs(new)).waits) <= 5 * SLABS
    assert_same(worker.state_dict(), new)


@pytest.mark.parametrize("share", [0.1, 0.195, 1])
def test_scratch_is_bounded_whatever_has_changed(send, worker, baseline, share):
    """Bytes have the most lanes, and just under a fifth of them is the most that still goes as changes."""
    old = {"head": torch.zeros(3001, 5 * SLAB_BYTES // 3001, dtype=torch.uint8)}
    new = {"head": changed(old["head"], share)}
    model = clone(old)
    patched = clone(old)
    patch = p2psync.diff(old, new)
    kept = 5 * SLAB_BYTES if baseline == "device" else 0
    with DeviceWatch() as watch:  # over both versions, so that the baseline's own memory is seen to be freed
        send(old)
        send(new)
    assert SLAB_BYTES < watch.peak_bytes < SCRATCH_BYTES + kept
    assert watched(worker.apply, model).peak_bytes < SCRATCH_BYTES
    send(old)
    assert watched(worker.apply, model).peak_bytes < SCRATCH_BYTES
    assert watched(p2psync.apply, patched, patch).peak_bytes < SCRATCH_BYTES
    assert_same(model, old)
    assert_same(patched, new)


def test_a_new_table_never_has_two_baselines_on_the_device(send):
    state = split_into(30, 12)
    renamed = {f"new.{name}": tensor for name, tensor in state.items()}
    with DeviceWatch() as watch:
        send(state)
        send(renamed)
    assert watch.peak_bytes < 12 * SLAB_BYTES + SCRATCH_BYTES


def test_closing_frees_the_baseline(module_nodes, worker):
    publisher = module_nodes.publisher(baseline="device")
    state = split_into(3)
    with DeviceWatch() as watch:
        publisher.publish(state)
    assert watch.live_bytes > 2 * SLAB_BYTES
    publisher.close()
    assert watch.live_bytes == 0


def test_a_patch_that_runs_out_of_memory_while_writing_is_written_again(monkeypatch):
    """As when CUDA has no room to load a kernel, which giving back torch's cached memory cures."""
    old = {"sparse": torch.randn(999), "whole": torch.randn(99)}
    new = small_step(old, 0)
    patch = p2psync.diff(old, new)
    write_back = OpenWindow.write_back

    def fail_halfway(window, is_changed):
        write_back(window, is_changed & (np.arange(len(is_changed)) == 0))
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(OpenWindow, "write_back", fail_halfway)
    with pytest.raises(p2psync.NoRoomError, match="partly written"):
        p2psync.apply(clone(old), patch)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: monkeypatch.setattr(OpenWindow, "write_back", write_back))
    p2psync.apply(old, patch)
    assert_same(old, new)


def small_step(state, seed):
    return {"sparse": changed(state["sparse"], 0.1, seed), "whole": -state["whole"]}


def fails_at(allocation, call, *arguments):
    """Whether the call gets as far as this allocation, which runs out of memory."""
    try:
        with DeviceWatch(allocation):
            call(*arguments)
    except p2psync.NoRoomError as error:
        message = str(error)
    else:
        return False
    assert "512 MB" in message
    return True


def test_after_running_out_of_memory_in_publish_the_next_is_exact(send, worker):
    state = {"sparse": torch.randn(999).half(), "whole": torch.randn(99).half()}
    send(state)
    allocation = 0
    while fails_at(allocation, send, small_step(state, allocation)):
        state = small_step(state, allocation + 1000)
        send(state)
        assert_same(worker.state_dict(), state)
        allocation += 5
    assert allocation > 20


@pytest.mark.parametrize("baseline", ["host"])
def test_after_running_out_of_memory_in_apply_the_next_is_exact(send, worker):
    state = {"sparse": torch.randn(999).half(), "whole": torch.randn(99).half()}
    model = clone(state)
    send(state)
    worker.apply(model)
    allocation = 0
    has_failed = True
    while has_failed:
        state = small_step(state, allocation)
        send(state)
        has_failed = fails_at(allocation, worker.apply, model)
        worker.apply(model)
        assert_same(model, state)
        allocation += 1
    assert allocation > 5


def test_a_patch_that_runs_out_of_memory_changes_nothing():
    old = {"sparse": torch.randn(999), "whole": torch.randn(99)}
    new = small_step(old, 0)
    patch = p2psync.diff(old, new)
    model = clone(old)
    allocation = 0
    while fails_at(allocation, p2psync.apply, model, patch):
        assert_same(model, old)
        allocation += 1
    assert allocation > 2
    assert_same(model, new)
