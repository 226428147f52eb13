"""The settings of torch under which trainers and engines call p2psync, which change what CUDA does."""

from contextlib import contextmanager

import pytest
import torch

from tests.gpu.routes import carry
from tests.gpu.support import change, normal_weights
from tests.support.weights import assert_same, clone


@contextmanager
def deterministic(device):
    """On a GPU, writing by index then sorts the indices first."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def default_device(device):
    """In a rehearsal it is "meta", so that a tensor which was meant for the host fails there too."""
    return torch.device("meta" if device.name == "cpu" else device.name)


def inference(device):
    return torch.inference_mode()


@pytest.mark.parametrize("mode", [deterministic, default_device, inference])
def test_calls_in_a_mode_and_outside_it_take_turns(device, route, mode):
    """So what one call keeps is used in the other setting."""
    plain = normal_weights({"long": (device.size(real=9000, rehearsed=900), 900), "short": (7,)}, device)
    weights = {name: torch.nn.Parameter(tensor) for name, tensor in plain.items()}
    model = {name: torch.nn.Parameter(tensor) for name, tensor in clone(plain).items()}
    with torch.inference_mode():
        model["short"] = model["short"].clone()  # as an engine's weights are
    for share in (0.01, 1):
        change(weights, share)
        with mode(device):
            carry(route, weights, model)
        assert_same(model, weights)
        change(weights, 0.01)
        carry(route, weights, model)
        assert_same(model, weights)
