"""Publishing an adapter merged into its base, one layer at a time, without altering the model."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from p2psync.client.publisher import Publisher
from p2psync.errors import UsageError
from p2psync.integrations.peft.models import base_of, is_narrow, whole_copy
from p2psync.integrations.transformers_checkpoint import tied_head, with_side_files
from p2psync.tensors.capturing.live_plan import ModelPairs
from p2psync.tensors.huggingface.adapters import active_adapters
from p2psync.tensors.huggingface.config_files import config_files
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG

ADAPTER_ADVICE = "publish the adapter alone, with merge=False"


def publish_merged(publisher: Publisher, model: Any, step: int | None) -> int:
    """Publishes a whole model under the base's names, and returns the version. There must be no obstacle to merging."""
    if ADAPTER_CONFIG in publisher.files:
        raise UsageError("the publisher's files have an adapter_config.json: merged weights would pass for an adapter")
    base = base_of(model)
    head = tied_head(base)
    with with_side_files(publisher, config_files(base), has_own_head=head is None):
        # Pairs cannot be tied. Loaders take a tied head from the embeddings, so it need not travel twice.
        pairs = (pair for pair in _merged_weights(base) if pair[0] != head)
        return publisher.publish(ModelPairs(base, pairs), step)


def obstacle_to_merging(model: Any) -> str | None:
    """Returns why the adapter cannot be merged, or None if it can."""
    base = base_of(model)
    layers = [module for module in base.modules() if isinstance(module, BaseTunerLayer)]
    weights = [weight for layer in layers for weight in layer.get_base_layer().parameters()]
    if any(map(is_narrow, weights)) or getattr(getattr(base, "config", None), "quantization_config", None):
        return "the base model is quantised"
    for config in (model.peft_config[name] for name in active_adapters(model)):
        if config.is_prompt_learning or not layers:
            return f"{config.peft_type.value} is not a change to the weights"
        for option in ("alora_invocation_tokens", "layer_replication"):
            if getattr(config, option, None):
                return f"it uses {option}"
    return None


def _merged_weights(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the base's tensors with the adapter merged in. Only one merged layer exists at a time."""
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
    """Returns a merged copy of a layer. Merging the layer itself and unmerging it would alter its bits."""
    twin = _copied(layer)
    try:
        if hasattr(twin, "unload_and_optionally_merge_module"):
            return twin.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        twin.merge()
    except (NotImplementedError, TypeError, ValueError) as error:
        raise UsageError(f"PEFT cannot merge {name!r} ({error!r}): {ADAPTER_ADVICE}") from error
    return twin.get_base_layer()


def _copied(module: Any) -> Any:
    """Copies a module and its tensors. `deepcopy` would follow hooks and FSDP's state to the whole model."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    for tensors in (twin._parameters, twin._buffers):
        tensors.update({name: whole_copy(tensor) for name, tensor in tensors.items() if tensor is not None})
    twin._modules.update({name: _copied(child) for name, child in twin._modules.items() if child is not None})
    return twin
