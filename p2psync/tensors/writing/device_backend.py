"""Writing to extents of tensors on an accelerator, or of strided ones, with device-neutral torch operations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from p2psync.codec.dtypes import Array, ByteArray
from p2psync.codec.rows import COUNT, WIDTH, ChangeRows, cut_into_batches
from p2psync.tensors import device, views
from p2psync.tensors.described import DescribedTensors
from p2psync.tensors.writing import gathering
from p2psync.tensors.writing.device_checksums import DeviceChecksums
from p2psync.tensors.writing.extents import BLOCK_BYTES, Extents, blocks_in
from p2psync.tensors.writing.staging import Stager, aligned, load_bytes
from p2psync.tensors.writing.windows import OpenWindow, Window, cut_into_windows

_INDEX_BYTES = 4  # a window is small, so indices cross the bus as int32 however large the tensor is


class _Scatter(NamedTuple):
    """Changes to one window that one operation writes. As a `Load`, it is their indices and then their values."""

    changes: ChangeRows
    offsets: Array  # in bytes, of each change's extent within the window
    sizes: Array  # of those extents
    unit: int  # the bytes that one index stands for: a lane, or a block for dense changes
    units: int

    @property
    def size(self) -> int:
        return self._values_start + self.units * self.unit

    def fill(self, buffer: ByteArray) -> None:
        indices = buffer[: self.units * _INDEX_BYTES].view(np.int32)
        gathering.gather(self.changes, self.offsets, self.sizes, indices, buffer[self._values_start :])

    def write(self, content: torch.Tensor, load: torch.Tensor, index_scratch: torch.Tensor) -> None:
        indices = index_scratch[: self.units]
        indices.copy_(load[: self.units * _INDEX_BYTES].view(torch.int32))
        self._as_units(content).index_copy_(0, indices, self._as_units(load[self._values_start :]))

    @property
    def _values_start(self) -> int:
        return aligned(self.units * _INDEX_BYTES)

    def _as_units(self, content: torch.Tensor) -> torch.Tensor:
        if self.unit == BLOCK_BYTES:
            return content.view(torch.int32).view(-1, BLOCK_BYTES // torch.int32.itemsize)
        return content.view(views.INTEGERS[self.unit])


class DeviceBackend:
    """A `Backend` that works a window at a time, so that its launches and waits follow the bytes and not the tensors.

    Its scratch memory is under six slabs, whatever has changed: a packed window, two for the checksum's products, one
    for what is uploaded, and indices. The constructor allocates all that writing needs, so a device that is short of
    memory fails before the first write. The work is queued on the caller's current stream.
    """

    def __init__(self, live: DescribedTensors, extents: Extents, steps: Sequence[ChangeRows]) -> None:
        self._live = live
        self._extents = extents
        self._is_changed = np.zeros(len(extents.sizes), np.bool_)
        for changes in steps:
            gathering.check_shapes(changes, extents.sizes)
            self._is_changed |= changes[:, COUNT] > 0
        self._windows = cut_into_windows(live, extents)
        self._scatters = [_scatters_for(window, extents, steps) for window in self._windows]
        scatters = [scatter for own in self._scatters for scatter in own]
        target = live.tensors[extents.tensors[0]].device
        with torch.inference_mode():
            self._stager = Stager(scatters, target)
            most_units = max((scatter.units for scatter in scatters), default=0)
            self._indices = torch.empty(most_units, dtype=torch.int64, device=target)
            largest = max(window.size for window in self._windows)
            self._scratch = torch.empty(largest, dtype=torch.uint8, device=target)

    def write(self, threads: int) -> None:
        self._write(threads, None)
        device.wait_for([self._scratch])

    def write_and_sum(self, threads: int) -> Array:
        checksums = DeviceChecksums([window.size for window in self._windows], self._scratch.device)
        self._write(threads, checksums)
        sums = np.empty(len(self._is_changed), np.uint64)
        sums[np.concatenate([window.chosen for window in self._windows])] = checksums.result()
        return sums

    def _write(self, threads: int, checksums: DeviceChecksums | None) -> None:
        loads = self._stager.arrivals(threads)
        with torch.inference_mode():  # the only mode in which both inference tensors and ordinary ones can be written
            for window, scatters in zip(self._windows, self._scatters, strict=True):
                opened = OpenWindow(self._live, window, self._scratch)
                for scatter in scatters:
                    scatter.write(opened.content, next(loads), self._indices)
                opened.write_back(self._is_changed[window.chosen])
                if checksums is not None:
                    checksums.add(opened.content, self._extents.select(window.chosen), self._scratch)


def _scatters_for(window: Window, extents: Extents, steps: Sequence[ChangeRows]) -> list[_Scatter]:
    """Returns a window's scatters in order. Each is from one step, so none names a lane twice."""
    sizes = extents.sizes[window.chosen]
    scatters = []
    for step in steps:
        changes = step[window.chosen]
        is_changed = changes[:, COUNT] > 0
        for width in set(changes[is_changed, WIDTH].tolist()):
            alike = np.flatnonzero(is_changed & (changes[:, WIDTH] == width))
            unit = width or BLOCK_BYTES
            units = changes[alike, COUNT] if width else blocks_in(changes[alike, COUNT])
            for batch in cut_into_batches(units * (_INDEX_BYTES + unit), load_bytes()):
                own = alike[batch]
                scatters.append(_Scatter(changes[own], window.offsets[own], sizes[own], unit, int(units[batch].sum())))
    return scatters
