"""Bringing old slabs from the host to the device, each while the one before it is compared."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from p2psync.codec.bulk import write_rows
from p2psync.codec.dtypes import Array
from p2psync.codec.rows import ADDRESS, COUNT, MEMORY, SIZE, VALUES, address_of
from p2psync.tensors import device
from p2psync.tensors.comparing.slabs import BLOCK_BYTES, Slab

_MAX_DIRECT_COPIES = 64  # for one slab; more would take longer to launch than a staging copy takes
_ZEROS = np.zeros(BLOCK_BYTES, np.uint8)


class HostBytes(NamedTuple):
    """Where the old bytes of some tensors lie on the host. Whoever makes it keeps that memory alive."""

    addresses: Array  # int64, one for each segment of the entries that were cut into slabs
    is_pinned: bool = False  # the GPU can read it directly, and each tensor is padded with zeros as in a slab


def uploaded_slabs(
    slabs: Sequence[Slab], old: HostBytes, target: torch.device, threads: int
) -> Generator[torch.Tensor, None, None]:
    """Yields each slab's old bytes as uint8 on `target`, for work on the current stream. Close it when done.

    Two buffers take turns, so all work on one slab must be queued before the next is asked for.
    """
    largest = max(slab.size for slab in slabs)
    buffers = [torch.empty(largest, dtype=torch.uint8, device=target) for _ in slabs[:2]]
    arrivals: list[device.Fence] = []

    def buffer_for(number: int) -> torch.Tensor:
        return buffers[number % 2][: slabs[number].size]

    def start(number: int) -> None:
        sources = _pinned_runs(slabs[number], old, target, threads)
        with device.side_stream(target):  # which first waits for the work on this buffer's last slab
            try:
                parts = torch.split(buffer_for(number), [len(source) for source in sources])
                for part, source in zip(parts, sources, strict=True):
                    device.queue_copy(part, source)
            finally:
                arrivals.append(device.Fence(target))

    try:
        start(0)
        for number in range(len(slabs)):
            if number + 1 < len(slabs):
                start(number + 1)
            arrivals[number].hold_back_stream()
            yield buffer_for(number)
    finally:
        if arrivals:  # after a failure, a copy may still be running between memory that is about to be freed
            arrivals[-1].wait()


def _pinned_runs(slab: Slab, old: HostBytes, target: torch.device, threads: int) -> list[torch.Tensor]:
    """Returns pinned uint8 tensors on the host that make up the slab, end to end."""
    addresses = old.addresses[slab.segments]
    if old.is_pinned:
        shifts = addresses - slab.offsets  # the same for all segments of a run
        firsts = np.flatnonzero(np.diff(shifts, prepend=shifts[0] - 1))
        if len(firsts) <= _MAX_DIRECT_COPIES:
            sizes = np.add.reduceat(slab.padded_sizes, firsts)
            runs = zip(addresses[firsts].tolist(), sizes.tolist(), strict=True)
            return [device.from_numpy(np.frombuffer(MEMORY[at : at + size], np.uint8)) for at, size in runs]
    return [_staged(slab, addresses, target, threads)]


def _staged(slab: Slab, addresses: Array, target: torch.device, threads: int) -> torch.Tensor:
    """Gathers the segments in a pinned buffer. torch uses that again only once the copy from it has ended."""
    staging = device.host_buffer(slab.size, target)
    starts = address_of(staging.numpy()) + slab.offsets
    zeros = np.full(len(starts), address_of(_ZEROS))
    # Each segment is followed by its padding, which keeps the threads' shares even.
    places = np.zeros((2 * len(starts), 6), np.int64)
    places[:, ADDRESS] = np.column_stack([starts, starts + slab.sizes]).ravel()
    places[:, SIZE] = np.column_stack([slab.sizes, slab.padded_sizes - slab.sizes]).ravel()
    copies = np.zeros((len(places), 4), np.int64)
    copies[:, VALUES] = np.column_stack([addresses, zeros]).ravel()
    copies[:, COUNT] = places[:, SIZE]
    write_rows(places, [copies], threads, with_checksums=False)
    return staging
