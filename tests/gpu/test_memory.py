"""Scratch memory on the device is bounded, and running out of it does no harm."""

import pytest

import p2psync
from tests.gpu.routes import carry
from tests.gpu.support import change, normal_weights
from tests.support.weights import assert_same, clone

SCRATCH_BYTES = 512e6
FREE_BYTES = [0, 3 << 20, 24 << 20, 100 << 20]  # so that a call fails at its start, part of the way, or not at all


@pytest.mark.parametrize("share", [0.1, 1], ids=["a tenth changed", "all changed"])
def test_scratch_is_bounded_whatever_has_changed(request, device, route, share):
    rows = device.size(real=152_064, rehearsed=600)  # the head of a model with a large vocabulary
    old = normal_weights({"head": (rows, 4096)}, device)
    new = clone(old)
    change(new, share)
    model = clone(old)
    has_baseline_on_device = request.node.callspec.params["route"] == "device"
    limit = SCRATCH_BYTES + (old["head"].nbytes if has_baseline_on_device else 0)
    with device.watching_memory() as peak:  # from the first call, so that buffers which are kept count too
        for weights in (old, new):
            route.send(weights, model)
            assert peak() <= limit
            route.wait()
            route.write(model)
            assert peak() <= limit
    assert_same(model, new)


def runs_out_of_memory(device, free_bytes, call, *arguments):
    """Whether the call fails. If it does, the error must be p2psync's own, and name the cause."""
    with device.with_free_memory(free_bytes):
        try:
            call(*arguments)
        except p2psync.Error as error:
            message = str(error)
        else:
            return False
    assert "memory" in message
    return True


def layers(device):
    rows = device.size(real=4096, rehearsed=200)
    return normal_weights({f"layers.{number}": (rows, 4096) for number in range(4)}, device)


@pytest.mark.parametrize("route", ["device"], indirect=True)
def test_a_baseline_that_does_not_fit_is_a_clear_error(device, route):
    weights = layers(device)
    model = clone(weights)
    assert runs_out_of_memory(device, weights["layers.0"].nbytes * 3, route.send, weights, model)
    for _ in range(2):
        change(weights, 0.01)
        carry(route, weights, model)
        assert_same(model, weights)


def test_the_call_after_one_that_ran_out_of_memory_is_exact(device, route):
    """A call may also succeed, in scratch memory that it kept from an earlier one."""
    weights = layers(device)
    model = clone(weights)
    carry(route, weights, model)
    for free_bytes in FREE_BYTES:
        change(weights, 0.1)
        if runs_out_of_memory(device, free_bytes, route.send, weights, model):
            route.send(weights, model)
        route.wait()
        if runs_out_of_memory(device, free_bytes, route.write, model):
            route.write(model)
        assert_same(model, weights)
