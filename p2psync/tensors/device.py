"""Copying bytes between the host and an accelerator, for `comparing` and `writing`.

Those use only device-neutral torch, so tests force their path on a CPU by replacing `is_on_device`, `SLAB_BYTES` and
the copies. Use these names through the module, or that would not reach them.
"""

import ctypes
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.rows import address_of
from p2psync.errors import NoRoomError
from p2psync.tensors import views

SLAB_BYTES = 64 * SEGMENT_BYTES  # of weights at a time, which bounds the scratch memory on the device

# Only torch's allocator raises `OutOfMemoryError`. Loading a kernel, making a stream and pinning memory fail like this.
_DRIVER_OUT_OF_MEMORY = ("CUDA error: out of memory", "CUDA driver error: out of memory", "HIP error: out of memory")


def is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


@contextmanager
def needing_memory(action: str, cure: str = "free 512 MB on it") -> Iterator[None]:
    """Raises `NoRoomError` if the device runs out of memory in the block. `action` reads like "apply a version"."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError):
            if not str(error).startswith(_DRIVER_OUT_OF_MEMORY):
                raise
            cure += ", call torch.cuda.empty_cache(), check that the host has memory to pin"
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


def queue_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies between the device and pinned memory, on the current stream. Only a `Fence` tells when that has ended."""
    has_fences = {target.device.type, source.device.type} <= {"cpu", "cuda"}
    target.copy_(source, non_blocking=has_fences)


def queue_upload(content: Array, target: torch.device) -> torch.Tensor:
    """Like `to_device`, but it does not wait. `content` is copied to pinned memory, and may change at once."""
    source = from_numpy(np.ascontiguousarray(content))
    staging = host_buffer(content.nbytes, target).view(source.dtype).view(source.shape).copy_(source)
    uploaded = torch.empty(source.shape, dtype=source.dtype, device=target)
    queue_copy(uploaded, staging)
    return uploaded


class Fence:
    """Marks the work that is queued on a GPU's current stream so far. Other devices need none, and there it is idle."""

    def __init__(self, target: torch.device) -> None:
        self._target = target
        self._event = torch.cuda.current_stream(target).record_event() if target.type == "cuda" else None

    def wait(self) -> None:
        """Waits until that work has ended. It returns at once if the host has since waited for later work."""
        if self._event is not None:
            self._event.synchronize()

    def hold_back_stream(self) -> None:
        """Makes whatever is queued on the current stream from now on wait for that work. The host does not wait."""
        if self._event is not None:
            torch.cuda.current_stream(self._target).wait_event(self._event)


class Download:
    """A contiguous tensor's bytes, on their way to pinned memory that this owns. The tensor may be freed at once."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._buffer = host_buffer(tensor.nbytes, tensor.device)
        queue_copy(self._buffer, tensor.view(torch.uint8).view(-1))
        self._arrival = Fence(tensor.device)

    def result(self) -> Array:
        """Returns the bytes as flat uint8, once they have arrived."""
        self._arrival.wait()
        return self._buffer.numpy()


@contextmanager
def side_stream(target: torch.device) -> Iterator[None]:
    """Queues the block's work on a second stream, after what is on the current one so far and beside what follows."""
    if target.type != "cuda":
        yield
        return
    stream = _side_stream_of(target)
    stream.wait_stream(torch.cuda.current_stream(target))
    with torch.cuda.stream(stream):
        yield


@cache
def _side_stream_of(target: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(target)  # type: ignore[no-untyped-call]


def from_numpy(content: Array) -> torch.Tensor:
    """Returns a CPU tensor over the array's memory. It may only be read, and only while `content` lives."""
    if not content.flags.writeable:  # go by address, because torch warns of read-only arrays
        memory = (ctypes.c_byte * content.nbytes).from_address(address_of(content))
        content = np.frombuffer(memoryview(memory), content.dtype).reshape(content.shape)
    return torch.from_numpy(content)
