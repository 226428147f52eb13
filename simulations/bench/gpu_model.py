"""A synthetic model that is made and trained on its own device, which takes a GPU milliseconds."""

from collections.abc import Iterator

import torch

from simulations.bench.steps import State
from simulations.bench.synthetic import SPREAD

CHANGED_SHARE = 0.01

_ROW = 256  # weights, so that every tensor is aligned as a real one is
_PIECE = 1 << 28  # weights at a time, which bounds the temporaries and keeps `nonzero` below 2^31 elements


def random_weights(model_bytes: float, tensors: int, device: torch.device) -> State:
    """Returns bf16 tensors of one size, each with memory of its own."""
    rows = max(round(model_bytes / tensors / (2 * _ROW)), 1)
    weights = {}
    for number in range(tensors):
        tensor = torch.empty((rows, _ROW), dtype=torch.bfloat16, device=device)
        weights[f"layers.{number}.weight"] = tensor.normal_(std=SPREAD)
    return weights


def train_in_place(weights: State) -> None:
    """Moves a random share of the weights to a neighbouring bf16 value, as most of a real step's changes do."""
    for lanes in pieces_of(weights):
        is_changed = torch.rand(lanes.shape, device=lanes.device) < CHANGED_SHARE
        lanes.bitwise_xor_(is_changed.to(lanes.dtype))


def pieces_of(weights: State) -> Iterator[torch.Tensor]:
    """Yields flat int16 views that cover the weights: one for each tensor, unless it is huge."""
    for tensor in weights.values():
        yield from torch.split(tensor.view(torch.int16).view(-1), _PIECE)
