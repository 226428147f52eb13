"""Bringing a live model to the node's version: checking that it fits, and choosing how each tensor is written."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from p2psync.checkpoint.ties import with_implied_head
from p2psync.codec.table import Entry, Table, describe_misfit
from p2psync.errors import MismatchError
from p2psync.ipc.lease import Lease
from p2psync.tensors import device, views
from p2psync.tensors.errors import BadCopyError
from p2psync.tensors.sharding.dtensors import LocalShard
from p2psync.tensors.writing import rounding
from p2psync.tensors.writing.backends import backend_for
from p2psync.tensors.writing.host_batch import HostBatchWriter
from p2psync.tensors.writing.placements import (
    NodeTensor,
    RoundedPlacement,
    ShardPlacement,
    TensorPlacement,
    WholePlacement,
)
from p2psync.tensors.writing.tensor_writer import TensorWriter

LiveTensors = dict[str, torch.Tensor]

_RENAMED_ON_SAVING = (
    ". Transformers saves some models under other names than they have in memory:"
    " if this version came from a saved folder, publish the live model instead"
)
_ONLY_DTYPES_DIFFER = (
    ". Hold it in the version's dtype: only quantisation scales, and what the Transformers that is installed here"
    " loads in fp32, may be held in the swarm's narrower one"
)


def layout_key(live: Mapping[str, Any]) -> Hashable:
    """Returns a key that is equal only for the same tensors in the same memory, under which to keep a `ModelWriter`."""
    try:
        return tuple(
            (name, views.memory_of(tensor), tensor.untyped_storage().nbytes()) for name, tensor in live.items()
        )
    except (AttributeError, RuntimeError):
        views.table_of(dict(live))  # says which of them is not a plain tensor
        raise


class ModelWriter:
    """Writes versions that share one table into one set of live tensors.

    The constructor makes every check that needs no values, and decides how each tensor is written. `Subscriber` and
    the built-in server reuse it while the table and the tensors' `layout_key` stay the same. It holds the tensors'
    addresses, and keeps none of them alive.
    """

    def __init__(
        self,
        live: LiveTensors,
        table: Table,
        version: int,
        config: bytes | None = None,
        shards: Mapping[str, LocalShard] = {},
    ) -> None:
        """Raises `MismatchError` if the model does not fit. `shards` has the tensors that are only this rank's part."""
        self.table = table
        table = with_implied_head(table, config)
        known = {name: (replace(shard.entry, name=name), shard.identity) for name, shard in shards.items()}
        own = views.table_of(live, known=known)
        rounded = rounding.held_rounded(table, own, config)
        if misfit := describe_misfit(table, own, rounded):
            raise MismatchError(f"the model does not fit version {version}: {misfit}{_advice(table, own, config)}")
        views.check_disjoint(live, own.tensors)
        self._names_of = own.names_of
        self._must_be_equal: list[tuple[Entry, Entry]] = []  # tied in the model, and not in the version
        self._unbatched: list[tuple[str, Entry, TensorPlacement]] = []
        batched: dict[str, Entry] = {}
        for name, own_entry in own.tensors.items():
            tensor = live[name]
            views.check_writable(name, tensor)
            entry, *others = filter(None, map(table.tensor, own.names_of(name)))
            self._must_be_equal += [(entry, other) for other in others if other != entry]
            if not tensor.numel():
                continue
            region = shards[name].region if name in shards else None
            if own_entry.dtype != entry.dtype:
                self._unbatched.append((name, entry, RoundedPlacement(own_entry.dtype, region)))
            elif region is not None:
                self._unbatched.append((name, entry, ShardPlacement(region)))
            elif device.is_writable_by_numpy(tensor):
                batched[name] = entry
            else:
                self._unbatched.append((name, entry, WholePlacement()))
        self._host_batch = HostBatchWriter(table, batched, live)
        rounding.warn_once(rounded, live)

    def write(self, live: LiveTensors, lease: Lease, threads: int) -> None:
        """Writes the leased version into `live`, and returns once every tensor is exact.

        If the lease has changes, a tensor is copied in full only if it fails its checksum after them.
        Raises `MismatchError` before any write, and `BadCopyError` if a full copy fails its checksum.
        """
        assert lease.weights is not None
        for one, other in self._must_be_equal:
            if lease.checksums[one] != lease.checksums[other]:
                version = lease.position.version
                raise MismatchError(f"the model ties {one.name!r} to {other.name!r}, which differ in version {version}")
        self._host_batch.update(lease, partial(self._tied, live), threads)
        with torch.inference_mode():  # the only mode in which both inference tensors and ordinary ones can be written
            for name, entry, placement in self._unbatched:
                source = NodeTensor(lease.weights.table, entry, lease.weights.read_whole(entry), lease.checksums[entry])
                writer = TensorWriter(placement, backend_for(live[name]), self._tied(live, name))
                if not writer.update(source, lease.changes):
                    raise BadCopyError(name)
        device.wait_for(live[name] for name, _, _ in self._unbatched)

    def _tied(self, live: LiveTensors, name: str) -> list[torch.Tensor]:
        """Returns a tensor under each of its names. Those that were tied through `.data` each have a `_version`."""
        return [live[alias] for alias in self._names_of(name)]


def copy_version(lease: Lease, threads: int) -> LiveTensors:
    """Returns the leased version as new, checked CPU tensors. Tied names share a tensor."""
    assert lease.weights is not None
    table = lease.weights.table
    state = {name: views.empty_for(entry) for name, entry in table.tensors.items()}
    ModelWriter(state, table, lease.position.version).write(state, lease, threads)
    return state | {alias: state[name] for alias, name in table.ties.items()}


def _advice(table: Table, own: Table, config: bytes | None) -> str:
    """Returns the likely cure when a model of Transformers, whose table is `own`, does not fit `table`."""
    if config is None:
        return ""
    if describe_misfit(table, own, set(own.names())) is None:
        return _ONLY_DTYPES_DIFFER
    has_extra_names = not all(map(table.tensor, own.tensors))
    lacks_names = not all(map(own.tensor, table.tensors))
    return _RENAMED_ON_SAVING if has_extra_names and lacks_names else ""
