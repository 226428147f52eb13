"""The names of a model's tensors, less what DDP, DeepSpeed, torch.compile and activation checkpointing add to them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch

from p2psync.checkpoint import tensor_names as saved_names
from p2psync.checkpoint.tensor_names import WRAPPERS
from p2psync.codec.table import Table
from p2psync.errors import CheckpointError, UsageError

T = TypeVar("T")

_PARALLEL = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
_PARALLEL_PREFIX = "module."  # which a model may also have of its own


def unwrapped(model: object) -> object:
    while isinstance(model, torch.nn.Module):
        attributes = ["module"] if _is_parallel(model) else WRAPPERS
        inner = next((model._modules[name] for name in attributes if name in model._modules), None)
        if inner is None:
            break
        model = inner
    return model


def _is_parallel(module: torch.nn.Module) -> bool:
    """Whether it only wraps its `module`. DeepSpeed's subclass for pipelines does not: it holds one stage."""
    return isinstance(module, _PARALLEL) or type(module).__name__ == "DeepSpeedEngine"


def state_of(model: torch.nn.Module) -> dict[str, Any]:
    """The state dict as it would be with no wrapper at any depth. The modules' types say which `module` is one's."""
    inner = unwrapped(model)
    assert isinstance(inner, torch.nn.Module)
    state = inner.state_dict(keep_vars=True)
    names = list(map(without_markers, state))
    if any(_PARALLEL_PREFIX in name for name in names):
        modules = inner.named_modules(remove_duplicate=False)
        parallel = {without_markers(f"{path}.") for path, module in modules if _is_parallel(module)}
        for path in sorted(parallel, key=len, reverse=True):  # inner ones first, while their paths still hold
            prefix = path + _PARALLEL_PREFIX
            names = [path + name.removeprefix(prefix) if name.startswith(prefix) else name for name in names]
    return _renamed(state, names)


def without_markers(name: str) -> str:
    # Every publish asks this of every name, so the usual one is passed over by a part that each of WRAPPERS has.
    if not isinstance(name, str) or not ("_orig_mod" in name or "_wrapped_module" in name):
        return name  # one that is no string is refused later, with its tensor
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPERS), last])


def plain_names(names: Iterable[str]) -> list[str]:
    """With only names to go by, `module.` is taken for a wrapper's if all of them start with it."""
    *_, barest = _peeled(names)
    return barest


def with_plain_names(state: Mapping[str, T]) -> dict[str, T]:
    return _renamed(state, plain_names(state))


def named_as_in(table: Table, live: dict[str, T]) -> dict[str, T]:
    """`live` in its order, under whichever spelling of its names the table knows best."""

    def known(names: Collection[str]) -> int:
        return sum(name in table.tensors or name in table.ties for name in names)

    if known(live) == len(live) or not all(isinstance(name, str) for name in live):
        return live
    peeled = list(_peeled(live))
    spellings = [list(live), *peeled, [_PARALLEL_PREFIX + name for name in peeled[0]]]
    with suppress(CheckpointError):  # no checkpoint has names that become one
        spellings.append(list(saved_names.plain_names(live).values()))
    return _renamed(live, max(spellings, key=known))


def _peeled(names: Iterable[str]) -> Iterator[list[str]]:
    yield (layer := list(map(without_markers, names)))
    while layer and all(isinstance(name, str) and name.startswith(_PARALLEL_PREFIX) for name in layer):
        yield (layer := [name.removeprefix(_PARALLEL_PREFIX) for name in layer])


def _renamed(state: Mapping[str, T], names: list[str]) -> dict[str, T]:
    given: dict[str, str] = {}
    for name, old in zip(names, state, strict=True):
        if given.setdefault(name, old) != old:
            raise UsageError(f"{given[name]!r} and {old!r} are the same name without their wrappers")
    return {name: state[old] for name, old in given.items()}
