"""A model's class and config, from which Transformers tells how it saves and loads the model's tensors."""

import json
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase, translate
from functools import cached_property, lru_cache
from typing import Any

from p2psync.checkpoint.tensor_names import without_markers
from p2psync.tensors.huggingface import conversions
from p2psync.tensors.huggingface.config_json import parse_config
from p2psync.tensors.rearranging.name_map import NameMap, Shape

_ADAPTED_LAYER = re.compile(r"\.(base_layer|original_module)(?=\.|$)")


class Blueprint:
    """Answers questions about the names of one model's tensors, in memory and in checkpoints.

    `model` is usually an empty one on the meta device. It is the user's own only if Transformers lacks its class.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._named: dict[tuple[str, ...], set[str]] = {}  # the tensors in memory that each set of globs names

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of its parameters and buffers, by their names in memory."""
        tensors = (
            *self.model.named_parameters(remove_duplicate=False),
            *self.model.named_buffers(remove_duplicate=False),
        )
        return {unadapted_name(name): tuple(tensor.shape) for name, tensor in tensors}

    @cached_property
    def saved(self) -> NameMap:
        """How a new model of this kind is saved."""
        return conversions.on_saving(self.model, self.shapes)

    def live_names(self, name: str) -> list[str]:
        """Returns the tensors in memory that a checkpoint's tensor is loaded into, in any of its spellings."""
        return self.saved.live_names.get(name) or [self._rename(name)]

    def is_named_by(self, patterns: tuple[str, ...], name: str) -> bool:
        """Whether a glob matches the tensor in memory, or any part of that in a checkpoint: it has only one dtype."""
        if patterns not in self._named:
            matches = re.compile("|".join(map(translate, patterns))).match
            spellings = ((live, each) for live in self.shapes for each in (live, *self.saved.stored_names(live)))
            self._named[patterns] = {live for live, spelling in spellings if patterns and matches(spelling)}
        return not self._named[patterns].isdisjoint([name] if self.is_only_live(name) else self.live_names(name))

    def is_only_live(self, name: str) -> bool:
        """Whether the model has a tensor of this name in memory, and saves none."""
        return self.saved.has_live(name) and name not in self.saved.live_names

    @cached_property
    def _rename(self) -> Any:
        return lru_cache(maxsize=None)(conversions.renamer(self.model, self.shapes))


def unadapted_name(name: str) -> str:
    """Returns the name that a layer or a tensor has without PEFT's wrappers, or torch's."""
    return _ADAPTED_LAYER.sub("", without_markers(f"{name}.")).removesuffix(".")


@lru_cache(4)
def blueprint_of(config: bytes | None) -> Blueprint | None:
    """Returns None if Transformers cannot build the model. It runs no code that the config names."""
    parsed = parse_config(config)
    if not (parsed.get("model_type") or parsed.get("architectures")):
        return None
    try:
        import torch

        from p2psync.tensors.huggingface import empty_model

        model_class = empty_model.named_class(parsed)
        if model_class is None and not (parsed.get("architectures") or parsed.get("auto_map")):
            model_class = empty_model.auto_class(parsed)
        if model_class is None:
            return None
        return Blueprint(empty_model.build(model_class, parsed, torch.float32, is_exact=False))
    except Exception:  # Transformers may be absent, and a model's constructor raises all kinds
        return None


def is_named_by(patterns: Sequence[str], name: str, config: bytes | None) -> bool:
    """Whether a glob matches a tensor under its name in memory or in a checkpoint, whichever this one is."""
    if any(fnmatchcase(name, pattern) for pattern in patterns):
        return True
    blueprint = blueprint_of(config) if patterns else None
    return blueprint is not None and blueprint.is_named_by(tuple(patterns), name)


def blueprint_of_model(model: Any) -> Blueprint:
    """Returns that of a live model of Transformers.

    An empty twin stands in if there can be one, since Transformers takes a class that FSDP2 has made for foreign code.
    """
    from p2psync.tensors.huggingface.empty_model import is_native

    own_class = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
    twin = blueprint_of(config_naming(model, own_class)) if is_native(own_class) else None
    return twin or Blueprint(model)


def config_naming(model: Any, model_class: type) -> bytes:
    """Returns a live model's config, with this class as its architecture."""
    return json.dumps(model.config.to_dict() | {"architectures": [model_class.__name__]}, default=str).encode()
