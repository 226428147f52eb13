"""Mapping a version, and its changes, onto one rank's shards."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from p2psync.codec import bulk
from p2psync.codec.changes import POSITION_BYTES
from p2psync.codec.dtypes import LANE_TYPES, Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.pool import for_each
from p2psync.codec.rows import (
    ADDRESS,
    COUNT,
    POSITIONS,
    SIZE,
    VALUES,
    WIDTH,
    ChangeRows,
    address_of,
    copies_of,
    cut_into_batches,
)
from p2psync.codec.runs import starts_of
from p2psync.codec.table import Table
from p2psync.tensors.sharding.regions import Region, runs_of
from p2psync.tensors.writing import gathering
from p2psync.tensors.writing.extents import Extents
from p2psync.tensors.writing.placements import NodeVersion, Target, Update, check_intact, entry_numbers, live_numbers

_SCATTERED = -1
_SCRATCH_PER_CHANGE = 32  # in bytes, of the arrays that find one lane in a shard


class _HeldParts(NamedTuple):
    """What a region holds of its tensor's segments. The arrays have an element for each of which it holds something."""

    segments: Array  # counted from the tensor's first
    starts: Array  # in bytes, within the shard
    sizes: Array
    run_start: int  # where the shard lies in the tensor if it is one run of bytes, and otherwise `_SCATTERED`


class ShardPlacement:
    """The live tensors are one rank's shards, which are written with no help from the other ranks.

    An extent is what a shard holds of one segment. The node's checksums are of whole tensors, so a shard is compared
    with its part of the node's copy.
    """

    def __init__(self, table: Table, targets: Sequence[Target]) -> None:
        self.targets = targets
        self._entries = entry_numbers(table, targets)
        regions = [target.region for target in targets if target.region is not None]
        parts = list(map(_held_parts, regions))
        self._counts = np.array([len(each.segments) for each in parts], np.int64)
        self._run_starts = np.array([each.run_start for each in parts], np.int64)
        within_tensor = np.concatenate([each.segments for each in parts])
        starts = np.concatenate([each.starts for each in parts])
        sizes = np.concatenate([each.sizes for each in parts])
        self.extents = Extents(live_numbers(targets).repeat(self._counts), starts, sizes, within_tensor * SEGMENT_BYTES)
        self._first_segments = table.first_segments[self._entries]
        self._segments = self._first_segments.repeat(self._counts) + within_tensor
        self._segment_sizes = table.rows[self._segments, SIZE]
        # Shards with one region are mapped together, since a model's layers repeat a few shapes.
        numbers: dict[Region, int] = {}
        self._target_regions = np.array([numbers.setdefault(region, len(numbers)) for region in regions], np.int64)
        self._extent_regions = self._target_regions.repeat(self._counts)
        self._runs = list(map(runs_of, numbers))

    def update_for(self, version: NodeVersion, threads: int) -> Update:
        memory: list[Array] = []
        addresses = version.weights.rows[self._first_segments, ADDRESS] + self._run_starts

        def copy_out(index: int) -> None:
            whole = version.weights.read_whole(self.targets[index].entry)
            shard = self._runs[self._target_regions[index]].take(whole)
            memory.append(shard)
            addresses[index] = address_of(shard)

        for_each(copy_out, np.flatnonzero(self._run_starts == _SCATTERED).tolist(), threads)
        rows = self.extents.rows_at(addresses.repeat(self._counts) + self.extents.starts)
        sums = bulk.write_rows(rows, [], threads, with_checksums=True)
        update = Update(copies_of(rows), np.add.reduceat(sums, starts_of(self._counts)), None, memory)
        if version.steps is not None:
            update.steps = [self._placed(step, update, threads) for step in version.steps]
        return update

    def check_copied(self, version: NodeVersion, copied: Array, threads: int) -> None:
        """Damage in the node's memory would be in both a copied shard and the checksum that it was compared with."""
        check_intact(version, [self.targets[index] for index in copied.tolist()], self._entries[copied], threads)

    def _placed(self, step: ChangeRows, update: Update, threads: int) -> ChangeRows:
        """Returns one version's changes to the extents. Those to a segment that is held whole need no work."""
        changes: ChangeRows = step[self._segments]
        gathering.check_shapes(changes, self._segment_sizes)
        is_cut = (self.extents.sizes < self._segment_sizes) & (changes[:, COUNT] > 0)
        is_dense = is_cut & (changes[:, WIDTH] == 0)
        changes[is_dense] = update.copies[is_dense]
        sparse = np.flatnonzero(is_cut & ~is_dense)
        kinds = self._extent_regions[sparse] * (max(LANE_TYPES) + 1) + changes[sparse, WIDTH]
        batches = []
        for kind in np.unique(kinds):
            alike = sparse[kinds == kind]
            batches += [alike[batch] for batch in cut_into_batches(changes[alike, COUNT] * _SCRATCH_PER_CHANGE)]
        for_each(partial(self._keep_held_lanes, changes, update.memory), batches, threads)
        return changes

    def _keep_held_lanes(self, changes: ChangeRows, memory: list[Array], chosen: Array) -> None:
        """Replaces some sparse changes to segments, of one region and one width, with those to their extents."""
        width = int(changes[chosen[0], WIDTH])
        counts = changes[chosen, COUNT]
        lanes = np.empty(counts.sum(), np.int64)
        values = np.empty(len(lanes), LANE_TYPES[width])
        segment_starts = self.extents.key_starts[chosen]
        gathering.gather(changes[chosen], segment_starts, self._segment_sizes[chosen], lanes, values.view(np.uint8))
        is_held, offsets = self._runs[self._extent_regions[chosen[0]]].in_shard(lanes * width)
        held_counts = np.add.reduceat(is_held, starts_of(counts), dtype=np.int64)
        offsets -= self.extents.starts[chosen].repeat(held_counts)
        positions = (offsets // width).astype(np.uint32)
        values = values[is_held]
        memory += [positions, values]
        changes[chosen, POSITIONS] = address_of(positions) + POSITION_BYTES * starts_of(held_counts)
        changes[chosen, VALUES] = address_of(values) + width * starts_of(held_counts)
        changes[chosen, COUNT] = held_counts


def is_one_run(region: Region) -> bool:
    """Whether a shard can be read where it lies in the node's memory, as those of FSDP2 can."""
    return _held_parts(region).run_start != _SCATTERED


@lru_cache(1024)
def _held_parts(region: Region) -> _HeldParts:
    runs = runs_of(region)
    first, last = runs.in_tensor(np.array([0, region.size - 1])).tolist()
    segments = np.arange(first // SEGMENT_BYTES, last // SEGMENT_BYTES + 1)
    held = [runs.within(start, start + SEGMENT_BYTES) for start in (segments * SEGMENT_BYTES).tolist()]
    starts = np.array([each.start for each in held], np.int64)
    sizes = np.array([each.stop - each.start for each in held], np.int64)
    run_start = first if last - first == region.size - 1 else _SCATTERED
    return _HeldParts(segments[sizes > 0], starts[sizes > 0], sizes[sizes > 0], run_start)
