"""Picking out the live tensors that are to be quantised, and quantising them a few at a time."""

from collections.abc import Container, Iterator

import numpy as np
import torch
from msgspec.structs import replace

from p2psync.codec.dtypes import Array
from p2psync.codec.rows import cut_into_batches
from p2psync.tensors import device
from p2psync.tensors.capturing.items import BLOCK_KEY_BITS, SharedMaxima
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.casting.conversion import TORCH_FLOATS
from p2psync.tensors.quantising.plan import QuantisationPlan
from p2psync.tensors.quantising.quantiser import LayerJob, Quantiser
from p2psync.tensors.rearranging.storing import Named
from p2psync.tensors.sharding import dtensors


def jobs_among(
    pairs: list[Named], plan: QuantisationPlan, cast: CastPlan | None, spared: Container[str]
) -> tuple[list[LayerJob], list[Named]]:
    """Returns a job for each tensor that is quantised, and the others. Those named in `spared` are not cast."""
    jobs = []
    others = []
    for name, value in pairs:
        entry = dtensors.whole_entry(name, value)
        if cast is not None and name not in spared and len(entry.shape) > 1:
            entry = replace(entry, dtype=cast.dtype_for(entry))
        layer = plan.layer_for(entry)
        if layer is None:
            others.append((name, value))
        else:
            jobs.append(LayerJob(layer, value, TORCH_FLOATS[entry.dtype]))
    return jobs, others


def quantised(jobs: list[LayerJob], quantiser: Quantiser, threads: int) -> Iterator[list[Named] | SharedMaxima]:
    """Yields the results of about half a slab of jobs at a time, each valid until the next is asked for.

    Before those of sharded layers comes a `SharedMaxima`. All ranks cut their jobs alike, whatever each one holds.
    """
    sizes = [job.layer.values.size // (1 if job.shard is None else job.shard.parts) for job in jobs]
    batches = [jobs[batch] for batch in cut_into_batches(np.array(sizes, np.int64), device.SLAB_BYTES // 2)]
    jobs.clear()  # so that each batch's memory is freed once it is done with
    while batches:
        batch = batches.pop(0)
        with device.needing_memory("quantise the weights"):
            quantiser.measure(batch, threads)
        if sharded := [job for job in batch if job.shard is not None]:
            yield _shared_maxima(sharded)
        with device.needing_memory("quantise the weights"):
            results = quantiser.encode(batch, threads)
        yield results


def _shared_maxima(jobs: list[LayerJob]) -> SharedMaxima:
    sharing = {number: job for number, job in enumerate(jobs) if job.shares_blocks}
    layers = [(job.layer.name, job.shard.region) for job in jobs if job.shard is not None]
    if not sharing:
        return SharedMaxima(np.empty(0, np.int64), np.empty(0, np.int32), lambda maxima: None, layers)
    found = {number: job.shared_blocks() for number, job in sharing.items()}
    keys = [(number << BLOCK_KEY_BITS) + blocks for number, (blocks, _) in found.items()]
    target = next(iter(sharing.values())).local.device
    own = device.to_host(torch.cat([maxima.to(target) for _, maxima in found.values()])).view(np.int32)

    def take(maxima: Array) -> None:
        parts = np.split(maxima, np.cumsum([len(each) for each in keys])[:-1])
        for job, part in zip(sharing.values(), parts, strict=True):
            job.take_shared(part)

    return SharedMaxima(np.concatenate(keys), own, take, layers)
