"""What is done to a version's live tensors on their way: the names that they get, the cast, and quantisation."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from p2psync.tensors import wrappers
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.errors import UnsignableError
from p2psync.tensors.huggingface.architecture import Architecture, architecture_of_model, is_pretrained_model
from p2psync.tensors.huggingface.blueprint import Blueprint, blueprint_of, blueprint_of_model
from p2psync.tensors.huggingface.config_files import config_files
from p2psync.tensors.huggingface.config_json import CONFIG, QUANTISATION
from p2psync.tensors.quantising.formats import QuantizeName
from p2psync.tensors.quantising.plan import QuantisationPlan


@dataclass(frozen=True)
class ModelPairs:
    """A stream of a model's tensors under their names in memory, which are published as the model itself would be.

    It is for integrations that get or make the tensors one at a time.
    """

    model: torch.nn.Module
    pairs: Iterable[tuple[str, torch.Tensor]]

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self.pairs)


class LivePlan(NamedTuple):
    """The plans for one version. Without `cast` nothing is cast, and without `quantisation` nothing is quantised."""

    model: Any  # the model of Transformers that the tensors are of, if it is at hand
    config: bytes | None  # which stands in for it
    cast: CastPlan | None
    quantisation: QuantisationPlan | None

    @property
    def blueprint(self) -> Blueprint | None:
        return blueprint_of(self.config) if self.model is None else blueprint_of_model(self.model)


def plan_for(
    weights: object, dtype: str | None, quantize: QuantizeName | None, keep_dtype: Sequence[str], config: bytes | None
) -> LivePlan:
    """`config` is the one among the publisher's files. It is asked only if no live model of Transformers can be."""
    module = weights.model if isinstance(weights, ModelPairs) else weights
    inner = wrappers.unwrapped(module)
    if config is None and not is_pretrained_model(inner):
        config = config_files(inner).get(CONFIG)
    cast = None if dtype is None else CastPlan(dtype, keep_dtype, config, dict(_architectures(module, "", dtype)))
    plan = LivePlan(inner if is_pretrained_model(inner) else None, config, cast, None)
    if quantize is None:
        return plan
    if getattr(getattr(plan.model, "config", None), QUANTISATION, None):
        raise UnsignableError("this model is quantised already: leave quantize out")
    return plan._replace(quantisation=QuantisationPlan(quantize, plan.blueprint, keep_dtype))


def _architectures(module: object, prefix: str, dtype: str) -> Iterator[tuple[str, Architecture]]:
    """Asks each live model of Transformers about its own tensors, also one that is inside another Module."""
    module = wrappers.unwrapped(module)
    if is_pretrained_model(module):
        yield prefix, architecture_of_model(module, dtype)
    elif isinstance(module, torch.nn.Module):
        for name, child in module.named_children():
            yield from _architectures(child, f"{prefix}{name}.", dtype)
