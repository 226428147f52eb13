"""Publishing a PEFT model: merged into its base, or the adapter alone."""

import copy
import json
import math
import re
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from p2psync.client.publisher import Publisher
from p2psync.errors import UsageError
from p2psync.integrations.extras import require
from p2psync.integrations.transformers_checkpoint import tied_head, with_kept_dtypes, with_side_files
from p2psync.tensors.casting.architecture import parse_config
from p2psync.tensors.configs import config_files
from p2psync.tensors.partitioned import check_whole_model
from p2psync.tensors.refusals import is_adapted
from p2psync.tensors.signable import check_adapter_config
from p2psync.tensors.wrappers import unwrapped, without_markers

require("peft", "peft")

from peft import PeftMixedModel, PeftModel, get_peft_model_state_dict  # noqa: E402
from peft.tuners.lora import LoraLayer  # noqa: E402
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer  # noqa: E402
from peft.utils.other import AuxiliaryTrainingWrapper  # noqa: E402

from p2psync.integrations.peft.stored_base import differs_from_stored  # noqa: E402

__all__ = ["publish"]

_ADVICE = "publish the adapter alone, with merge=False"
_ADAPTER_CONFIG = "adapter_config.json"
_SCALE_SETTINGS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora")
_PREFIX = "base_model.model."  # of the names in an adapter's file
_saves_embeddings: WeakKeyDictionary[torch.nn.Module, bool] = WeakKeyDictionary()
_has_the_stored_base: WeakSet[torch.nn.Module] = WeakSet()


def publish(publisher: Publisher, model: torch.nn.Module, step: int | None = None, *, merge: bool | None = None) -> int:
    """Publish a PEFT model as the next version, and return its number. The model is left exactly as it is.

    Args:
        merge: True for a whole model under the base's names, False for the adapter alone. By default it is merged,
            unless it cannot be, as when the base is quantised.
    """
    check_whole_model(model)
    inner: Any = unwrapped(model)
    if not getattr(inner, "peft_config", None):
        if is_adapted(inner):
            raise UsageError(
                "only a part of this model is a PEFT model: give get_peft_model the whole, with target_modules that "
                "name layers of that part"
            )
        raise UsageError(f"a {type(inner).__name__} has no PEFT adapter: pass it to publisher.publish")
    obstacle = obstacle_to_merging(inner)
    if merge and obstacle:
        raise UsageError(f"the adapter cannot be merged, as {obstacle}: {_ADVICE}")
    if obstacle or merge is False:
        return _publish_adapter(publisher, inner, step)
    if _ADAPTER_CONFIG in publisher.files:
        raise UsageError("the publisher's files have an adapter_config.json: merged weights would pass for an adapter")
    base = base_of(inner)
    head = tied_head(base)
    with (
        with_side_files(publisher, config_files(base), has_own_head=head is None),
        with_kept_dtypes(publisher, _buffer_names(base)),
    ):
        # Pairs cannot be tied. Loaders take a tied head from the embeddings, so it need not travel twice.
        return publisher.publish((pair for pair in _merged_weights(base) if pair[0] != head), step)


def _publish_adapter(publisher: Publisher, model: Any, step: int | None) -> int:
    """Workers load the adapter onto the base that it names, so all that the trainer has changed must be in it."""
    if isinstance(model, PeftMixedModel):
        raise UsageError("PEFT cannot save the adapters of a PeftMixedModel: publish merged weights")
    for each in model.peft_config.values():  # an adapter that is not active has altered the base all the same
        check_adapter_config(each.to_dict())
    config = _adapter_config(model)
    weights = _adapter_weights(model)
    for name in _trained_base_weights(base_of(model)):
        if _PREFIX + name not in weights:
            raise UsageError(
                f"{name!r} of the base is being trained, and the adapter does not hold it: "
                "name its layer in modules_to_save, freeze it, or publish merged weights"
            )
    _check_scaling(model)
    content = json.dumps(config, indent=2, sort_keys=True, default=sorted).encode()  # the default is for sets
    # Only some ranks may have the base's files, or the publisher's. An error from within `publish` reaches all.
    fault = _fault_of_base(model, config) or _fault_of_given_config(publisher.files.get(_ADAPTER_CONFIG), config)
    with with_side_files(publisher, {_ADAPTER_CONFIG: content}):
        version = publisher.publish(weights if fault is None else _refusal(fault), step)
    _has_the_stored_base.add(model)
    return version


