"""Bringing a live model to the node's version: choosing how each of its tensors is written."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np
import torch
from msgspec.structs import replace

from p2psync.codec.rows import cut_into_batches
from p2psync.codec.table import Entry, Table
from p2psync.errors import MismatchError
from p2psync.ipc.lease import Lease
from p2psync.tensors import device, views
from p2psync.tensors.described import DescribedTensors, Structure
from p2psync.tensors.rearranging.cutting import PieceView, view_for
from p2psync.tensors.sharding.dtensors import LocalShard
from p2psync.tensors.sharding.regions import Region, whole_region
from p2psync.tensors.writing import rounding
from p2psync.tensors.writing.backends import routes_of
from p2psync.tensors.writing.batch_writer import BatchWriter
from p2psync.tensors.writing.fitting import Fitter, Holding
from p2psync.tensors.writing.live_checks import check_disjoint, check_writable
from p2psync.tensors.writing.placements import ConvertedPlacement, NodeVersion, Target, WholePlacement
from p2psync.tensors.writing.shard_placement import ShardPlacement, is_one_run

LiveTensors = dict[str, torch.Tensor]

_BUILT_BYTES = 128 << 20  # of converted tensors and scattered shards at a time, each lot of which costs a wait


def layout_key(live: DescribedTensors) -> Hashable:
    """Returns a key that is equal only for the same tensors in the same memory, under which to keep a `ModelWriter`."""
    strided = np.flatnonzero(~live.is_dense).tolist()
    strides = tuple((number, views.memory_of(live.tensors[number])) for number in strided)
    devices = tuple(live.devices) if live.is_on_device.any() else ()
    return live.structure, live.addresses.tobytes(), strides, devices


class ModelWriter:
    """Writes versions that share one table into one set of live tensors.

    The constructor makes every check that needs no values, and sorts the tensors into batches. A live tensor that has
    pieces of the version's tensors is written through a view for each. `Subscriber` and the built-in server reuse the
    writer while the table and the tensors' `layout_key` stay the same. It keeps no tensor alive.
    """

    def __init__(
        self,
        live: DescribedTensors,
        table: Table,
        version: int,
        files: Mapping[str, bytes] = {},
        shards: Mapping[str, LocalShard] = {},
        model: object = None,
    ) -> None:
        """Raises `MismatchError` if the model does not fit.

        `files` has the version's configs. `shards` has the tensors that are only this rank's part. `model` is the
        Module that has the tensors, if there is one.
        """
        self.table = table
        self.structure = live.structure
        names = live.structure.names
        fit = Fitter(live, shards, table, files).fit(model, version)
        written = np.unique(np.array([holding.number for holding in fit.holdings], np.int64))
        check_disjoint(live, written, names)
        check_writable(live, written, names)
        self._must_be_equal = [(self._stored(one), self._stored(other)) for one, other in fit.must_be_equal]
        self._views: list[tuple[int, PieceView]] = []  # each with the number of its live tensor
        self._view_structure: Structure | None = None
        targets = [self._target_for(holding, live, shards.get(names[holding.number])) for holding in fit.holdings]
        self._view_names = [*names, *(f"a part of {names[number]}" for number, _ in self._views)]
        with_views = self._with_views(live)
        sizes = with_views.structure.sizes
        self._batches = _batch_writers(with_views, table, [target for target in targets if sizes[target.number]])
        rounding.warn_once(fit, live)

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
        live = self._with_views(live)
        with device.needing_memory("apply a version"):
            for batch in self._batches:
                batch.update(live, version, threads)

    def _stored(self, entry: Entry) -> Entry:
        return self.table.tensor(entry.name) or entry

    def _target_for(self, holding: Holding, live: DescribedTensors, shard: LocalShard | None) -> Target:
        """Adds a view if it needs one. Views are numbered on from the live tensors."""
        name, number, boxes, entry, dtype, layer = holding
        region: Region | None = None if shard is None else shard.region
        if boxes is not None:
            tensor = live.tensors[number]
            held = region or whole_region(tuple(tensor.shape), tensor.itemsize)
            view = view_for(boxes, entry.shape, held, tensor.stride())
            self._views.append((number, view))
            number = len(live.tensors) + len(self._views) - 1
            region = None if view.region.is_whole else view.region
        return Target(name, number, entry if layer else self._stored(entry), dtype, region, layer)

    def _with_views(self, live: DescribedTensors) -> DescribedTensors:
        if not self._views:
            return live
        bases = {number: live.tensors[number].detach() for number in {number for number, _ in self._views}}
        tensors = [*live.tensors, *(view.of(bases[number]) for number, view in self._views)]
        described = DescribedTensors(self._view_names, tensors, [self._view_structure])
        self._view_structure = described.structure
        return described


def copy_version(lease: Lease, threads: int) -> LiveTensors:
    """Returns the leased version as new, checked CPU tensors. Tied names share a tensor."""
    assert lease.weights is not None
    table = lease.weights.table
    state = {name: views.empty_for(entry) for name, entry in table.tensors.items()}
    live = DescribedTensors.of(state)
    ModelWriter(live, table, lease.position.version).write(live, lease, threads)
    return state | {alias: state[name] for alias, name in table.ties.items()}


def _batch_writers(live: DescribedTensors, table: Table, targets: list[Target]) -> list[BatchWriter]:
    """Returns writers for all the targets. Those with one placement and one route are written together."""
    routes = routes_of(live).tolist()
    whole: dict[int, list[Target]] = defaultdict(list)
    shards: dict[int, list[Target]] = defaultdict(list)
    converted: dict[int, list[Target]] = defaultdict(list)
    for target in targets:
        if target.is_converted:
            converted[routes[target.number]].append(target)
        elif target.region is not None:
            shards[routes[target.number]].append(target)
        else:
            whole[routes[target.number]].append(target)
    writers = [BatchWriter(WholePlacement(table, alike), route) for route, alike in whole.items()]
    for route, alike in shards.items():
        writers += [BatchWriter(ShardPlacement(table, batch), route) for batch in _within_host_memory(alike)]
    for route, alike in converted.items():
        placements = (ConvertedPlacement(table, batch, live.structure.sizes) for batch in _within_host_memory(alike))
        writers += [BatchWriter(placement, route) for placement in placements]
    return writers


def _within_host_memory(targets: list[Target]) -> list[list[Target]]:
    """Cuts targets into batches, for each of which an update builds only so many bytes on the host."""
    sizes = np.array(list(map(_bytes_built_for, targets)), np.int64)
    return [targets[batch] for batch in cut_into_batches(sizes, _BUILT_BYTES)]


def _bytes_built_for(target: Target) -> int:
    if target.is_converted:
        return replace(target.entry, dtype=target.dtype).size
    return 0 if target.region is None or is_one_run(target.region) else target.region.size
