"""Refusing weights that FSDP1 has cut up, and those of DeepSpeed ZeRO-3 except in a Module that is published."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from p2psync.codec.table import Entry
from p2psync.errors import UsageError
from p2psync.tensors.errors import UnsignableError

if TYPE_CHECKING:
    import torch

ZERO3_CURE = (
    "give publish the model itself, on every rank. For any other use, gather the parameters first, "
    "with deepspeed.zero.GatheredParameters"
)
FSDP1_CURE = "use FSDP2 (fully_shard), or give the whole model's state_dict() as a FULL_STATE_DICT"


def check_whole_model(model: "torch.nn.Module", takes_zero3: bool = False) -> None:
    """Raises if any parameter is cut up. It talks to no other rank, so call it before `state_dict`, which may."""
    for path, module in model.named_modules():
        # FSDP1 takes such a layer's parameters away, so there would be none left to show it.
        if vars(module).get("_fsdp_use_orig_params") is False:
            raise UsageError(f"FSDP1 keeps this model's parameters as flat shards: {FSDP1_CURE}")
        for name, parameter in module._parameters.items():
            if not (takes_zero3 and "ds_id" in getattr(parameter, "__dict__", ())):
                check_whole_tensor(f"{path}.{name}".removeprefix("."), parameter)


def check_whole_tensor(name: object, tensor: Any) -> None:
    """Raises if the tensor is cut up. Call it before `detach`, which drops the marks that this reads."""
    marks = getattr(tensor, "__dict__", {})
    if marks.get("_fsdp_flattened") or type(tensor).__name__ == "ShardedTensor":
        raise UsageError(f"FSDP1 keeps parameters such as {name!r} as flat shards: {FSDP1_CURE}")
    if "ds_id" in marks and marks.get("ds_shape") != tensor.shape:
        raise UsageError(f"DeepSpeed ZeRO-3 leaves parameters such as {name!r} empty between steps: {ZERO3_CURE}")


def may_be_cut_up(kinds: Collection[type], marks: Collection[str]) -> bool:
    """Whether `check_whole_tensor` could refuse any of some tensors, given all their types and attributes' names."""
    return "_fsdp_flattened" in marks or "ds_id" in marks or any(kind.__name__ == "ShardedTensor" for kind in kinds)


def check_gathered(tensors: Collection[Entry]) -> None:
    """Raises if names and shapes show weights that are cut up. This is for state dicts, which have lost the marks."""
    for entry in tensors:
        if entry.name.rpartition(".")[2] == "_flat_param":
            raise UnsignableError(f"{entry.name!r} is one rank's flat shard of a model under FSDP1: {FSDP1_CURE}")
    emptied = [entry.name for entry in tensors if entry.shape == (0,) and entry.name.rpartition(".")[2] == "weight"]
    # One empty weight among real ones may be a model's own.
    if len(emptied) > 1 or (emptied and not any(entry.size for entry in tensors)):
        raise UnsignableError(
            f"weights such as {emptied[0]!r} are empty, as DeepSpeed ZeRO-3 and FSDP1 leave them between steps. "
            f"Under ZeRO-3, {ZERO3_CURE}. Under FSDP1, {FSDP1_CURE}"
        )
