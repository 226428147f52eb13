"""The counters that the tests of the device path rely on."""

import numpy as np
import pytest
import torch

from p2psync.errors import NoRoomError
from p2psync.tensors import device
from tests.support.device_watch import DeviceWatch

WAITING = {
    "nonzero": lambda tensor: tensor.nonzero(),
    "item": lambda tensor: tensor[0].item(),
    "truth": lambda tensor: bool(tensor.any()),
    "tolist": lambda tensor: tensor.tolist(),
    "mask": lambda tensor: tensor[tensor > 0],
    "list": lambda tensor: tensor[[1, 2]],
    "to_host": lambda tensor: device.to_host(tensor),
    "to_device": lambda tensor: device.to_device(np.ones(3), tensor.device),
    "wait_for": lambda tensor: device.wait_for([tensor]),
    "blocking copy": lambda tensor: tensor.copy_(device.host_buffer(8, tensor.device)),
}


@pytest.mark.parametrize("name", WAITING)
def test_each_kind_of_wait_counts_once(name):
    tensor = torch.ones(8, dtype=torch.uint8)
    with DeviceWatch() as watch:
        WAITING[name](tensor)
    assert len(watch.waits) == 1


def test_queued_work_is_no_wait():
    tensor = torch.ones(8, dtype=torch.uint8)
    with DeviceWatch() as watch:
        buffer = device.host_buffer(8, tensor.device)
        buffer.copy_(tensor + 1, non_blocking=True)
        buffer.numpy()
    assert watch.waits == []
    assert watch.launches == 2


def test_the_peak_counts_only_what_is_alive_at_once_on_the_device():
    tensor = torch.ones(1000, dtype=torch.uint8)
    with DeviceWatch() as watch:
        for _ in range(3):
            device.to_host(tensor.view(10, 100).clone().add_(1))
    assert (watch.peak_bytes, watch.live_bytes, watch.allocations) == (1000, 0, 3)


def test_running_out_of_memory_names_the_cure_and_frees_the_scratch():
    def work():
        scratch = torch.ones(1000)
        return scratch + 1

    with (
        DeviceWatch(failing_allocation=1) as watch,
        pytest.raises(NoRoomError, match="to add: free 512 MB") as caught,
        device.needing_memory("add"),
    ):
        work()
    assert isinstance(caught.value.__cause__, torch.OutOfMemoryError)
    assert watch.live_bytes == 0


def test_cuda_itself_running_out_of_memory_is_as_clear():
    """That is no `OutOfMemoryError`. It happens when torch's cache holds the whole GPU and a kernel is first used."""
    with pytest.raises(NoRoomError, match=r"to add: free 512 MB.*empty_cache"), device.needing_memory("add"):
        raise RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported")


def test_other_errors_of_cuda_are_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="illegal memory access"), device.needing_memory("add"):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
