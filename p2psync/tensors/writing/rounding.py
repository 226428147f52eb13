"""Finding the tensors that a live model holds in a narrower dtype than the version's, and warning of them once."""

import logging
from collections.abc import Mapping
from weakref import WeakSet

import torch

from p2psync.codec.table import Table
from p2psync.tensors.casting.roundable import describe_rounding, roundable

logger = logging.getLogger("p2psync")

# By storage, since a model keeps its memory when the table changes and it gets a new `ModelWriter`.
_warned_of: WeakSet[torch.UntypedStorage] = WeakSet()


def held_rounded(table: Table, own: Table, config: bytes | None) -> dict[str, str]:
    """Returns the tensors that a model, whose table is `own`, may and does hold rounded, each with its dtype there."""

    def differs(name: str) -> bool:
        wanted = table.tensor(name)
        actual = own.tensor(name)
        return wanted is not None and actual is not None and wanted.dtype != actual.dtype

    differing = list(filter(differs, own.names()))
    if not differing:
        return {}  # so an exact model never waits for Transformers
    allowed = roundable(table, config)
    held = {name: own.tensors[own.ties.get(name, name)].dtype for name in differing}
    return {name: dtype for name, dtype in held.items() if allowed.get(name) == dtype}


def warn_once(rounded: Mapping[str, str], live: Mapping[str, torch.Tensor]) -> None:
    """Logs what `held_rounded` found, unless that has been done for these tensors."""
    storages = [live[name].untyped_storage() for name in rounded]
    if any(storage not in _warned_of for storage in storages):
        _warned_of.update(storages)
        logger.warning("%s", describe_rounding("the model", rounded, next(iter(rounded.values()))))
