"""Bringing live tensors to the node's version."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from p2psync.checkpoint.ties import with_implied_head
from p2psync.codec import bulk
from p2psync.codec.dtypes import Array
from p2psync.codec.table import Entry, Table, describe_misfit
from p2psync.errors import MismatchError
from p2psync.ipc.lease import Lease
from p2psync.tensors import device, views
from p2psync.tensors.errors import BadCopyError
from p2psync.tensors.sharding.dtensors import LocalShard
from p2psync.tensors.sharding.regions import Region
from p2psync.tensors.writing import rounded
from p2psync.tensors.writing.backends import DeviceBackend
from p2psync.tensors.writing.filling import fill_shard

Live = dict[str, torch.Tensor]

_RENAMED_ON_SAVING = (
    ". Transformers saves some models under other names than they have in memory:"
    " if this version came from a saved folder, publish the live model instead"
)
_ONLY_DTYPES_DIFFER = (
    ". Hold it in the version's dtype: only quantisation scales, and what the Transformers that is installed here"
    " loads in fp32, may be held in the swarm's narrower one"
)


def layout_key(live: Mapping[str, Any]) -> Hashable:
    """Equal only for the same tensors in the same memory, so a `ModelWriter` kept under it still describes them."""
    try:
        return tuple(
            (name, views.memory_of(tensor), tensor.untyped_storage().nbytes()) for name, tensor in live.items()
        )
    except (AttributeError, RuntimeError):
        views.table_of(dict(live))  # says which of them is not a plain tensor
        raise


class ModelWriter:
    """How the tensors behind one `layout_key` match a table. It holds their addresses, and keeps none alive."""

    def __init__(
        self, live: Live, table: Table, version: int, config: bytes | None = None, shards: Mapping[str, LocalShard] = {}
    ) -> None:
        """`shards` says which of the tensors are only this rank's part."""
        self.table = table
        table = with_implied_head(table, config)
        known = {name: (replace(shard.entry, name=name), shard.identity) for name, shard in shards.items()}
        own = views.table_of(live, known=known)
        narrower = rounded.held_rounded(table, own, config)
        if misfit := describe_misfit(table, own, narrower):
            may_be_renamed = config is not None and not all(map(table.tensor, own.tensors))
            advice = _RENAMED_ON_SAVING if may_be_renamed and not all(map(own.tensor, table.tensors)) else ""
            if config is not None and describe_misfit(table, own, set(own.names())) is None:
                advice = _ONLY_DTYPES_DIFFER
            raise MismatchError(f"the model does not fit version {version}: {misfit}{advice}")
        views.check_disjoint(live, own.tensors)
        self._names_of = own.names_of
        self._must_be_equal: list[tuple[Entry, Entry]] = []
        self._on_host: list[tuple[str, Entry]] = []
        self._on_device: list[tuple[str, Entry]] = []  # and strided tensors, which the kernels cannot write
        self._sharded: list[tuple[str, Entry, Region]] = []
        self._rounded: list[tuple[str, Entry, str, Region | None]] = []  # with the dtype that it is held in
        for name, own_entry in own.tensors.items():
            views.check_writable(name, live[name])
            entry, *others = filter(None, map(table.tensor, own.names_of(name)))
            self._must_be_equal += [(entry, other) for other in others if other != entry]
            is_on_host = device.is_writable_by_numpy(live[name])
            if own_entry.dtype != entry.dtype:
                region = shards[name].region if name in shards else None
                self._rounded += [(name, entry, own_entry.dtype, region)] if live[name].numel() else []
            elif name in shards:
                self._sharded += [(name, entry, shards[name].region)] if live[name].numel() else []
            elif entry.size:
                (self._on_host if is_on_host else self._on_device).append((name, entry))
        spans = [table.spans[entry] for _, entry in self._on_host]
        self._indices = np.array([index for span in spans for index in span], np.int64)
        self._owners = np.repeat(np.arange(len(spans)), list(map(len, spans)))
        addresses = np.array([live[name].data_ptr() for name, _ in self._on_host], np.int64)[self._owners]
        segments = [table.segments[index] for index in self._indices]
        sizes, starts = np.array([(each.size, each.start) for each in segments], np.int64).reshape(-1, 2).T
        self._rows = np.stack([addresses + starts, sizes, starts], 1)
        rounded.announce(narrower, live)

    def write(self, live: Live, lease: Lease, threads: int) -> None:
        """With the lease's changes, a tensor is written in full only if it then fails its checksum."""
        for one, other in self._must_be_equal:
            if lease.checksums[one] != lease.checksums[other]:
                version = lease.position.version
                raise MismatchError(f"the model ties {one.name!r} to {other.name!r}, which differ in version {version}")
        self._scatter_on_host(live, lease, threads)
        with torch.inference_mode():  # the only mode in which both kinds of tensor can be written
            for name, entry in self._on_device:
                _scatter_on_device(self._tied(live, name), entry, lease)
            for name, entry, region in self._sharded:
                on_write = partial(views.mark_changed, *self._tied(live, name))
                if not fill_shard(live[name], region, entry, lease, on_write):
                    raise BadCopyError(name)
            for name, entry, dtype, part in self._rounded:
                on_write = partial(views.mark_changed, *self._tied(live, name))
                if not rounded.fill_rounded(live[name], part, entry, dtype, lease, on_write):
                    raise BadCopyError(name)
        groups = self._on_device, self._sharded, self._rounded
        device.wait_for(live[each[0]] for written in groups for each in written)

    def _tied(self, live: Live, name: str) -> list[torch.Tensor]:
        """Tensors that were tied through `.data` share their memory, but each has its own `_version`."""
        return [live[alias] for alias in self._names_of(name)]

    def _scatter_on_host(self, live: Live, lease: Lease, threads: int) -> None:
        assert lease.weights is not None
        expected = np.array([lease.checksums[entry] for _, entry in self._on_host], np.uint64)

        def write(chosen: Array, steps: list[Array]) -> Array:
            """Returns which of the chosen segments belong to a tensor that then fails its checksum."""
            steps = [rows[self._indices[chosen]] for rows in steps]
            owners = self._owners[chosen]
            written = {owner for rows in steps for owner in owners[rows[:, bulk.COUNT] > 0].tolist()}
            views.mark_changed(*(each for owner in written for each in self._tied(live, self._on_host[owner][0])))
            sums = np.zeros_like(expected)
            np.add.at(sums, owners, bulk.write_rows(self._rows[chosen], steps, threads, with_checksums=True))
            failed: Array = chosen[(sums != expected)[owners]]
            return failed

        stale = np.arange(len(self._rows))
        if lease.changes is not None:
            stale = write(stale, [changes.rows(len(self.table.segments)) for changes in lease.changes])
        if len(stale) and len(failed := write(stale, [bulk.copies_of(lease.weights.rows)])):
            raise BadCopyError(self._on_host[self._owners[failed[0]]][0])


