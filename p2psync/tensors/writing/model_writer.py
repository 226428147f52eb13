"""Bringing a live model to the node's version: checking that it fits, and choosing how each tensor is written."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np
import torch
from msgspec.structs import replace

from p2psync.checkpoint.ties import with_implied_head
from p2psync.codec.dtypes import BITS
from p2psync.codec.rows import cut_into_batches
from p2psync.codec.table import Entry, Table, describe_misfit
from p2psync.errors import MismatchError
from p2psync.ipc.lease import Lease
from p2psync.tensors import device, views
from p2psync.tensors.described import DescribedTensors
from p2psync.tensors.sharding.dtensors import LocalShard
from p2psync.tensors.wrappers import named_as_in
from p2psync.tensors.writing import rounding
from p2psync.tensors.writing.backends import routes_of
from p2psync.tensors.writing.batch_writer import BatchWriter
from p2psync.tensors.writing.live_checks import check_disjoint, check_writable
from p2psync.tensors.writing.placements import NodeVersion, RoundedPlacement, Target, WholePlacement
from p2psync.tensors.writing.shard_placement import ShardPlacement, is_one_run

LiveTensors = dict[str, torch.Tensor]

_BUILT_BYTES = 128 << 20  # of rounded tensors and scattered shards at a time, each lot of which costs a wait

_RENAMED_ON_SAVING = (
    ". Transformers saves some models under other names than they have in memory:"
    " if this version came from a saved folder, publish the live model instead"
)
_ONLY_DTYPES_DIFFER = (
    ". Hold it in the version's dtype: only quantisation scales, and what the Transformers that is installed here"
    " loads in fp32, may be held in the swarm's narrower one"
)


def layout_key(live: DescribedTensors) -> Hashable:
    """Returns a key that is equal only for the same tensors in the same memory, under which to keep a `ModelWriter`."""
    strided = np.flatnonzero(~live.is_dense).tolist()
    strides = tuple((number, views.memory_of(live.tensors[number])) for number in strided)
    devices = tuple(live.devices) if live.is_on_device.any() else ()
    return live.structure, live.addresses.tobytes(), strides, devices


class ModelWriter:
    """Writes versions that share one table into one set of live tensors.

    The constructor makes every check that needs no values, and sorts the tensors into batches. `Subscriber` and the
    built-in server reuse it while the table and the tensors' `layout_key` stay the same. It keeps no tensor alive.
    """

    def __init__(
        self,
        live: DescribedTensors,
        table: Table,
        version: int,
        config: bytes | None = None,
        shards: Mapping[str, LocalShard] = {},
    ) -> None:
        """Raises `MismatchError` if the model does not fit. `shards` has the tensors that are only this rank's part."""
        self.table = table
        self.structure = live.structure
        numbers = named_as_in(table, live.structure.numbers)
        names = list(numbers)  # as the table spells them
        own_shards = list(map(shards.get, live.structure.names))
        own = _table_of(live, names, own_shards)
        table = with_implied_head(table, config)
        rounded = rounding.held_rounded(table, own, config)
        if misfit := describe_misfit(table, own, rounded):
            raise MismatchError(f"the model does not fit version {version}: {misfit}{_advice(table, own, config)}")
        stored = np.array([numbers[name] for name in own.tensors], np.int64)
        check_disjoint(live, stored, names)
        check_writable(live, stored, names)
        self._must_be_equal: list[tuple[Entry, Entry]] = []  # tied in the model, and not in the version
        targets = []
        for name, own_entry in own.tensors.items():
            number = numbers[name]
            entry, *others = filter(None, map(table.tensor, own.names_of(name)))
            self._must_be_equal += [(entry, other) for other in others if other != entry]
            if live.structure.sizes[number]:
                shard = own_shards[number]
                targets.append(Target(name, number, entry, own_entry.dtype, None if shard is None else shard.region))
        self._batches = _batch_writers(live, self.table, targets)
        rounding.warn_once(rounded, {name: live.tensors[numbers[name]] for name in rounded})

    def write(self, live: DescribedTensors, lease: Lease, threads: int) -> None:
        """Writes the leased version into `live`, and returns once every tensor is exact.

        If the lease has changes, a tensor is copied in full only if it fails its checksum after them.
        Raises `MismatchError` before any write, `BadCopyError` if a full copy fails its checksum, and `NoRoomError` if
        a device runs out of memory.
        """
        assert lease.weights is not None
        for one, other in self._must_be_equal:
            if lease.checksums[one] != lease.checksums[other]:
                number = lease.position.version
                raise MismatchError(f"the model ties {one.name!r} to {other.name!r}, which differ in version {number}")
        segments = len(self.table.segments)
        steps = None if lease.changes is None else [changes.rows(segments) for changes in lease.changes]
        version = NodeVersion(lease.weights, lease.checksums, steps)
        with device.needing_memory("apply a version"):
            for batch in self._batches:
                batch.update(live, version, threads)


