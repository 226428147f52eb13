"""Finding the weights of a language model's linear layers and experts, and those that engines join."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from p2psync.tensors.huggingface.architecture import is_pretrained_model
from p2psync.tensors.huggingface.blueprint import unadapted_name

# Routers, and the narrow layers that gate a recurrence or choose tokens. Engines build them all unquantised.
_GATE = re.compile(r"(^|\.)(\w*router\w*|(\w+_)?gate|gating|wg|in_proj_(a|b|ba)|x_proj|dt_proj|weights_proj)(\.|$)")
_EXPERTS = re.compile(r"(.*(?:^|\.)experts)\..*")
_JOINED_BY_ENGINES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
)


def decoder_weights(model: Any) -> Iterator[str]:
    """Yields the names in memory of the weights that may be quantised.

    They lie in the numbered layers of the language model, which leaves out embeddings, heads, towers and projectors.
    """
    text_config = type(model.config.get_text_config())
    in_fp32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    left_out = re.compile("|".join([_GATE.pattern, *(rf"(^|\.){name.replace('*', '.*')}(\.|$)" for name in in_fp32)]))

    def search(module: torch.nn.Module, path: str, is_text: bool, is_in_a_layer: bool) -> Iterator[str]:
        if is_pretrained_model(module):
            is_text = type(module.config) is text_config
            is_in_a_layer = False
        if is_text and is_in_a_layer and not left_out.search(path):
            is_experts = "expert" in f"{type(module).__name__} {path}".lower()
            for name, weight in module.named_parameters(recurse=False):
                if (weight.ndim == 2 and isinstance(module, torch.nn.Linear)) or (weight.ndim == 3 and is_experts):
                    yield unadapted_name(f"{path}.{name}")
        is_in_a_layer |= isinstance(module, torch.nn.ModuleList)
        for name, child in module.named_children():
            yield from search(child, f"{path}.{name}".removeprefix("."), is_text, is_in_a_layer)

    return search(model, "", False, False)


def is_split_on_loading(model: Any) -> bool:
    """Whether Transformers splits a module into linear layers to load compressed-tensors, as in Llama 4."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as REPLACED

    replaced = {name for name, how in REPLACED.items() if "compressed-tensors" in how["quantization_methods"]}
    return any(type(module).__name__ in replaced for module in model.modules())


def family_of(name: str) -> str:
    """Returns a key that is equal for the weights that an engine holds as one layer, and so in one format."""
    if experts := _EXPERTS.fullmatch(name):
        return experts[1]
    parent, _, layer = name.removesuffix(".weight").rpartition(".")
    first = next((family[0] for family in _JOINED_BY_ENGINES if layer in family), layer)
    return f"{parent}.{first}"
