"""`p2psync.diff` on tensors that take the device path."""

from unittest import mock

import pytest
import torch

import p2psync
from p2psync.tensors import device
from tests.support.device_watch import DeviceWatch
from tests.support.device_weights import (
    SCRATCH_BYTES,
    SLAB_BYTES,
    all_changed,
    changed,
    odd_views,
    odd_weights,
    split_into,
)

pytestmark = pytest.mark.usefixtures("small_slabs")


def diff_with(on_device, old, new, **options):
    """Only the tensors of the list `on_device` take the device path."""
    storages = {tensor.untyped_storage().data_ptr() for tensor in on_device}
    with mock.patch.object(device, "is_on_device", lambda tensor: tensor.untyped_storage().data_ptr() in storages):
        return p2psync.diff(old, new, **options)


@pytest.mark.parametrize("codec", ["small", "fast"])
@pytest.mark.parametrize("share", [0, 0.01, 0.2, 0.333, 0.5, 1])
def test_the_patch_is_the_hosts_wherever_the_tensors_lie(share, codec):
    weights = odd_weights()
    old = odd_views(weights) | {"removed": torch.ones(3), "resized": torch.ones(4)}
    new = odd_views(all_changed(weights, share)) | {"added": torch.randn(999), "resized": torch.ones(5)}
    new["tied"] = new["tied"].clone()
    new["long"][600_000:1_100_000] *= -1  # a whole segment between sparse ones
    expected = p2psync.diff(old, new, codec=codec)
    both = [*old.values(), *new.values()]
    for on_device in (both, old.values(), new.values(), both[::3]):
        assert diff_with(on_device, old, new, threads=2, codec=codec) == expected


@pytest.mark.parametrize("count", [30, 3000])
def test_waits_and_operations_follow_the_bytes(on_device, count):
    old = split_into(count, slabs=4)
    new = all_changed(old, 0.01)
    with DeviceWatch() as watch:
        p2psync.diff(old, new)
    assert len(watch.waits) <= 4 + 1
    assert watch.launches < 4 * 70


def test_only_the_old_bytes_and_the_changes_reach_the_host(on_device):
    old = split_into(30)
    size = sum(tensor.nbytes for tensor in old.values())
    with mock.patch.object(device, "host_buffer", wraps=device.host_buffer) as buffers:
        p2psync.diff(old, all_changed(old, 0.01))
    assert size < sum(call.args[0] for call in buffers.call_args_list) < 1.05 * size


@pytest.mark.parametrize("share", [0.195, 1])
def test_scratch_is_bounded(on_device, share):
    old = torch.zeros(3001, 3 * SLAB_BYTES // 3001, dtype=torch.uint8).T
    new = changed(old, share)
    with DeviceWatch() as watch:
        p2psync.diff({"a": old}, {"a": new})
    assert SLAB_BYTES < watch.peak_bytes < SCRATCH_BYTES
    assert watch.live_bytes == 0


def test_running_out_of_memory_at_any_point_is_a_clear_error(on_device):
    old = {"sparse": torch.randn(999), "whole": torch.randn(99)}
    new = {"sparse": changed(old["sparse"], 0.1), "whole": -old["whole"], "added": torch.ones(3)}
    with DeviceWatch() as counted:
        expected = p2psync.diff(old, new)
    for number in range(counted.allocations):
        with DeviceWatch(number), pytest.raises(p2psync.NoRoomError, match="free 512 MB"):
            p2psync.diff(old, new)
    assert p2psync.diff(old, new) == expected
