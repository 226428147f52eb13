"""The backends that write bytes into one live tensor."""

from functools import cache

import numpy as np
import torch

from p2psync.codec import checksum
from p2psync.codec.dtypes import Array
from p2psync.tensors import device, views


class DeviceBackend:
    """A live tensor's bytes, to write changes to. A strided tensor is staged on its device until `finish`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._integers = views.as_integers(tensor)
        self._flat = device.flattened(self._integers)
        self._bytes = self._flat.view(torch.uint8)

    def write(self, start: int, content: Array) -> None:
        for at in range(0, len(content), device.SLAB_BYTES):
            slab = device.to_device(content[at : at + device.SLAB_BYTES], self._bytes.device)
            self._bytes[start + at : start + at + len(slab)] = slab

    def scatter(self, changes: list[tuple[int, Array, Array]]) -> None:
        """Each is a segment's start in bytes, and its positions and values. No lane may be named twice."""
        width = changes[0][2].itemsize
        target = self._bytes.device
        lanes = self._bytes.view(views.INTEGERS[width])
        starts = np.array([(start // width, len(values)) for start, _, values in changes], np.int64)
        positions = device.to_device(np.concatenate([positions for _, positions, _ in changes]).view(np.int32), target)
        values = device.to_device(np.concatenate([values for _, _, values in changes]).view(np.uint8), target)
        firsts, counts = device.to_device(starts, target).unbind(1)
        lanes[firsts.repeat_interleave(counts, output_size=len(positions)) + positions] = values.view(lanes.dtype)

    def checksum(self) -> int:
        total = torch.zeros((), dtype=torch.int64, device=self._bytes.device)
        block_bytes = 4 * checksum.BLOCK_WORDS
        for start in range(0, len(self._bytes), device.SLAB_BYTES):
            slab = self._bytes[start : start + device.SLAB_BYTES]
            if len(slab) % block_bytes or slab.storage_offset() % 4:
                slab = torch.cat([slab, slab.new_zeros(-len(slab) % block_bytes)])
            words = slab.view(torch.int32).view(-1, checksum.BLOCK_WORDS).long().bitwise_and_(0xFFFFFFFF)
            blocks = start // block_bytes + torch.arange(len(words), device=words.device)
            total += (words.mul_(_word_keys(words.device)).sum(1) * checksum.block_key(blocks)).sum()
        return int(device.to_host(total).view(np.uint64)[0])

    def finish(self) -> None:
        if not self._integers.is_contiguous():
            self._integers.copy_(self._flat.view(self._integers.shape))


@cache
def _word_keys(target: torch.device) -> torch.Tensor:
    return device.to_device(checksum.WORD_KEYS.astype(np.int64), target)


class HostBackend:
    """Like a `DeviceBackend`, for memory that numpy can write."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._bytes = views.bytes_of(tensor)

    def write(self, start: int, content: Array) -> None:
        self._bytes[start : start + len(content)] = content

    def scatter(self, changes: list[tuple[int, Array, Array]]) -> None:
        for start, positions, values in changes:
            self._bytes[start:].view(values.dtype)[positions] = values

    def checksum(self) -> int:
        return checksum.checksum(self._bytes, 0)

    def finish(self) -> None:
        """Nothing was staged."""


def backend_for(local: torch.Tensor) -> HostBackend | DeviceBackend:
    return HostBackend(local) if device.is_writable_by_numpy(local) else DeviceBackend(local)
