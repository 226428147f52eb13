"""Filling a live tensor that is narrower than the node's, where `narrowing` allows that."""

import logging
from collections.abc import Callable, Mapping
from weakref import WeakSet

import torch

from p2psync.codec.checksum import checksum
from p2psync.codec.table import Entry, Table
from p2psync.ipc.lease import Lease
from p2psync.tensors.casting.conversion import converted
from p2psync.tensors.casting.roundable import describe_rounding, roundable
from p2psync.tensors.sharding.regions import Region, runs_of
from p2psync.tensors.writing.backends import backend_for

logger = logging.getLogger("p2psync")

_announced: WeakSet[torch.UntypedStorage] = WeakSet()  # a model keeps its memory across tables, and its `Binding` not


def held_rounded(table: Table, own: Table, config: bytes | None) -> dict[str, str]:
    """The tensors that a model, whose table is `own`, may and does hold rounded, each with its dtype there."""

    def differs(name: str) -> bool:
        wanted = table.tensor(name)
        actual = own.tensor(name)
        return wanted is not None and actual is not None and wanted.dtype != actual.dtype

    if not (differing := list(filter(differs, own.names()))):
        return {}  # so an exact model never waits for Transformers
    allowed = roundable(table, config)
    held = {name: own.tensors[own.ties.get(name, name)].dtype for name in differing}
    return {name: dtype for name, dtype in held.items() if allowed.get(name) == dtype}


def announce(rounded: Mapping[str, str], live: Mapping[str, torch.Tensor]) -> None:
    """Logs it, unless that has been done for these tensors."""
    storages = [live[name].untyped_storage() for name in rounded]
    if any(storage not in _announced for storage in storages):
        _announced.update(storages)
        logger.warning("%s", describe_rounding("the model", rounded, next(iter(rounded.values()))))


def fill_rounded(
    local: torch.Tensor, region: Region | None, entry: Entry, dtype: str, lease: Lease, on_write: Callable[[], None]
) -> bool:
    """Returns whether `local`, which is the whole tensor or the shard `region`, holds the node's `entry` in `dtype`.

    Changes are of no use here, since they are to other bits. So each call rounds the node's copy afresh.
    """
    assert lease.weights is not None
    whole = lease.weights.read_whole(entry)
    wanted = converted(whole, entry.dtype, dtype)
    if checksum(whole, 0) != lease.checksums[entry]:
        return False
    if region is not None:
        wanted = runs_of(region).take(wanted)
    live = backend_for(local)
    expected = checksum(wanted, 0)
    if live.checksum() == expected:
        return True
    on_write()
    live.write(0, wanted)
    live.finish()
    return live.checksum() == expected