def copy_version(lease: Lease, threads: int) -> Live:
    assert lease.weights is not None
    table = lease.weights.table
    state = {name: views.empty_for(entry) for name, entry in table.tensors.items()}
    ModelWriter(state, table, lease.position.version).write(state, lease, threads)
    return state | {alias: state[name] for alias, name in table.ties.items()}


def _scatter_on_device(tied: list[torch.Tensor], entry: Entry, lease: Lease) -> None:
    assert lease.weights is not None
    live = DeviceBackend(tied[0])
    table = lease.weights.table
    is_touched = any(index in changes.slots for changes in lease.changes or [] for index in table.spans[entry])
    if is_touched:
        views.mark_changed(*tied)  # first, in case the writing is cut short
    for changes in lease.changes or []:
        scattered = []
        for index in filter(changes.slots.__contains__, table.spans[entry]):
            start, (positions, values) = table.segments[index].start, changes.read(index)
            if positions is None:
                live.write(start, values)
            else:
                scattered.append((start, positions, values))
        if scattered:
            live.scatter(scattered)
    if lease.changes is None or live.checksum() != lease.checksums[entry]:
        views.mark_changed(*tied)
        live.write(0, lease.weights.read_whole(entry))
        if live.checksum() != lease.checksums[entry]:
            raise BadCopyError(entry.name)
    elif not is_touched:
        return
    live.finish()
