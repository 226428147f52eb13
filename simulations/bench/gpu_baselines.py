"""What `bench-gpu` compares p2psync with. Each may leave work queued on the device, for the caller to wait for."""

from collections.abc import Callable

import torch

from simulations.bench.gpu_model import pieces_of
from simulations.bench.steps import State

# The copies go through buffers of this size. That is far beyond a GPU's cache, so they are as fast as one copy of the
# whole model would be, and need no memory for one.
_BUFFER_BYTES = 1 << 30


def device_copy(model_bytes: int, device: torch.device) -> Callable[[], None]:
    """Returns a function that copies a model's worth of bytes within the device."""
    source = _random_buffer(model_bytes, device)
    target = torch.empty_like(source)
    return lambda: _copy(target, source, model_bytes)


def pinned_copy(model_bytes: int, device: torch.device) -> Callable[[], None]:
    """Returns a function that copies a model's worth of bytes to pinned memory on the host."""
    source = _random_buffer(model_bytes, device)
    target = torch.empty(len(source), dtype=torch.uint8, pin_memory=source.is_cuda)
    return lambda: _copy(target, source, model_bytes)


def nonzero_and_gather(old: State, new: State) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Finds each tensor's changes as other systems do, and brings their int32 positions and new values to the host."""
    changes = []
    for before, after in zip(pieces_of(old), pieces_of(new), strict=True):
        positions = (before != after).nonzero().view(-1)
        values = after[positions]
        # Without blocking, torch copies to pinned memory, which is the fastest that this way can be.
        changes.append((positions.int().to("cpu", non_blocking=True), values.to("cpu", non_blocking=True)))
    return changes


def _random_buffer(model_bytes: int, device: torch.device) -> torch.Tensor:
    return torch.randint(256, (min(model_bytes, _BUFFER_BYTES),), dtype=torch.uint8, device=device)


def _copy(target: torch.Tensor, source: torch.Tensor, total_bytes: int) -> None:
    for done in range(0, total_bytes, len(source)):
        length = min(len(source), total_bytes - done)
        target[:length].copy_(source[:length], non_blocking=True)
