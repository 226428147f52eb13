"""Building an empty model on the meta device, as `from_pretrained` does, from Transformers' own classes only."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers import modeling_utils

# Each can name code on a hub, or needs another package, and none decides a tensor's dtype.
_IGNORED_KEYS = re.compile(r"_?(attn|experts)_implementation\w*|auto_map|quantization_config|(torch_)?dtype")
_AUTO_MAPPINGS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_MAPPING",
)


def is_native(model_class: object) -> bool:
    """Whether it is a model class that ships with Transformers."""
    is_model = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    return is_model and model_class.__module__.startswith("transformers.models.")


def named_class(config: Mapping[str, Any]) -> Any:
    """Returns the first of the config's `architectures` that Transformers has, or None."""
    found = (getattr(transformers, name, None) for name in config.get("architectures") or [])
    return next(filter(is_native, found), None)


def auto_class(config: Mapping[str, Any]) -> Any:
    """Returns the class that an Auto class picks for the config's `model_type`, or None."""
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    config_class = transformers.CONFIG_MAPPING[config["model_type"]]
    mappings = (getattr(transformers, name) for name in _AUTO_MAPPINGS)
    return next(filter(is_native, (each[config_class] for each in mappings if config_class in each)), None)


def build(model_class: Any, config: Mapping[str, Any], dtype: torch.dtype, *, is_exact: bool) -> Any:
    """Returns a model whose tensors have the dtypes that they get when the default is `dtype`.

    torch has one default dtype for all threads, and an exact build changes it meanwhile, as `from_pretrained` does.
    Otherwise it is only imitated, which leaves in fp32 what a constructor makes after asking torch for the default.
    """
    with TemporaryDirectory() as folder:  # Transformers decodes some values, like infinity, only from a file
        Path(folder, "config.json").write_text(json.dumps(_harmless(config)))
        parsed = model_class.config_class.from_pretrained(folder, local_files_only=True)
    if is_exact:
        _set_dtype(parsed, dtype)
    default = modeling_utils.local_torch_dtype(dtype) if is_exact else _ImitatedDefault(dtype)
    # Under ZeRO-3, a sub-model would otherwise be built in a collective that the other ranks never enter.
    with torch.random.fork_rng(devices=[]), modeling_utils.set_zero3_state(), torch.device("meta"), default:
        return model_class(parsed)


def _harmless(value: Any) -> Any:
    """Returns a config without the keys that could make Transformers reach a hub, at any depth."""
    if isinstance(value, list | tuple):
        return list(map(_harmless, value))
    if not isinstance(value, Mapping):
        return value
    if isinstance(value.get("backbone"), str) and not value.get("backbone_config"):
        raise ValueError("its backbone would have to be looked up on a hub")
    return {key: _harmless(each) for key, each in value.items() if not _IGNORED_KEYS.fullmatch(str(key))}


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            _set_dtype(inner, dtype)


class _ImitatedDefault(TorchFunctionMode):
    """On this thread alone, gives `dtype` to each new float tensor whose dtype nothing else decides."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor) or not result.is_floating_point():
            return result
        is_conversion = func in (torch.Tensor.float, torch.Tensor.double, torch.Tensor.half, torch.Tensor.bfloat16)
        if is_conversion or _decides_dtype([*args, *(kwargs or {}).values()]):
            return result
        return result.to(self._dtype)


def _decides_dtype(argument: object) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_decides_dtype, argument))
    if isinstance(argument, torch.Tensor):
        return argument.is_floating_point() or argument.is_complex()
    return isinstance(argument, torch.dtype | np.ndarray | np.floating)
