"""Asking Transformers which dtype `from_pretrained(dtype=...)` gives each tensor. Dtypes have safetensors' names."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from p2psync.codec.dtypes import CASTABLE, float_dtype
from p2psync.tensors.huggingface.blueprint import config_naming
from p2psync.tensors.huggingface.config_json import parse_config
from p2psync.tensors.huggingface.conversions import renamer


class DeclaredTensor(NamedTuple):
    """A tensor of the architecture, as it is before anything is loaded into it."""

    dtype: str | None  # None unless it is a float that may be cast
    is_buffer: bool


class Architecture:
    """Transformers' answer for one config and one requested dtype. `CastPlan` looks names up in it.

    It holds names and dtypes, and no model. A name may be the one in memory or the one in a checkpoint.
    `doubt` says why the answer may be incomplete, if it may.
    """

    def __init__(
        self,
        overrides: Mapping[str, str] = {},
        tensors: Mapping[str, DeclaredTensor] = {},
        rename: Callable[[str], str] = str,
        doubt: str | None = None,
        config: bytes | None = None,
    ) -> None:
        """`overrides` are Transformers' patterns for the names that it loads in another dtype, each with that dtype."""
        self.overrides = overrides
        self._tensors = tensors
        self._rename = lru_cache(maxsize=None)(rename)
        self.doubt = doubt
        self.config = config  # that it was built from

    def declared(self, name: str) -> DeclaredTensor | None:
        return self._tensors.get(self._rename(name))

    def dtype_of(self, name: str) -> str | None:
        """Returns the dtype in which Transformers loads this name, or None if it has nothing to say of it."""
        in_memory = self._rename(name)
        for pattern, dtype in self.overrides.items():
            if re.search(pattern.replace("*", ".*"), in_memory):
                return dtype
        declared = self._tensors.get(in_memory)
        return None if declared is None else declared.dtype

    def answers_as(self, other: "Architecture") -> bool:
        """Whether both came of one inspection, and have the same patterns in the same order."""
        has_same_patterns = list(self.overrides.items()) == list(other.overrides.items())
        return self._tensors is other._tensors and has_same_patterns and self.doubt == other.doubt

    def overridden(self, overrides: Mapping[str, str], doubt: str | None) -> "Architecture":
        """Returns an architecture with another model's patterns, and this one's tensors."""
        return Architecture(overrides, self._tensors, self._rename, doubt, self.config)


@lru_cache(8)
def architecture_of(config: bytes, dtype: str) -> Architecture:
    """Asks Transformers about a config. It never raises, and runs no code that the config names.

    The first call for a config builds an empty model.
    """
    parsed = parse_config(config)
    if not (parsed.get("model_type") or parsed.get("architectures")):
        return Architecture(doubt="config.json names no architecture")
    try:
        return _ask(parsed, dtype)
    except Exception as error:  # Transformers may be absent or too old, and a config may hold anything
        return Architecture(doubt=_describe_failure(error))


def architecture_of_model(model: Any, dtype: str) -> Architecture:
    """Asks about a live model of Transformers, whose class may be FSDP2's, the user's, or loaded remote code."""
    from p2psync.tensors.huggingface.empty_model import is_native

    native = next(filter(is_native, type(model).__mro__), None)
    if native is None or native.__name__.endswith("PreTrainedModel"):
        return Architecture(_overrides_of(model, dtype), doubt=f"{type(model).__name__} is not a class of Transformers")
    known = architecture_of(config_naming(model, native), dtype)
    return known.overridden(_overrides_of(model, dtype), known.doubt)


