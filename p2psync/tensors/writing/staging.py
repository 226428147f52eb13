"""Bringing many small loads to a device in a few large copies, with bounded memory on both sides."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch

from p2psync.codec.dtypes import ByteArray
from p2psync.codec.pool import for_each
from p2psync.tensors import device

_ALIGNMENT = 16  # so that a load can be viewed as any dtype
_LOADS_PER_SLAB = 16  # which is as many threads as fill one


class Load(Protocol):
    """Some bytes that the device needs."""

    @property
    def size(self) -> int: ...

    def fill(self, buffer: ByteArray) -> None:
        """Writes the bytes to `buffer`, which has `size` of them. It runs on any thread, so it must not use the GPU."""


class _Placed(NamedTuple):
    """A load, and where it lies in its slab."""

    load: Load
    start: int
    stop: int


def load_bytes() -> int:
    """Returns about how large a load should be."""
    return device.SLAB_BYTES // _LOADS_PER_SLAB


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Stager:
    """Carries loads to a device a slab at a time, with one wait for each slab.

    Threads fill one pinned buffer while the device works on what came from the other. The constructor allocates both,
    and the one on the device, so that nothing runs out of memory later. `DeviceBackend` and `fused` use it.
    """

    def __init__(self, loads: Sequence[Load], target: torch.device) -> None:
        self._slabs = _cut_into_slabs(loads)
        largest = max((slab[-1].stop for slab in self._slabs), default=0)
        self._on_host = [device.host_buffer(largest, target) for _ in self._slabs[:2]]
        self._on_device = torch.empty(largest, dtype=torch.uint8, device=target)
        self._is_busy = False  # a copy from the host may not have ended

    def arrivals(self, threads: int) -> Iterator[torch.Tensor]:
        """Yields each load's bytes as uint8 on the device. Queue all work on one before asking for the next."""
        self._wait()  # for an earlier run that was cut short
        for number, slab in enumerate(self._slabs):
            size = slab[-1].stop
            on_host = self._on_host[number % 2][:size]
            for_each(partial(_fill, on_host.numpy()), slab, threads)
            self._wait()  # which frees the other buffer for the next slab
            self._is_busy = True
            device.queue_copy(self._on_device[:size], on_host)
            for _, start, stop in slab:
                yield self._on_device[start:stop]

    def _wait(self) -> None:
        if self._is_busy:
            device.wait_for([self._on_device])
            self._is_busy = False


def _fill(buffer: ByteArray, placed: _Placed) -> None:
    placed.load.fill(buffer[placed.start : placed.stop])


def _cut_into_slabs(loads: Sequence[Load]) -> list[list[_Placed]]:
    """Pinned memory comes in powers of two, so a slab never goes over `SLAB_BYTES` unless one load does."""
    slabs: list[list[_Placed]] = []
    start = 0
    for load in loads:
        if not slabs or start + load.size > device.SLAB_BYTES:
            slabs.append([])
            start = 0
        slabs[-1].append(_Placed(load, start, start + load.size))
        start += aligned(load.size)
    return slabs
