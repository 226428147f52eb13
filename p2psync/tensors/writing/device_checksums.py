"""`codec.checksum` in torch operations, for bytes that stay on their device."""

from functools import cache

import numpy as np
import torch

from p2psync.codec.checksum import BLOCK_WORDS, WORD_KEYS, block_key
from p2psync.codec.dtypes import Array
from p2psync.codec.runs import starts_of
from p2psync.tensors import device
from p2psync.tensors.writing.extents import BLOCK_BYTES, Extents, blocks_in

_SLABS_PER_READ = 64  # whose blocks' sums take an eighth of a slab
_SIGN_BIT = 1 << 31
_SIGN_CORRECTION = _SIGN_BIT * int(WORD_KEYS.sum(dtype=np.uint64)) % (1 << 64)


class DeviceChecksums:
    """Sums the extents in a run of windows. It waits for the device once in `_SLABS_PER_READ` slabs, and at the end.

    It owns scratch memory of twice the largest window. `DeviceBackend` makes one for each write.
    """

    def __init__(self, window_sizes: list[int], target: torch.device) -> None:
        largest = max(window_sizes)
        unread_bytes = min(sum(window_sizes), max(largest, _SLABS_PER_READ * device.SLAB_BYTES))
        self._products = torch.empty((largest // BLOCK_BYTES, BLOCK_WORDS), dtype=torch.int64, device=target)
        self._block_sums = torch.empty(unread_bytes // BLOCK_BYTES, dtype=torch.int64, device=target)
        self._keys = _word_keys(target)
        self._used = 0  # of `_block_sums`
        self._unread: list[Extents] = []
        self._sums: list[Array] = []

    def add(self, content: torch.Tensor, extents: Extents, scratch: torch.Tensor) -> None:
        """Queues the sums of a window's extents. It overwrites `scratch`, at whose start `content` may lie."""
        blocks = len(content) // BLOCK_BYTES
        if self._used + blocks > len(self._block_sums):
            self._read()
        self._sum_blocks(content, scratch[: len(content)], self._block_sums[self._used : self._used + blocks])
        self._used += blocks
        self._unread.append(extents)

    def result(self) -> Array:
        """Returns the uint64 checksum of each extent, in the order in which they were added."""
        self._read()
        return np.concatenate(self._sums)

    def _sum_blocks(self, content: torch.Tensor, scratch: torch.Tensor, sums: torch.Tensor) -> None:
        """Sets `sums` to each block's words times their keys, less `_SIGN_CORRECTION`.

        This is most of the device's work: the three operations move seven bytes for each byte of `content`.
        """
        words = content.view(torch.int32).view(-1, BLOCK_WORDS)
        shifted = scratch.view(torch.int32).view(-1, BLOCK_WORDS)
        products = self._products[: len(words)]
        # Words are unsigned, and torch multiplies only signed ones. Flipping the top bit takes 2**31 from each.
        torch.bitwise_xor(words, -_SIGN_BIT, out=shifted)
        torch.mul(shifted, self._keys, out=products)  # which widens each word as it reads it
        torch.sum(products, 1, out=sums)

    def _read(self) -> None:
        """Weights the blocks' sums by their keys, adds them up by extent, and brings those to the host."""
        target = self._block_sums.device
        counts = blocks_in(np.concatenate([extents.sizes for extents in self._unread]))
        first_blocks = np.concatenate([extents.key_starts for extents in self._unread]) // BLOCK_BYTES
        columns = np.stack([counts, first_blocks - starts_of(counts), np.cumsum(counts) - 1])
        repeats, shifts, lasts = device.queue_upload(columns, target)
        blocks = shifts.repeat_interleave(repeats, output_size=self._used)
        blocks += torch.arange(self._used, device=target)
        sums = self._block_sums[: self._used]
        sums += int(np.uint64(_SIGN_CORRECTION).view(np.int64))
        sums *= block_key(blocks)
        running = device.to_host(sums.cumsum(0).index_select(0, lasts)).view(np.uint64)
        self._sums.append(np.diff(running, prepend=np.uint64(0)))
        self._used = 0
        self._unread = []


@cache
def _word_keys(target: torch.device) -> torch.Tensor:
    return device.to_device(WORD_KEYS.astype(np.int64), target)