def is_pretrained_model(module: object) -> bool:
    """Whether it is a model of Transformers. This imports nothing: a process with such a model has done that."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _ask(config: Mapping[str, Any], dtype: str) -> Architecture:
    from p2psync.tensors.huggingface import empty_model

    model_class = empty_model.named_class(config)
    if model_class is not None:
        return _inspect(model_class, config, dtype)
    model_class = empty_model.auto_class(config)
    if model_class is not None and not config.get("architectures") and not config.get("auto_map"):
        return _inspect(model_class, config, dtype)
    # The user may have loaded the model's own code. Its classes then say what they keep, with none of it run again.
    overrides: dict[str, str] = {}
    for loaded in _loaded_classes(config):
        overrides |= _overrides_of(loaded, dtype)
    doubt = f"Transformers has no architecture {config.get('architectures') or config['model_type']!r}"
    if model_class is None:
        return Architecture(overrides, doubt=doubt)
    nearest = _inspect(model_class, config, dtype)
    has_own_code = bool(config.get("auto_map"))
    return nearest.overridden({**nearest.overrides, **overrides}, doubt if has_own_code else nearest.doubt)


def _describe_failure(error: Exception) -> str:
    if isinstance(error, ImportError) and error.name == "transformers":
        return "Transformers is not installed"
    cause = " ".join(str(error).split())[:200]
    return f"Transformers cannot build the model ({type(error).__name__}: {cause})"


def _inspect(model_class: Any, config: Mapping[str, Any], dtype: str) -> Architecture:
    try:
        return _inspect_empty_model(model_class, config, dtype)
    except Exception as error:  # a constructor raises all model_classs. The class still has its own patterns
        return Architecture(_overrides_of(model_class, dtype), doubt=_describe_failure(error))


def _inspect_empty_model(model_class: Any, config: Mapping[str, Any], dtype: str) -> Architecture:
    import torch

    from p2psync.tensors.huggingface import empty_model

    torch_dtype = getattr(torch, CASTABLE[dtype])
    model = empty_model.build(model_class, config, torch_dtype, is_exact=False)
    overrides = _overrides_of(model, dtype)
    tensors = _declared_tensors(model)
    by_pattern = Architecture(overrides)
    # Few architectures fix a tensor's dtype in their constructor, and only those need the exact build.
    in_other_dtypes = (name for name, declared in tensors.items() if declared.dtype not in (dtype, None))
    if any(by_pattern.dtype_of(name) is None for name in in_other_dtypes):
        tensors = _declared_tensors(empty_model.build(model_class, config, torch_dtype, is_exact=True))
    return Architecture(overrides, tensors, _renamer(model, tensors), config=json.dumps(config).encode())


def _overrides_of(model: Any, dtype: str) -> dict[str, str]:
    """Returns the patterns of names that load in another dtype. `model` may be a class, without its sub-models."""
    import torch
    from transformers import PreTrainedModel

    if hasattr(PreTrainedModel, "_get_dtype_plan"):
        plan = PreTrainedModel._get_dtype_plan(model, getattr(torch, CASTABLE[dtype]))
        return {pattern: float_dtype(wanted) for pattern, wanted in plan.items()}
    # Earlier releases have the two lists, and no method that reads them.
    always = getattr(model, "_keep_in_fp32_modules_strict", None) or []
    from_fp16 = getattr(model, "_keep_in_fp32_modules", None) or []
    return dict.fromkeys({"BF16": always, "F16": [*always, *from_fp16]}.get(dtype, []), "F32")


def _declared_tensors(model: Any) -> dict[str, DeclaredTensor]:
    codes = {f"torch.{name}": code for code, name in CASTABLE.items()}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    return {
        name: DeclaredTensor(codes.get(str(tensor.dtype)), name in buffers)
        for name, tensor in model.state_dict().items()
    }


def _renamer(model: Any, tensors: dict[str, DeclaredTensor]) -> Callable[[str], str]:
    """Returns a map from any name of a tensor to the one that it is loaded under. For a tie, that is its source's."""
    loaded_as = renamer(model, tensors)
    ties = dict(model.all_tied_weights_keys)

    def rename(name: str) -> str:
        in_memory = loaded_as(name)
        return str(ties.get(in_memory, in_memory))

    return rename


def _loaded_classes(config: Mapping[str, Any]) -> Iterator[type]:
    """Yields the model classes in this process that have the name of one of the config's `architectures`."""
    from transformers import PreTrainedModel

    waiting: list[type] = [PreTrainedModel]
    while waiting:
        model_class = waiting.pop()
        waiting += model_class.__subclasses__()
        if model_class.__name__ in (config.get("architectures") or []):
            yield model_class
