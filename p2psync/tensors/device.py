"""Tensors on an accelerator, in torch operations that run on any device. Only changes cross to or from the host."""

import ctypes
from collections.abc import Iterable

import numpy as np
import torch

from p2psync.codec.bulk import address_of
from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.tensors import views

SLAB_BYTES = 64 * SEGMENT_BYTES  # of a tensor at a time, which bounds the scratch memory on the device


def is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


def is_writable_by_numpy(tensor: torch.Tensor) -> bool:
    return views.is_plain(tensor) and not is_on_device(tensor)


def to_host(tensor: torch.Tensor) -> Array:
    return views.bytes_of(tensor.to("cpu", copy=True))


def to_device(content: Array, device: torch.device) -> torch.Tensor:
    return from_numpy(content).to(device, copy=True)


def wait_for(written: Iterable[torch.Tensor]) -> None:
    """Copies on a GPU are only queued, and the caller may go on with another stream."""
    for device in {tensor.device for tensor in written if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def flattened(tensor: torch.Tensor) -> torch.Tensor:
    """With a stride of 1 even for a single element, as a view of another dtype needs."""
    contiguous = views.as_integers(tensor.resolve_conj().resolve_neg()).contiguous().view(tensor.dtype)
    return contiguous.as_strided((tensor.numel(),), (1,))


def from_numpy(content: Array) -> torch.Tensor:
    """Only to be read, while `content` lives. It goes by address because torch warns of read-only arrays."""
    if not content.flags.writeable:
        memory = (ctypes.c_byte * content.nbytes).from_address(address_of(content))
        content = np.frombuffer(memoryview(memory), content.dtype).reshape(content.shape)
    return torch.from_numpy(content)
