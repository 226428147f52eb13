"""Running the GPU's tests and benchmark on a CPU. Only this module knows how p2psync is made to go along."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.tensors import device


def why_no_gpu() -> str | None:
    """Returns what to tell the user if torch has no GPU to use, and otherwise None."""
    if torch.cuda.is_available():
        return None
    cause = "finds no GPU" if torch.version.cuda or torch.version.hip else "is built without CUDA"
    return f"torch {torch.__version__} {cause}, so nothing was run. To rehearse on the CPU, pass --rehearse."


@contextmanager
def forced_device_path() -> Iterator[None]:
    """Within the block, this process treats CPU tensors as a device's, in slabs that small tensors already fill."""
    with (
        mock.patch.object(device, "is_on_device", _is_always_on_device),
        mock.patch.object(device, "SLAB_BYTES", 2 * SEGMENT_BYTES),
    ):
        yield


def _is_always_on_device(tensor: torch.Tensor) -> bool:
    return True
