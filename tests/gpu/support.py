"""Weights that are made, changed and compared on the device, so that large ones cost little time."""

import torch

from tests.support.weights import bits

_PIECE = 1 << 26  # elements at a time, which bounds the temporaries


def normal_weights(shapes, device):
    return {name: torch.randn(shape, dtype=torch.bfloat16, device=device.name) for name, shape in shapes.items()}


def change(weights, share):
    """Flips the lowest bit of a random share of the weights, in place."""
    for tensor in weights.values():
        for lanes in bits(tensor).view(-1).split(_PIECE):
            is_changed = torch.rand(lanes.shape, device=lanes.device) < share
            lanes.bitwise_xor_(is_changed.to(lanes.dtype))