def copy_version(lease: Lease, threads: int) -> LiveTensors:
    """Returns the leased version as new, checked CPU tensors. Tied names share a tensor."""
    assert lease.weights is not None
    table = lease.weights.table
    state = {name: views.empty_for(entry) for name, entry in table.tensors.items()}
    live = DescribedTensors.of(state)
    ModelWriter(live, table, lease.position.version).write(live, lease, threads)
    return state | {alias: state[name] for alias, name in table.ties.items()}


def _table_of(live: DescribedTensors, names: list[str], shards: list[LocalShard | None]) -> Table:
    """Returns the model's own table under these names, in which a shard stands for its whole tensor."""
    known: dict[str, tuple[Entry, Hashable]] = {}
    for number, (name, entry, shard) in enumerate(zip(names, live.structure.entries, shards, strict=True)):
        if shard is None:
            known[name] = replace(entry, name=name), live.ties.get(number, number)
        else:
            known[name] = replace(shard.entry, name=name), shard.identity
    return views.table_of(dict(zip(names, live.tensors, strict=True)), known=known)


def _batch_writers(live: DescribedTensors, table: Table, targets: list[Target]) -> list[BatchWriter]:
    """Returns writers for all the targets. Those with one placement and one route are written together."""
    routes = routes_of(live).tolist()
    whole: dict[int, list[Target]] = defaultdict(list)
    shards: dict[int, list[Target]] = defaultdict(list)
    rounded: dict[int, list[Target]] = defaultdict(list)
    for target in targets:
        if target.dtype != target.entry.dtype:
            rounded[routes[target.number]].append(target)
        elif target.region is not None:
            shards[routes[target.number]].append(target)
        else:
            whole[routes[target.number]].append(target)
    writers = [BatchWriter(WholePlacement(table, alike), route) for route, alike in whole.items()]
    for route, alike in shards.items():
        writers += [BatchWriter(ShardPlacement(table, batch), route) for batch in _within_host_memory(alike)]
    for route, alike in rounded.items():
        placements = (RoundedPlacement(table, batch, live.structure.sizes) for batch in _within_host_memory(alike))
        writers += [BatchWriter(placement, route) for placement in placements]
    return writers


def _within_host_memory(targets: list[Target]) -> list[list[Target]]:
    """Cuts targets into batches, for each of which an update builds only so many bytes on the host."""
    sizes = np.array(list(map(_bytes_built_for, targets)), np.int64)
    return [targets[batch] for batch in cut_into_batches(sizes, _BUILT_BYTES)]


def _bytes_built_for(target: Target) -> int:
    if target.dtype != target.entry.dtype:
        return target.entry.size * BITS[target.dtype] // BITS[target.entry.dtype]
    return 0 if target.region is None or is_one_run(target.region) else target.region.size


def _advice(table: Table, own: Table, config: bytes | None) -> str:
    """Returns the likely cure when a model of Transformers, whose table is `own`, does not fit `table`."""
    if config is None:
        return ""
    if describe_misfit(table, own, set(own.names())) is None:
        return _ONLY_DTYPES_DIFFER
    has_extra_names = not all(map(table.tensor, own.tensors))
    lacks_names = not all(map(own.tensor, table.tensors))
    return _RENAMED_ON_SAVING if has_extra_names and lacks_names else ""
