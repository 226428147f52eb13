"""The parameters of DeepSpeed ZeRO-3 as shards.

ZeRO-3 flattens each parameter and gives every rank an equal run of it. Where those runs are not boxes of the tensor,
neighbouring ranks pass each other the ends of the rows that they share. No rank ever gathers a parameter.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from p2psync.errors import UsageError
from p2psync.tensors.sharding.slices import Slice


def is_partitioned(tensor: Any) -> bool:
    return "ds_id" in getattr(tensor, "__dict__", ())


def with_shapes(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the state with something of the whole shape for each parameter that ZeRO-3 has left empty."""
    if not any(map(is_partitioned, state.values())):
        return state
    return {name: torch.empty(it.ds_shape, device="meta") if is_partitioned(it) else it for name, it in state.items()}


def with_shards(state: dict[str, Any], is_alone: bool) -> dict[str, Any]:
    """Returns the state with a `Slice` for each of ZeRO-3's parameters. All the model's ranks must call it.

    A parameter that is gathered stays as it is, since a change to it reaches its partition only later.
    """
    if not any(map(is_partitioned, state.values())):
        return state
    slices: dict[int, Slice] = {}  # by the parameter's id, so that tied names share one
    for name, parameter in state.items():
        if is_partitioned(parameter) and not _is_gathered(parameter) and id(parameter) not in slices:
            slices[id(parameter)] = _slice_of(name, parameter, is_alone)
    return {name: slices.get(id(value), value) for name, value in state.items()}


def _is_gathered(parameter: Any) -> bool:
    """One that is being fetched ahead has its whole shape too, but not yet its values."""
    is_on_its_way = getattr(getattr(parameter, "ds_status", None), "name", "") == "INFLIGHT"
    return bool(parameter.shape == parameter.ds_shape) and not is_on_its_way


def _slice_of(name: str, parameter: Any, is_alone: bool) -> Slice:
    shape = tuple(parameter.ds_shape)
    group = parameter.ds_process_group
    rank = dist.get_rank(group)
    ranks = dist.get_world_size(group)
    partition = parameter.ds_tensor
    if is_alone and ranks > 1:
        raise UsageError(
            f"DeepSpeed ZeRO-3 has shared {name!r} out among the ranks: make the Publisher on every rank, without "
            "distributed=False, or gather the parameters first, with deepspeed.zero.GatheredParameters"
        )
    run = -(-math.prod(shape) // ranks)
    if partition.numel() != run or hasattr(partition, "ds_quant_scale"):
        raise UsageError(f"ZeRO-3 keeps {name!r} on NVMe, or quantised, where it cannot be read: turn that off")
    flat = partition.detach().view(-1)
    if not shape:  # a scalar, which only the first rank has
        dist.broadcast(flat := flat.clone(), group=group, group_src=0)
        return Slice(flat.view(()), (), ())
    return _as_box(flat, shape, rank) or _as_rows(flat, shape, rank, ranks, group)


def _as_box(flat: torch.Tensor, shape: tuple[int, ...], rank: int) -> Slice | None:
    """Returns this rank's run as a view, if every rank's run is a box."""
    for axis, size in enumerate(shape):
        inner = math.prod(shape[axis + 1 :])
        held, rest = divmod(len(flat), max(inner, 1))
        if held and not rest and (axis == 0 or size % held == 0):
            first = min(rank * held, math.prod(shape[: axis + 1]))
            held = min(held, math.prod(shape[: axis + 1]) - first)  # the last ranks may have padding
            offset = [first // math.prod(shape[outer + 1 : axis + 1]) for outer in range(axis + 1)]
            offset[1:] = [at % shape[outer] for outer, at in enumerate(offset[1:], 1)]
            local = flat[: held * inner].view((1,) * axis + (held, *shape[axis + 1 :]))
            if not held:
                return Slice(flat[:0].view(0, *shape[1:]), shape, (0,) * len(shape))
            return Slice(local, shape, (*offset, *(0,) * (len(shape) - axis - 1)))
    return None


def _as_rows(flat: torch.Tensor, shape: tuple[int, ...], rank: int, ranks: int, group: Any) -> Slice:
    """Returns a copy of the rows that start in this rank's run."""
    row = math.prod(shape[1:])
    total = math.prod(shape)
    runs = [min(each * len(flat), total) for each in range(ranks + 1)]
    rows = [-(-start // row) * row for start in runs]

    def shared(sender: int, receiver: int) -> int:
        return max(min(runs[sender + 1], rows[receiver + 1]) - max(runs[sender], rows[receiver]), 0)

    # As bytes, since gloo lacks some dtypes. NCCL needs them on the GPU, even if ZeRO-3 keeps them on the host.
    own = flat[: runs[rank + 1] - runs[rank]].view(torch.uint8)
    if "gloo" not in dist.get_backend(group):
        own = own.to(torch.accelerator.current_accelerator())
    sent = [shared(rank, other) * flat.itemsize for other in range(ranks)]
    received = [shared(other, rank) * flat.itemsize for other in range(ranks)]
    local = own.new_empty(sum(received))
    dist.all_to_all_single(local, own, received, sent, group)
    count = (rows[rank + 1] - rows[rank]) // row
    return Slice(local.view(flat.dtype).view(count, *shape[1:]), shape, (rows[rank] // row, *(0,) * (len(shape) - 1)))
