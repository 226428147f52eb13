"""Pieces: what one rank holds of one tensor or side file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from blake3 import blake3

from p2psync.codec.dtypes import BITS, Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.packing import Packed
from p2psync.codec.table import Entry
from p2psync.tensors.capturing.items import (
    Batch,
    DeviceItems,
    DeviceTensor,
    HostItem,
    PlainItems,
    ShardItem,
    TieItem,
)
from p2psync.tensors.sharding.regions import Region, Runs, runs_of

FINGERPRINT_BYTES = 8

_SAMPLE_BYTES = 4096

# The `read` of these items takes any whole lanes of the piece, and not only its segments.
PieceSource: TypeAlias = DeviceTensor | Callable[[], HostItem]


class HeldRegion(Packed, frozen=True):
    """A piece, as ranks tell each other of it."""

    entry: Entry  # of the whole
    region: Region | None = None  # None for all of it

    @property
    def size(self) -> int:
        return self.entry.size if self.region is None else self.region.size

    @property
    def runs(self) -> Runs:
        return runs_of(self.region or bytes_region(self.entry, 0, self.entry.size))

    def segment_bounds(self) -> Array:
        """Returns how many of its bytes lie before each of the tensor's segments, and then how many it has."""
        return self.runs.held_before(np.arange(0, self.entry.size + SEGMENT_BYTES, SEGMENT_BYTES))


class LivePiece(NamedTuple):
    """A piece, with its bytes. It is valid for as long as its batch."""

    held: HeldRegion
    source: PieceSource


PieceBatch: TypeAlias = Iterable[LivePiece | TieItem]


def equal_runs(values: Array) -> list[tuple[int, int]]:
    """Returns where each run of equal values starts and stops."""
    if not len(values):
        return []
    return list(pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]))


def bytes_region(entry: Entry, start: int, stop: int) -> Region:
    return Region((entry.size,), 1, (((start, stop),),))


def lane_dtype(entry: Entry) -> str:
    """Returns the dtype that a run of an entry's bytes is compared as."""
    return entry.dtype if BITS.get(entry.dtype, 1) % 8 == 0 else "U8"


def whole_piece(item: HostItem) -> LivePiece:
    return LivePiece(HeldRegion(item.entry), lambda: item)


def pieces_in(batch: Batch) -> Iterator[LivePiece | TieItem]:
    for item in batch:
        if isinstance(item, TieItem):
            yield item
        elif isinstance(item, HostItem):
            yield whole_piece(item)
        elif isinstance(item, ShardItem):
            yield LivePiece(HeldRegion(item.entry, None if item.region.is_whole else item.region), item.source)
        elif isinstance(item, PlainItems):
            yield from map(whole_piece, map(item.item_for, range(len(item.entries))))
        else:
            yield from _pieces_on_device(item)


def fingerprints(pieces: Sequence[LivePiece]) -> list[bytes]:
    """Hashes the start, the middle and the end of each piece, which tells apart tensors that only share a name."""
    samples: list[Array | None] = []
    on_device = {}
    for number, (held, source) in enumerate(pieces):
        if isinstance(source, DeviceTensor):
            on_device[number] = source
            samples.append(None)
        else:
            read = source().read
            windows = [np.array(read(start, size)) for start, size in _windows(held.size)]
            samples.append(np.concatenate([np.empty(0, np.uint8), *windows]))
    for number, sample in zip(on_device, _sampled_on_device(list(on_device.values())), strict=True):
        samples[number] = sample
    return [blake3(sample.tobytes()).digest(FINGERPRINT_BYTES) for sample in samples if sample is not None]


def _pieces_on_device(item: DeviceItems) -> Iterator[LivePiece]:
    for entry, tensor, dtype in zip(item.entries, item.tensors, item.dtypes, strict=True):
        yield LivePiece(HeldRegion(entry), DeviceTensor(entry, tensor, dtype))


def _windows(size: int) -> list[tuple[int, int]]:
    if size <= 3 * _SAMPLE_BYTES:
        return [(0, size)] if size else []
    return [(start, _SAMPLE_BYTES) for start in (0, size // 32 * 16, size - _SAMPLE_BYTES)]


def _sampled_on_device(sources: list[DeviceTensor]) -> list[Array]:
    """Brings all the samples to the host together, since each wait for a device costs the same."""
    if not sources:
        return []
    import torch

    from p2psync.tensors import device

    samples = []
    for entry, tensor, dtype in sources:
        flat = tensor.detach().reshape(-1)
        windows = [flat[at // dtype.itemsize : (at + size) // dtype.itemsize] for at, size in _windows(entry.size)]
        samples.append(torch.cat([flat[:0], *windows]).to(dtype).view(torch.uint8).to(sources[0].tensor.device))
    joined = device.to_host(torch.cat(samples))
    return np.split(joined, np.cumsum([len(sample) for sample in samples])[:-1])
