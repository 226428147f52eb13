"""Removing from tensors' names what DDP, torch.compile, FSDP1 and activation checkpointing add to them.

Names are part of a version's table, so these rules decide its signed root. They must not change.
"""

import os
from collections.abc import Iterable
from enum import Enum, auto
from itertools import dropwhile

from p2psync.errors import CheckpointError

WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}  # no model calls a layer this
PARALLEL_PREFIX = "module."  # what DDP adds, but also an ordinary name for a layer


class ModuleRule(Enum):
    """Where a `module.` that all names share is taken for DDP's, when there are only names to go by."""

    AT_START = auto()  # for live mappings: `model.module.a` stays as it is
    IN_SHARED_PREFIX = auto()  # for checkpoints: `model.module.a` becomes `model.a`


def plain_names(names: Iterable[str], rule: ModuleRule) -> list[str]:
    """Returns the names, in order, without any of `WRAPPERS`, and without `module.` where `rule` allows.

    Two names may become one, which the caller must refuse.
    """
    plain = list(map(without_markers, names))
    if not plain or not all(isinstance(name, str) and PARALLEL_PREFIX in name for name in plain):
        return plain
    common = os.path.commonprefix(plain)  # noqa: RUF071  # by character, so its last part may be cut short
    shared = [f"{part}." for part in common.split(".")[:-1]]
    if rule is ModuleRule.AT_START:
        kept = "".join(dropwhile(lambda part: part == PARALLEL_PREFIX, shared))
    else:
        kept = "".join(part for part in shared if part != PARALLEL_PREFIX)
    length = sum(map(len, shared))
    return [kept + name[length:] for name in plain]


def without_markers(name: str) -> str:
    """Returns the name without the parts that are in `WRAPPERS`. Its last part always stays."""
    if not isinstance(name, str):
        return name  # it is refused later, with its tensor
    # Every publish asks this of every name, so the usual one is passed over by a substring that each of WRAPPERS has.
    if "_orig_mod" not in name and "_wrapped_module" not in name:
        return name
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPERS), last])


def checkpoint_renames(saved: list[str]) -> dict[str, str]:
    """Maps each name in a checkpoint to its plain one. Raises `CheckpointError` if two become one."""
    origins: dict[str, str] = {}
    for name, plain in zip(saved, plain_names(saved, ModuleRule.IN_SHARED_PREFIX), strict=True):
        if origins.setdefault(plain, name) != name:
            raise CheckpointError(f"{origins[plain]!r} and {name!r} are both {plain!r} without their wrappers' names")
    return {name: plain for plain, name in origins.items()}
