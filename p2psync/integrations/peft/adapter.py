"""Publishing an adapter without its base, and refusing one that would be wrong on that base."""

import json
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from peft import PeftMixedModel, PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from p2psync.checkpoint.tensor_names import without_markers
from p2psync.client.publisher import Publisher
from p2psync.errors import UsageError
from p2psync.integrations.peft.models import base_of, is_narrow, whole_copy
from p2psync.integrations.peft.stored_base import differs_from_stored
from p2psync.integrations.transformers_checkpoint import with_side_files
from p2psync.tensors.capturing.version_checks import check_adapter_config
from p2psync.tensors.huggingface.adapters import ADAPTER_PREFIX, SCALE_SETTINGS, active_adapters, describe_rescaling
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG, parse_config

_saves_embeddings: WeakKeyDictionary[torch.nn.Module, bool] = WeakKeyDictionary()
_has_the_stored_base: WeakSet[torch.nn.Module] = WeakSet()


def publish_adapter(publisher: Publisher, model: Any, step: int | None) -> int:
    """Publishes the adapter alone, and returns the version.

    Workers load it onto the base that it names, so all that the trainer has changed must be in it.
    """
    if isinstance(model, PeftMixedModel):
        raise UsageError("PEFT cannot save the adapters of a PeftMixedModel: publish merged weights")
    for each in model.peft_config.values():  # an adapter that is not active has altered the base all the same
        check_adapter_config(each.to_dict())
    config = _adapter_config(model)
    weights = _adapter_weights(model)
    for name in _trained_base_weights(base_of(model)):
        if ADAPTER_PREFIX + name not in weights:
            raise UsageError(
                f"{name!r} of the base is being trained, and the adapter does not hold it: "
                "name its layer in modules_to_save, freeze it, or publish merged weights"
            )
    if fault := describe_rescaling(model, _only_adapter(model)):  # workers work each scale out from the config
        raise UsageError(f"{fault}: publish merged weights")
    content = json.dumps(config, indent=2, sort_keys=True, default=sorted).encode()  # the default is for sets
    # Only some ranks may have the base's files, or the publisher's. An error from within `publish` reaches all.
    fault = _fault_of_base(model, config) or _fault_of_given_config(publisher.files.get(ADAPTER_CONFIG), config)
    with with_side_files(publisher, {ADAPTER_CONFIG: content}):
        version = publisher.publish(weights if fault is None else _refusal(fault), step)
    _has_the_stored_base.add(model)
    return version


def _only_adapter(model: Any) -> str:
    names = active_adapters(model)
    if len(names) != 1:
        raise UsageError(f"a version holds one adapter, and {len(names)} are active: call set_adapter, or merge them")
    return names[0]


def _adapter_weights(model: Any) -> dict[str, torch.Tensor]:
    def state(embeddings: bool | str) -> Any:
        holder = model if isinstance(model, PeftModel) else base_of(model)
        return get_peft_model_state_dict(holder, adapter_name=_only_adapter(model), save_embedding_layers=embeddings)

    if model not in _saves_embeddings:  # PEFT asks the hub whether the vocabulary has grown, so it is asked once
        _saves_embeddings[model] = len(state("auto")) > len(state(False))
    prefix = "" if isinstance(model, PeftModel) else ADAPTER_PREFIX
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


def _fault_of_given_config(content: bytes | None, config: dict[str, Any]) -> str | None:
    """Says how an adapter_config.json in the publisher's files contradicts the adapter, if it does.

    That file replaces the model's own. It may be an earlier adapter's, from a folder given for its tokenizer.
    """
    given = parse_config(content)
    for key in SCALE_SETTINGS:
        if key in given and (given[key] or None) != (config.get(key) or None):
            return (
                f"the {ADAPTER_CONFIG} in the publisher's files has {key}={given[key]!r}, and this adapter has "
                f"{config.get(key)!r}: take that file out of files"
            )
    return None


def _fault_of_base(model: Any, config: dict[str, Any]) -> str | None:
    """Says how the trainer's base differs from the stored one, if it does. Each model must pass only once."""
    if model in _has_the_stored_base:
        return None
    name = _altered_weight(base_of(model), config)
    if name is None:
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
        if weight is None or weight.requires_grad or is_narrow(weight) or weight.is_meta:
            continue
        name = without_markers(f"{path}.weight")
        stored_as = config["base_model_name_or_path"], config.get("revision")
        return name if differs_from_stored(*stored_as, name, whole_copy(weight)) else None
    return None
