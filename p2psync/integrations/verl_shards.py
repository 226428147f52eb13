"""verl's shard-local export, as the slices that a `Publisher` takes. With it, no rank gathers a tensor."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from p2psync.client.publisher import Publisher
from p2psync.codec.dtypes import float_dtype
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.huggingface.config_json import CONFIG
from p2psync.tensors.sharding.dtensors import local_of
from p2psync.tensors.sharding.slices import Slice
from p2psync.tensors.views import entry_for

_EXPORTED_DTYPE = "BF16"  # to which verl's export rounds every float


def training_engine() -> Any:
    """Returns that of the verl worker which is calling, or None. verl hands it only to its own `delta_sharded`."""
    frame = inspect.currentframe()
    while frame is not None and not hasattr(frame.f_locals.get("self"), "execute_checkpoint_engine"):
        frame = frame.f_back
    worker = None if frame is None else frame.f_locals["self"]
    return getattr(getattr(worker, "actor", None), "engine", None)


def why_gathered(engine: Any) -> str | None:
    """Returns why this engine's shards are not slices of the tensors that it would gather, if they are not."""
    from verl.utils.fsdp_utils import fsdp_version
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

    export = getattr(type(engine), "get_per_tensor_param_shard", None)
    if export is not FSDPEngine.get_per_tensor_param_shard or fsdp_version(engine.module) != 2:
        return "its training engine is not FSDP2"
    if hasattr(engine.module, "peft_config"):
        return "it trains an adapter"
    return "it trains with quantisation" if engine._qat_enabled else None


def exported_slices(engine: Any, publisher: Publisher) -> Iterator[tuple[str, Slice]]:
    """Yields this rank's slices, under the names that the gathered tensors have. It is no collective."""
    from verl.utils.model import convert_weight_keys

    unrounded = convert_weight_keys(engine.module.state_dict(), engine.module)
    plan = None
    if publisher.dtype is not None:
        plan = CastPlan(float_dtype(publisher.dtype), publisher.keep_dtype, publisher.files.get(CONFIG))
    shards, _ = engine.get_per_tensor_param_shard()
    for name, flat, spec in shards:
        local = local_of(unrounded[name])
        if plan is not None and plan.dtype_for(entry_for(name, local)) == _EXPORTED_DTYPE:
            local = flat.view(local.shape)
        offset = (0,) * local.dim()
        if spec.mesh is not None:
            _, offset = compute_local_shape_and_global_offset(spec.full_shape, spec.mesh, spec.placements)
        if not local.numel():
            offset = (0,) * local.dim()
        yield from _unfused(name, Slice(local, spec.full_shape, offset), engine.model_config.hf_config.model_type)


def _unfused(name: str, fused: Slice, model_type: str) -> Iterator[tuple[str, Slice]]:
    """Splits a stack of experts as verl splits the gathered one, which shows by what it makes of an empty stand-in."""
    from verl.workers.engine.fsdp.utils import unfuse_moe_params

    whole = torch.empty(tuple(fused.shape), device="meta")
    for own_name, view in unfuse_moe_params([(name, whole)], model_type):
        if view is whole:
            yield name, fused
            continue
        expert, first_row = divmod(view.storage_offset() // whole.shape[2], whole.shape[1])
        first_expert, held_row, held_column = fused.offset
        start = max(first_row, held_row)
        stop = min(first_row + len(view), held_row + fused.tensor.shape[1])
        if 0 <= expert - first_expert < len(fused.tensor) and start < stop:
            rows = fused.tensor[expert - first_expert, start - held_row : stop - held_row]
            yield own_name, Slice(rows, view.shape, (start - first_row, held_column))
        else:
            yield own_name, Slice(fused.tensor.new_empty(0, view.shape[1]), view.shape, (0, 0))
