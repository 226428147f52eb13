"""How bytes reach one live tensor's memory: through numpy on the host, or through torch on any device."""

from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import torch

from p2psync.codec.checksum import BLOCK_WORDS, WORD_KEYS, block_key, checksum
from p2psync.codec.dtypes import Array
from p2psync.tensors import device, views

_BLOCK_BYTES = 4 * BLOCK_WORDS


class SparseWrite(NamedTuple):
    """New values for some lanes of a live tensor, in arrays on the host."""

    start: int  # in bytes, from the start of the live tensor
    positions: Array  # uint32, in lanes from `start`
    values: Array  # unsigned integers, one for each position


class Backend(Protocol):
    """One live tensor as flat bytes in row-major order. A `TensorWriter` uses it for one update."""

    def write(self, start: int, content: Array) -> None:
        """Copies `content`, which is uint8 on the host, to the byte offset `start`."""

    def scatter(self, writes: list[SparseWrite]) -> None:
        """Sets single lanes. There is at least one write, all have one width, and no lane is named twice."""

    def checksum(self) -> int:
        """Returns the checksum of all the bytes, with what has been written so far."""

    def finish(self) -> None:
        """Moves any staged writes into the tensor itself."""


def backend_for(tensor: torch.Tensor) -> Backend:
    if device.is_writable_by_numpy(tensor):
        return HostBackend(tensor)
    return DeviceBackend(tensor)


class HostBackend:
    """The backend for a contiguous CPU tensor. It writes through a numpy view of the tensor's own memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._bytes = views.bytes_of(tensor)

    def write(self, start: int, content: Array) -> None:
        self._bytes[start : start + len(content)] = content

    def scatter(self, writes: list[SparseWrite]) -> None:
        for start, positions, values in writes:
            self._bytes[start:].view(values.dtype)[positions] = values

    def checksum(self) -> int:
        return checksum(self._bytes, 0)

    def finish(self) -> None:
        """Does nothing, since nothing is staged."""


class DeviceBackend:
    """The backend for a tensor on an accelerator, or a strided one. It uses only device-neutral torch operations.

    A strided tensor is staged in a contiguous copy on its own device until `finish`.
    `checksum` waits for the device, since it reads the result back.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._integers = views.as_integers(tensor)
        self._flat = device.flattened(self._integers)
        self._bytes = self._flat.view(torch.uint8)

    def write(self, start: int, content: Array) -> None:
        for at in range(0, len(content), device.SLAB_BYTES):
            slab = self._upload(content[at : at + device.SLAB_BYTES])
            self._bytes[start + at : start + at + len(slab)] = slab

    def scatter(self, writes: list[SparseWrite]) -> None:
        width = writes[0].values.itemsize
        lanes = self._bytes.view(views.INTEGERS[width])
        positions = self._upload(np.concatenate([write.positions for write in writes]).view(np.int32))
        values = self._upload(np.concatenate([write.values for write in writes]).view(np.uint8))
        # Positions cross the bus as 32 bits, and only become 64-bit indices on the device.
        spans = np.array([(write.start // width, len(write.values)) for write in writes], np.int64)
        first_lanes, counts = self._upload(spans).unbind(1)
        indices = first_lanes.repeat_interleave(counts, output_size=len(positions)) + positions
        lanes[indices] = values.view(lanes.dtype)

    def checksum(self) -> int:
        total = torch.zeros((), dtype=torch.int64, device=self._bytes.device)
        for start in range(0, len(self._bytes), device.SLAB_BYTES):
            slab = self._bytes[start : start + device.SLAB_BYTES]
            if len(slab) % _BLOCK_BYTES or slab.storage_offset() % 4:  # the copy both pads and aligns it
                slab = torch.cat([slab, slab.new_zeros(-len(slab) % _BLOCK_BYTES)])
            words = slab.view(torch.int32).view(-1, BLOCK_WORDS).long().bitwise_and_(0xFFFFFFFF)
            blocks = start // _BLOCK_BYTES + torch.arange(len(words), device=words.device)
            total += (words.mul_(_word_keys(words.device)).sum(1) * block_key(blocks)).sum()
        return int(device.to_host(total).view(np.uint64)[0])

    def finish(self) -> None:
        if not self._integers.is_contiguous():
            self._integers.copy_(self._flat.view(self._integers.shape))

    def _upload(self, content: Array) -> torch.Tensor:
        return device.to_device(content, self._bytes.device)


def overwrite(tensor: torch.Tensor, content: Array) -> None:
    """Replaces all of a tensor's bytes. Nothing is read back, so a strided tensor needs no staging."""
    if views.is_plain(tensor):
        views.bytes_of(tensor)[:] = content
    elif tensor.numel():
        with torch.inference_mode():
            target = views.as_integers(tensor)
            target.copy_(torch.from_numpy(np.array(content)).view(target.dtype).view(target.shape))


@cache
def _word_keys(target: torch.device) -> torch.Tensor:
    return device.to_device(WORD_KEYS.astype(np.int64), target)