def _check_scaling(model: Any) -> None:
    """Workers work out each layer's scale from the config, so one that was set by hand would not reach them."""
    adapter = _only_adapter(model)
    config = model.peft_config[adapter]
    if config.peft_type != "LORA":  # others that share its layers scale them in their own way
        return
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and adapter in layer.scaling:
            rank = layer.r[adapter]
            stated = layer.lora_alpha[adapter] / (math.sqrt(rank) if config.use_rslora else rank)
            if not math.isclose(layer.scaling[adapter], stated):
                raise UsageError(
                    f"{name!r} is scaled by {layer.scaling[adapter]:g}, and the adapter's config gives {stated:g}, "
                    "as under rescale_adapter_scale: publish merged weights"
                )


def _fault_of_given_config(content: bytes | None, config: dict[str, Any]) -> str | None:
    """The user's own replaces the model's. It may be an earlier adapter's, from a folder given for its tokenizer."""
    given = parse_config(content)
    for key in _SCALE_SETTINGS:
        if key in given and (given[key] or None) != (config.get(key) or None):
            return (
                f"the {_ADAPTER_CONFIG} in the publisher's files has {key}={given[key]!r}, and this adapter has "
                f"{config.get(key)!r}: take that file out of files"
            )
    return None


def _fault_of_base(model: Any, config: dict[str, Any]) -> str | None:
    if model in _has_the_stored_base or (name := _altered_weight(base_of(model), config)) is None:
        return None
    return (
        f"the trainer's {name!r} is not that of {config['base_model_name_or_path']}, as after a start like PiSSA's, so "
        "the adapter would be wrong on that base. Publish merged weights, or save the altered base and name it in "
        "base_model_name_or_path"
    )


