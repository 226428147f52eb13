"""Copying bytes between the host and an accelerator, for `capturing/device_baseline.py` and `writing/backends.py`.

Those use only device-neutral torch, so tests force their path on a CPU by replacing `is_on_device`, `SLAB_BYTES` and
the copies. Use these names through the module, or that would not reach them.
"""

import ctypes
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.rows import address_of
from p2psync.errors import NoRoomError
from p2psync.tensors import views

SLAB_BYTES = 64 * SEGMENT_BYTES  # of a tensor at a time, which bounds the scratch memory on the device


def is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


def is_writable_by_numpy(tensor: torch.Tensor) -> bool:
    return views.is_plain(tensor) and not is_on_device(tensor)


@contextmanager
def needing_memory(action: str, cure: str = "free 512 MB on it") -> Iterator[None]:
    """Raises `NoRoomError` if the device runs out of memory in the block. `action` reads like "apply a version"."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)  # or whoever holds the error would keep the scratch memory too
        raise NoRoomError(f"the device has too little memory to {action}: {cure}, and call again") from error


def host_buffer(size: int, target: torch.device) -> torch.Tensor:
    """Returns uninitialised uint8 on the host. For CUDA it is pinned, so that a copy to or from it need not wait."""
    with torch.inference_mode(False):  # a later call, outside that mode, must be able to write to it
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=target.type == "cuda")


def to_host(tensor: torch.Tensor) -> Array:
    """Returns a copy of the tensor's bytes, as flat uint8. It waits for the device."""
    return views.bytes_of(tensor.to("cpu", copy=True))


def to_device(content: Array, device: torch.device) -> torch.Tensor:
    """Returns a copy on `device`, with the array's dtype and shape."""
    return from_numpy(content).to(device, copy=True)


def wait_for(written: Iterable[torch.Tensor]) -> None:
    """Waits for the writes that are queued on these tensors' GPUs, since the caller may go on with another stream."""
    for device in {tensor.device for tensor in written if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def flattened(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor with one axis: a view if it is contiguous, and otherwise a copy on its device.

    The stride is 1 even for a single element, as a view of another dtype needs.
    """
    contiguous = views.as_integers(tensor.resolve_conj().resolve_neg()).contiguous().view(tensor.dtype)
    return contiguous.as_strided((tensor.numel(),), (1,))


def from_numpy(content: Array) -> torch.Tensor:
    """Returns a CPU tensor over the array's memory. It may only be read, and only while `content` lives."""
    if not content.flags.writeable:  # go by address, because torch warns of read-only arrays
        memory = (ctypes.c_byte * content.nbytes).from_address(address_of(content))
        content = np.frombuffer(memoryview(memory), content.dtype).reshape(content.shape)
    return torch.from_numpy(content)
