"""Seeing through DDP, DeepSpeed, torch.compile and activation checkpointing, to a live model and its tensors' names.

The rules that go by names alone are in `checkpoint/tensor_names.py`.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import torch

from p2psync.checkpoint.tensor_names import PARALLEL_PREFIX, WRAPPERS, ModuleRule, plain_names, without_markers
from p2psync.codec.table import Table
from p2psync.errors import UsageError

T = TypeVar("T")

_PARALLEL_TYPES = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel


def unwrapped(model: object) -> object:
    """Returns the model inside any outer wrappers. What is no Module is returned as it is."""
    while isinstance(model, torch.nn.Module):
        attributes = ["module"] if _is_parallel(model) else WRAPPERS
        inner = next((model._modules[name] for name in attributes if name in model._modules), None)
        if inner is None:
            break
        model = inner
    return model


def has_peft_config(model: object) -> bool:
    """Whether it has an adapter that PEFT knows of, as a PeftModel does, or a Transformers model that loaded one."""
    return bool(getattr(unwrapped(model), "peft_config", None))


def state_of(model: torch.nn.Module) -> dict[str, Any]:
    """Returns the state dict as it would be with no wrapper at any depth.

    A `module.` is removed only where the type of the Module that has it is a wrapper's.
    """
    inner = unwrapped(model)
    assert isinstance(inner, torch.nn.Module)
    state = inner.state_dict(keep_vars=True)
    names = list(map(without_markers, state))
    if any(PARALLEL_PREFIX in name for name in names):
        modules = inner.named_modules(remove_duplicate=False)
        parallel = {without_markers(f"{path}.") for path, module in modules if _is_parallel(module)}
        for path in sorted(parallel, key=len, reverse=True):  # inner ones first, while their paths still hold
            prefix = path + PARALLEL_PREFIX
            names = [path + name.removeprefix(prefix) if name.startswith(prefix) else name for name in names]
    return _renamed(state, names)


def with_plain_names(state: Mapping[str, T]) -> dict[str, T]:
    """Returns a live mapping under the names that `publish` would give it."""
    return _renamed(state, plain_names(state, ModuleRule.AT_START))


def named_as_in(table: Table, live: dict[str, T]) -> dict[str, T]:
    """Returns `live` in its order, under whichever spelling of its names the table knows most of."""

    def count_known(names: Collection[str]) -> int:
        return sum(name in table.tensors or name in table.ties for name in names)

    if count_known(live) == len(live) or not all(isinstance(name, str) for name in live):
        return live
    return _renamed(live, max(_spellings(list(live)), key=count_known))


def _spellings(names: list[str]) -> Iterator[list[str]]:
    """Yields each way in which a trainer may have published these names, the preferred first. There must be some."""
    yield names
    unmarked = list(map(without_markers, names))
    yield unmarked
    peeled = unmarked
    while all(name.startswith(PARALLEL_PREFIX) for name in peeled):  # one at a time: the next may be the model's own
        peeled = [name.removeprefix(PARALLEL_PREFIX) for name in peeled]
        yield peeled
    yield [PARALLEL_PREFIX + name for name in unmarked]
    as_saved = plain_names(names, ModuleRule.IN_SHARED_PREFIX)
    if len(set(as_saved)) == len(as_saved):  # no checkpoint has names that become one
        yield as_saved


def _is_parallel(module: torch.nn.Module) -> bool:
    """Whether it only wraps its `module`. DeepSpeed's subclass for pipelines does not: it holds one stage."""
    return isinstance(module, _PARALLEL_TYPES) or type(module).__name__ == "DeepSpeedEngine"


def _renamed(state: Mapping[str, T], names: list[str]) -> dict[str, T]:
    origins: dict[str, str] = {}
    for name, old in zip(names, state, strict=True):
        if origins.setdefault(name, old) != old:
            raise UsageError(f"{origins[name]!r} and {old!r} are the same name without their wrappers")
    return {name: state[old] for name, old in origins.items()}
