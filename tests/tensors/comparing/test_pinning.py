"""The default path on a GPU, on which old slabs come straight from pinned memory. A stand-in plays NVIDIA's driver."""

import gc
from contextlib import nullcontext

import pytest
import torch

from p2psync.client.distributed.shard_copies import ShardCopies
from p2psync.tensors import device, views
from p2psync.tensors.capturing.items import DeviceTensor, ShardItem
from p2psync.tensors.comparing import pinning, uploads
from p2psync.tensors.sharding.regions import Region
from tests.support.device_weights import all_changed, odd_weights, split_into
from tests.support.processes import PATIENCE
from tests.support.weights import assert_same

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.filterwarnings("ignore:Most fp32", "ignore:.*NaN or infinite"),
]

NOT_SUPPORTED = 801


class StandInDriver:
    """Keeps the ranges that are registered, and counts the bytes that reach the device with and without staging."""

    def __init__(self):
        self.answer = 0
        self.attempts = 0
        self.ranges = {}
        self.direct_bytes = 0
        self.staged_bytes = 0

    def cuMemHostRegister_v2(self, address, size, flags):
        self.attempts += 1
        if not self.answer:
            self.ranges[address.value] = size.value
        return self.answer

    def cuMemHostUnregister(self, address):
        del self.ranges[address.value]
        return 0

    def cuCtxGetCurrent(self, context):
        return 0

    cuCtxPushCurrent_v2 = cuCtxPopCurrent_v2 = cuCtxGetCurrent

    def note_copy(self, source):
        for start, size in self.ranges.items():
            if start <= source.data_ptr() < start + size:
                assert source.data_ptr() + source.nbytes <= start + size, "CUDA refuses a copy that leaves its range"
                self.direct_bytes += source.nbytes


@pytest.fixture
def driver(monkeypatch):
    driver = StandInDriver()
    real_copy = device.queue_copy
    real_staged = uploads._staged

    def queue_copy(target, source):
        driver.note_copy(source)
        real_copy(target, source)

    def staged(slab, *others):
        driver.staged_bytes += slab.size
        return real_staged(slab, *others)

    monkeypatch.setattr(pinning, "driver_for", lambda target: nullcontext(driver))
    monkeypatch.setattr(device, "queue_copy", queue_copy)
    monkeypatch.setattr(uploads, "_staged", staged)
    return driver


@pytest.fixture(scope="module")
def worker(module_nodes):
    return module_nodes.subscriber(module_nodes.publisher().invite, "trainer")


def send_steps(publisher, worker, state):
    for seed, share in enumerate([0, 0.01, 1]):
        state = all_changed(state, share, seed)
        worker.wait(publisher.publish(state), PATIENCE)
        assert_same(worker.state_dict(), state)


def test_the_nodes_memory_is_pinned_once_and_read_with_no_staging(driver, module_nodes, worker):
    state = odd_weights() | split_into(300)
    with module_nodes.publisher() as publisher:
        send_steps(publisher, worker, state)
        assert driver.attempts == len(driver.ranges) == 1
    assert driver.direct_bytes >= 2 * sum(tensor.nbytes for tensor in state.values())
    assert not driver.staged_bytes
    gc.collect()
    assert not driver.ranges


def test_a_new_table_lets_go_of_the_old_memory(driver, module_nodes, worker):
    with module_nodes.publisher() as publisher:
        send_steps(publisher, worker, split_into(5, 1))
        send_steps(publisher, worker, split_into(5, 1) | {"added": torch.ones(3)})
        gc.collect()
        assert len(driver.ranges) == 1


def test_a_driver_that_refuses_is_asked_once(driver, module_nodes, worker):
    driver.answer = NOT_SUPPORTED
    with module_nodes.publisher() as publisher:
        worker.wait(publisher.publish({"other": torch.ones(3)}), PATIENCE)
        send_steps(publisher, worker, split_into(7, 1))
    assert driver.attempts == 1
    assert driver.staged_bytes


def test_the_copies_of_shards_are_read_with_no_staging(driver):
    state = {name: tensor for name, tensor in odd_weights().items() if tensor.numel()}
    copies = ShardCopies("host")
    for seed, share in enumerate([0, 0.01, 1]):
        state = all_changed(state, share, seed)
        copies.begin(are_current=True, threads=1)
        copies.update([whole_shard(name, tensor) for name, tensor in state.items()])
        copies.end()
        for name, tensor in state.items():
            assert copies.by_name[name].content.tobytes() == views.bytes_of(tensor).tobytes()
    assert driver.attempts == 1
    assert driver.direct_bytes
    assert not driver.staged_bytes
    copies.clear()
    gc.collect()
    assert not driver.ranges


def whole_shard(name, tensor):
    entry = views.entry_for(name, tensor)
    region = Region(tuple(tensor.shape), tensor.itemsize, tuple(((0, length),) for length in tensor.shape))
    return ShardItem(entry, region, DeviceTensor(entry, tensor, tensor.dtype))
