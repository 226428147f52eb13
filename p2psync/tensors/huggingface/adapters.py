"""Where a live PEFT model holds the tensors of an adapter's file."""

import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch

from p2psync.errors import MismatchError
from p2psync.tensors.rearranging.name_map import Shape

ADAPTER_PREFIX = "base_model.model."  # of the names in an adapter's file
SCALE_SETTINGS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora")
# An adapter's other settings either show in its tensors' names and shapes, or matter only for training and loading.
_OUTPUT_SETTINGS = (*SCALE_SETTINGS, "peft_type", "alpha", "scaling", "fan_in_fan_out", "alora_invocation_tokens")


def active_adapters(model: Any) -> list[str]:
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    if isinstance(model, PeftModel):
        return list(model.active_adapters)
    # From the layers, since `inject_adapter_in_model` leaves no other record.
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    return list(dict.fromkeys(name for layer in layers for name in layer.active_adapters))


def adapter_names(model: Any, live: Mapping[str, Shape], published: Collection[str]) -> dict[str, str]:
    """Maps the names in memory of the active adapter's tensors to those in its file. That may hold embeddings too.

    Raises `MismatchError` unless there is one such adapter, whose tensors PEFT saves as they are.
    """
    import peft

    active = active_adapters(model)
    if len(active) != 1:
        raise MismatchError(f"it holds one adapter, and the model has {len(active)} that are active: call set_adapter")
    prefix = "" if isinstance(model, peft.PeftModel) else ADAPTER_PREFIX
    stand_ins = {name: torch.empty(shape, device="meta") for name, shape in live.items()}  # PEFT would gather DTensors
    names = {id(tensor): name for name, tensor in stand_ins.items()}

    def saved(with_embeddings: bool) -> dict[str, str]:
        with warnings.catch_warnings(action="ignore"):
            state = peft.get_peft_model_state_dict(model, stand_ins, active[0], save_embedding_layers=with_embeddings)
        for name, tensor in state.items():
            if id(tensor) not in names:
                raise MismatchError(f"PEFT converts {name!r} on saving, so it cannot be written in place")
        return {names[id(tensor)]: prefix + name for name, tensor in state.items()}

    own = saved(False)
    if set(published) <= set(own.values()):
        return own
    return own | {name: stored for name, stored in saved(True).items() if stored in published}


def check_computes_alike(model: Any, config: Mapping[str, Any]) -> None:
    """Raises `MismatchError` if the model's active adapter would do otherwise with the tensors than `config` says."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    (adapter,) = active_adapters(model)
    own = model.peft_config[adapter].to_dict()
    for key in _OUTPUT_SETTINGS:
        if (own.get(key) or None) != (config.get(key) or None):
            raise MismatchError(f"its adapter has {key}={config.get(key)!r}, and the model's has {own.get(key)!r}")
    if any(isinstance(layer, BaseTunerLayer) and layer.merged for layer in model.modules()):
        raise MismatchError("the model's adapter is merged into its base: call unmerge_adapter first")
    if fault := describe_rescaling(model, adapter):
        raise MismatchError(fault)


def describe_rescaling(model: Any, adapter: str) -> str | None:
    """Names a layer whose scale was set by hand, and so is not the one that follows from the adapter's config."""
    from peft.tuners.lora import LoraLayer

    config = model.peft_config[adapter]
    if config.peft_type != "LORA":  # others that share its layers scale them in their own way
        return None
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and adapter in layer.scaling:
            rank = layer.r[adapter]
            stated = layer.lora_alpha[adapter] / (math.sqrt(rank) if config.use_rslora else rank)
            if not math.isclose(layer.scaling[adapter], stated):
                return (
                    f"{name!r} is scaled by {layer.scaling[adapter]:g}, and the adapter's config gives {stated:g}, "
                    "as under rescale_adapter_scale"
                )
    return None
