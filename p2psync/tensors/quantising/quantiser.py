"""Quantising some layers, or one rank's shards of them, on their own device and a slab at a time.

It takes two passes: the first finds each block's maximum, and the second rounds the weights. Between them, ranks that
share a block tell each other their maxima, so that the result does not depend on how the layer is sharded.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from p2psync.codec.dtypes import Array, frozen
from p2psync.codec.pool import for_each
from p2psync.codec.table import Entry
from p2psync.errors import UsageError
from p2psync.tensors import device, views
from p2psync.tensors.casting.conversion import TORCH_FLOATS
from p2psync.tensors.quantising import arithmetic, kernels
from p2psync.tensors.quantising.block_grid import blocks_along
from p2psync.tensors.quantising.formats import INT4_PER_WORD, QuantisedLayer
from p2psync.tensors.rearranging.storing import Named
from p2psync.tensors.sharding import dtensors
from p2psync.tensors.sharding.dtensors import LocalShard
from p2psync.tensors.sharding.regions import Region, whole_region

_BYTES_PER_WEIGHT = 4  # `arithmetic` works in fp32, on up to four copies of a slab
_WEIGHTS_IN_A_HOST_SLAB = 1 << 21  # few enough to share a layer among threads
_ALIGNMENT = 64


class LayerJob:
    """One layer on its way to being quantised. It holds the weights, which must not change meanwhile."""

    def __init__(self, layer: QuantisedLayer, weights: Any, dtype: torch.dtype) -> None:
        """`weights` is a tensor, a DTensor or a shard. It is cast to `dtype` first."""
        self.layer = layer
        self.shard = dtensors.shard_of(layer.name, weights) if dtensors.is_sharded(weights) else None
        self.local = dtensors.local_of(weights)
        self._dtype = dtype
        self._region = whole_region(layer.shape, 1) if self.shard is None else replace(self.shard.region, itemsize=1)
        if layer.is_packed and any(edge % INT4_PER_WORD for span in self._region.ranges[1] for edge in span):
            raise UsageError(
                f"int4 packs {INT4_PER_WORD} columns into a word, and {layer.name!r} is sharded within one: "
                f"shard its rows, or its columns in multiples of {INT4_PER_WORD}"
            )
        self._rows = blocks_along(self._region, 0, layer.block[0])
        self._columns = blocks_along(self._region, 1, layer.block[1])
        self.shares_blocks = bool(
            self.local.numel() and (self._rows.is_partial.any() or self._columns.is_partial.any())
        )
        self.is_on_device = device.is_on_device(self.local)
        has_kernel = dtype == torch.bfloat16 and self.local.dtype in (torch.bfloat16, torch.float32)
        has_kernel &= self._columns.width is not None and views.is_plain(self.local) and not self.is_on_device
        self._lanes = (
            frozen(views.as_integers(self.local).numpy().view(f"u{self.local.itemsize}")) if has_kernel else None
        )
        self.size = self.local.numel() // (2 if layer.is_packed else 1)  # of its values, in bytes

    def measuring(self) -> Iterator[Callable[[], None]]:
        """Yields the tasks of the first pass."""
        shape = len(self._rows.places), len(self._columns.numbers)
        self._maxima = torch.empty(shape, dtype=torch.int32, device=self.local.device)
        return (partial(self._measure, slab) for slab in self._slabs())

    def join_rows(self) -> None:
        """Turns the rows' maxima into the blocks', after the first pass."""
        if len(self._rows.numbers) < len(self._rows.places):
            places = self._uploaded(0)[:, None].expand_as(self._maxima)
            joined = self._maxima.new_zeros(len(self._rows.numbers), self._maxima.shape[1])
            self._maxima = joined.scatter_reduce_(0, places, self._maxima, "amax")

    def shared_blocks(self) -> tuple[Array, torch.Tensor]:
        """Returns the blocks that other ranks hold a part of: their numbers in the layer, and their maxima so far."""
        rows, columns = np.nonzero(self._rows.is_partial[:, None] | self._columns.is_partial)
        self._shared = rows * len(self._columns.numbers) + columns
        numbers = self._rows.numbers[rows] * self.layer.scales.shape[1] + self._columns.numbers[columns]
        return numbers, self._maxima.view(-1)[self._on_own_device(self._shared)]

    def take_shared(self, maxima: Array) -> None:
        """Takes the maxima of those blocks over all ranks."""
        self._maxima.view(-1)[self._on_own_device(self._shared)] = self._on_own_device(maxima)

    def encoding(self, memory: torch.Tensor) -> Iterator[Callable[[], None]]:
        """Yields the tasks of the second pass, which fill `memory`: flat uint8 of `size`, on the weights' device."""
        scales = TORCH_FLOATS[self.layer.scales.dtype]
        self._scales = arithmetic.scales_for(self._maxima, self._dtype, scales, self.layer.is_packed)
        self._row_scales = self._scales.float()
        if len(self._rows.numbers) < len(self._rows.places):
            self._row_scales = self._row_scales[self._uploaded(0)]
        self._values = memory.view(len(self.local), self.size // max(len(self.local), 1))
        return (partial(self._encode, slab) for slab in self._slabs())

    def results(self) -> list[Named]:
        """Returns the layer's tensors, or this rank's shards of them, after the second pass."""
        layer = self.layer
        rows, columns = self._region.ranges
        values = self._values.view(torch.float8_e4m3fn)
        if layer.is_packed:
            columns = tuple((start // INT4_PER_WORD, stop // INT4_PER_WORD) for start, stop in columns)
            words = self._values.shape[1] // torch.int32.itemsize
            values = self._values.reshape(-1).view(torch.int32).view(len(self._values), words)
        scales = self._scales
        for axis, blocks in enumerate([self._rows, self._columns]):
            if not np.array_equal(blocks.owned_places, np.arange(len(blocks.numbers))):
                scales = scales.index_select(axis, self._on_own_device(blocks.owned_places))
        named = [
            self._named(layer.values, values, (rows, columns)),
            self._named(layer.scales, scales, (self._rows.owned, self._columns.owned)),
        ]
        if layer.stated_shape is not None:
            named.append((layer.stated_shape.name, torch.tensor(layer.shape, device="cpu")))
        return named

    def _slabs(self) -> list[slice]:
        weights = device.SLAB_BYTES // _BYTES_PER_WEIGHT if self.is_on_device else _WEIGHTS_IN_A_HOST_SLAB
        rows = max(weights // max(self.local.shape[1], 1), 1)
        return [slice(start, start + rows) for start in range(0, len(self.local) * bool(self.size), rows)]

    def _measure(self, slab: slice) -> None:
        if self._lanes is not None:
            kernels.find_row_maxima(self._lanes[slab], self._columns.width or 0, self._maxima.numpy()[slab])
        else:
            blocks = len(self._columns.numbers)
            found = arithmetic.row_maxima(self.local[slab], self._uploaded(1), self._columns.width, blocks)
            self._maxima[slab] = found

    def _encode(self, slab: slice) -> None:
        if self._lanes is not None:
            encode = kernels.encode_int4 if self.layer.is_packed else kernels.encode_fp8
            scales = frozen(self._row_scales.numpy()[slab])
            encode(self._lanes[slab], self._columns.width or 0, scales, self._values.numpy()[slab])
        else:
            each = self._row_scales[slab].index_select(1, self._uploaded(1))
            arithmetic.encode(self.local[slab], self._dtype, each, self.layer.is_packed, self._values[slab])

    def _named(self, entry: Entry, content: torch.Tensor, ranges: tuple[tuple[tuple[int, int], ...], ...]) -> Named:
        if self.shard is None:
            return entry.name, content
        region = Region(entry.shape, content.itemsize, ranges)
        return entry.name, LocalShard(content, entry, region, object(), self.shard.parts)

    def _uploaded(self, axis: int) -> torch.Tensor:
        return _places_on(self.local.device, self._region, axis, self.layer.block[axis])

    def _on_own_device(self, content: Array) -> torch.Tensor:
        return device.queue_upload(content, self.local.device)


@lru_cache(256)
def _places_on(target: torch.device, region: Region, axis: int, block: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return device.to_device(blocks_along(region, axis, block).places, target)


class Quantiser:
    """Runs the passes of many `LayerJob`s together. It owns the host memory that their values are written to."""

    def __init__(self) -> None:
        self._host_memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def measure(self, jobs: list[LayerJob], threads: int) -> None:
        _run([(job, job.measuring()) for job in jobs], threads)
        for job in jobs:
            job.join_rows()

    def encode(self, jobs: list[LayerJob], threads: int) -> list[Named]:
        """Returns the jobs' results, which are valid until the next call. Fresh memory would take as long again."""
        sizes = [0 if job.is_on_device else job.size + -job.size % _ALIGNMENT for job in jobs]
        if sum(sizes) > len(self._host_memory):
            with torch.inference_mode(False):
                self._host_memory = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        passes = []
        for job, on_host in zip(jobs, torch.split(self._host_memory[: sum(sizes)], sizes), strict=True):
            memory = job.local.new_empty(job.size, dtype=torch.uint8) if job.is_on_device else on_host[: job.size]
            passes.append((job, job.encoding(memory)))
        _run(passes, threads)
        return [named for job in jobs for named in job.results()]


def _run(passes: list[tuple[LayerJob, Iterator[Callable[[], None]]]], threads: int) -> None:
    """Does the tasks of a device on the caller's thread, and so on its CUDA stream."""
    on_host = [task for job, tasks in passes if not job.is_on_device for task in tasks]
    on_device = [task for job, tasks in passes if job.is_on_device for task in tasks]
    for_each(_do, on_device, 1)
    for_each(_do, on_host, threads)


def _do(task: Callable[[], None]) -> None:
    with torch.inference_mode():  # the only mode that can write both to inference tensors and to ordinary ones
        task()
