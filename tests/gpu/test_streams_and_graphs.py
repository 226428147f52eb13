"""p2psync keeps its place in the caller's stream, and writes to the memory that a CUDA graph has captured."""

import torch

from tests.gpu.routes import carry
from tests.gpu.support import change, normal_weights
from tests.support.weights import assert_same, bits, clone

SHAPES = {"embed": (4000, 1024), "weight": (512, 512), "bias": (7,)}


def in_step(device, route):
    """Returns a trainer's weights and a model that has followed them, so that later calls start their work at once."""
    weights = normal_weights(SHAPES, device)
    model = clone(weights)
    for _ in range(2):
        change(weights, 0.01)
        carry(route, weights, model)
    return weights, model


def test_a_capture_sees_what_its_stream_has_queued_and_nothing_later(device, route):
    weights, model = in_step(device, route)
    expected = clone(weights)
    for _ in range(3):
        change(expected, 0.01)
        with device.slow_side_stream():
            for name, tensor in weights.items():
                tensor.copy_(expected[name])
            route.send(weights, model)
        for tensor in weights.values():
            tensor.zero_()  # on the default stream, which does not wait for the other
        route.wait()
        route.write(model)
        assert_same(model, expected)


def test_a_write_follows_what_its_stream_has_queued_and_is_done_when_it_returns(device, route):
    weights, model = in_step(device, route)
    seen_before = clone(model)
    seen_after = clone(model)
    for _ in range(3):
        old = clone(model)
        change(weights, 0.01)
        route.send(weights, model)
        route.wait()
        with device.slow_side_stream():
            for name, tensor in model.items():
                seen_before[name].copy_(tensor)  # like a forward pass that is still queued
            route.write(model)
        for name, tensor in model.items():
            seen_after[name].copy_(tensor)  # on the default stream
        device.synchronize()
        assert_same(seen_before, old)
        assert_same(seen_after, weights)


def test_a_captured_forward_pass_uses_each_new_version(device, route):
    weights, model = in_step(device, route)
    identity = torch.eye(512, dtype=torch.bfloat16, device=device.name)  # so the product is exact with any kernel
    output = torch.zeros_like(identity)
    forward = device.capture(lambda weight, out: torch.mm(identity, weight, out=out), model["weight"], output)
    for share in (0.01, 1):
        change(weights, share)
        weights["weight"][weights["weight"].abs() < 1e-30] = 1  # a kernel may flush subnormals
        carry(route, weights, model)
        forward()
        assert torch.equal(output, weights["weight"])


def test_a_captured_optimizer_step_is_published(device, route):
    """A replay changes the weights without torch's knowledge, so their `_version` stays."""
    weights, model = in_step(device, route)
    step = device.capture(lambda weight: bits(weight)[::50].add_(1), weights["embed"])
    for _ in range(2):
        step()
        assert not torch.equal(model["embed"], weights["embed"])
        carry(route, weights, model)
        assert_same(model, weights)