def _refusal(fault: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Pairs that raise when the first is asked for."""
    yield from ()
    raise UsageError(fault)


def _trained_base_weights(module: torch.nn.Module, prefix: str = "") -> Iterator[str]:
    """The names of parameters outside PEFT's layers that take gradients."""
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        return
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.requires_grad:
            yield prefix + name
    for name, child in module.named_children():
        yield from _trained_base_weights(child, without_markers(f"{prefix}{name}."))


def _altered_weight(base: Any, config: dict[str, Any]) -> str | None:
    """The name of the first adapted layer's weight, if it is not the stored base's. A start alters all such or none.

    The config does not always tell: PEFT's recipe for PiSSA sets `init_lora_weights` back to True before training.
    """
    for path, layer in base.named_modules():
        if not isinstance(layer, BaseTunerLayer) or layer.merged:
            continue
        weight = layer.get_base_layer()._parameters.get("weight")
        if weight is None or weight.requires_grad or _is_narrow(weight) or weight.is_meta:
            continue
        name = without_markers(f"{path}.weight")
        stored_as = config["base_model_name_or_path"], config.get("revision")
        return name if differs_from_stored(*stored_as, name, _whole_copy(weight)) else None
    return None


def _buffer_names(base: Any) -> list[str]:
    return [re.sub(r"\.(base_layer|original_module)(?=\.)", "", name) for name, _ in base.named_buffers()]


def base_of(model: Any) -> Any:
    """With the adapter's layers still in it. Transformers' own `add_adapter` puts no PeftModel around it."""
    if isinstance(model, PeftModel):
        return model.get_base_model()
    tuner = model.base_model if isinstance(model, PeftMixedModel) else model
    return tuner.model if isinstance(tuner, BaseTuner) else model


def obstacle_to_merging(model: Any) -> str | None:
    base = base_of(model)
    layers = [module for module in base.modules() if isinstance(module, BaseTunerLayer)]
    weights = [weight for layer in layers for weight in layer.get_base_layer().parameters()]
    if any(map(_is_narrow, weights)) or getattr(getattr(base, "config", None), "quantization_config", None):
        return "the base model is quantised"
    for config in (model.peft_config[name] for name in _active_adapters(model)):
        if config.is_prompt_learning or not layers:
            return f"{config.peft_type.value} is not a change to the weights"
        for option in ("alora_invocation_tokens", "layer_replication"):
            if getattr(config, option, None):
                return f"it uses {option}"
    return None


def _is_narrow(weight: torch.Tensor) -> bool:
    return not weight.is_floating_point() or weight.element_size() < 2


def _merged_weights(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """One merged layer exists at a time."""
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        yield from _merged_weights(_merged(module, prefix.removesuffix(".")), prefix)
        return
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor
    for name, child in module._modules.items():
        if child is not None:
            yield from _merged_weights(child, f"{prefix}{name}.")


@torch.no_grad()
def _merged(layer: Any, name: str) -> Any:
    """PEFT merges a copy. Merging the layer itself and unmerging it would not give the same bits back."""
    twin = _copied(layer)
    try:
        if hasattr(twin, "unload_and_optionally_merge_module"):
            return twin.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        twin.merge()
    except (NotImplementedError, TypeError, ValueError) as error:
        raise UsageError(f"PEFT cannot merge {name!r} ({error!r}): {_ADVICE}") from error
    return twin.get_base_layer()


def _copied(module: Any) -> Any:
    """Not `deepcopy`, which would follow hooks and FSDP's state to the whole model."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    for tensors in (twin._parameters, twin._buffers):
        tensors.update({name: _whole_copy(tensor) for name, tensor in tensors.items() if tensor is not None})
    twin._modules.update({name: _copied(child) for name, child in twin._modules.items() if child is not None})
    return twin


def _whole_copy(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()
    return torch.nn.Parameter(whole, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else whole


def _active_adapters(model: Any) -> list[str]:
    if isinstance(model, PeftModel):
        return list(model.active_adapters)
    # From the layers, since `inject_adapter_in_model` leaves no other record.
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    return list(dict.fromkeys(name for layer in layers for name in layer.active_adapters))


def _only_adapter(model: Any) -> str:
    if len(names := _active_adapters(model)) != 1:
        raise UsageError(f"a version holds one adapter, and {len(names)} are active: call set_adapter, or merge them")
    return names[0]


def _adapter_weights(model: Any) -> dict[str, torch.Tensor]:
    def state(embeddings: bool | str) -> Any:
        holder = model if isinstance(model, PeftModel) else base_of(model)
        return get_peft_model_state_dict(holder, adapter_name=_only_adapter(model), save_embedding_layers=embeddings)

    if model not in _saves_embeddings:  # PEFT asks the hub whether the vocabulary has grown, so it is asked once
        _saves_embeddings[model] = len(state("auto")) > len(state(False))
    prefix = "" if isinstance(model, PeftModel) else _PREFIX
    return {prefix + without_markers(name): tensor for name, tensor in state(_saves_embeddings[model]).items()}


def _adapter_config(model: Any) -> dict[str, Any]:
    config: dict[str, Any] = model.peft_config[_only_adapter(model)].to_dict()
    base = config.get("base_model_name_or_path") or getattr(base_of(model), "name_or_path", None)
    if not base:
        raise UsageError(
            "an adapter must name its base, and this model was not loaded by name: "
            "set base_model_name_or_path in model.peft_config"
        )
    return config | {"base_model_name_or_path": str(base), "inference_mode": True}
