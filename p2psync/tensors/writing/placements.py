"""Which of a version's bytes some live tensors hold: whole tensors, one rank's shards, or converted copies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from p2psync.codec import bulk
from p2psync.codec.checksum import checksum
from p2psync.codec.dtypes import Array
from p2psync.codec.pool import ordered_map
from p2psync.codec.rows import ChangeRows, address_of, copies_of
from p2psync.codec.runs import indices_in_runs, starts_of
from p2psync.codec.table import Entry, Table
from p2psync.ipc.lease import Checksums
from p2psync.store.memory.weights import MappedWeights
from p2psync.tensors.casting.conversion import converted
from p2psync.tensors.errors import BadCopyError
from p2psync.tensors.quantising.dequantising import dequantised
from p2psync.tensors.quantising.formats import QuantisedLayer
from p2psync.tensors.sharding.regions import Region, runs_of
from p2psync.tensors.writing.extents import Extents


class NodeVersion(NamedTuple):
    """The node's version, for as long as the lease lasts."""

    weights: MappedWeights
    checksums: Checksums
    steps: list[ChangeRows] | None  # for each version since the model's last, a row for each segment; None if unknown


class Target(NamedTuple):
    """One live tensor that is not empty, and what it holds of the version."""

    name: str
    number: int  # in the `DescribedTensors`
    entry: Entry  # the version's
    dtype: str  # the live tensor's
    region: Region | None  # None if it is whole
    layer: QuantisedLayer | None = None  # if `entry` is not stored, and stands for this layer's weights

    @property
    def is_converted(self) -> bool:
        return self.layer is not None or self.dtype != self.entry.dtype

    @property
    def sources(self) -> list[Entry]:
        """The version's tensors that it follows from."""
        return [self.entry] if self.layer is None else [self.layer.values, self.layer.scales]


@dataclass
class Update:
    """What a placement's live tensors must come to hold, and the changes that should take them there."""

    copies: ChangeRows  # for each extent, a change that replaces all of it
    checksums: Array  # uint64, for each tensor: the sum of its extents' checksums
    steps: list[ChangeRows] | None  # each has a row for each extent; None if the tensors must be copied
    memory: list[Array] = field(default_factory=list)  # what the rows point into, other than the node's memory


class TensorPlacement(Protocol):
    """Maps a version, and its changes, onto some live tensors. It writes nothing, and holds no tensor."""

    targets: Sequence[Target]
    extents: Extents  # of all the targets, in their order

    def update_for(self, version: NodeVersion, threads: int) -> Update:
        """Raises `BadCopyError` if the node's copy is found to be damaged."""

    def check_copied(self, version: NodeVersion, copied: Array, threads: int) -> None:
        """Raises `BadCopyError` for damage that the update's checksums miss. `copied` has indices into `targets`."""


class WholePlacement:
    """The live tensors are the node's, bit for bit."""

    def __init__(self, table: Table, targets: Sequence[Target]) -> None:
        self.targets = targets
        self._entries = entry_numbers(table, targets)
        self._segments = segments_of(table, self._entries)
        sizes = np.array([target.entry.size for target in targets], np.int64)
        self.extents = Extents.of_whole(live_numbers(targets), sizes)

    def update_for(self, version: NodeVersion, threads: int) -> Update:
        copies = copies_of(version.weights.rows).take(self._segments, 0)
        steps = None if version.steps is None else [step.take(self._segments, 0) for step in version.steps]
        return Update(copies, version.checksums.in_order[self._entries], steps)

    def check_copied(self, version: NodeVersion, copied: Array, threads: int) -> None:
        """Does nothing, since the checksums were the node's own."""


class ConvertedPlacement:
    """The live tensors, which are whole or shards, hold the node's values in another dtype, or dequantised.

    The version's changes are to other bits, so each update converts the node's copy afresh, and a tensor is copied if
    it differs from that.
    """

    def __init__(self, table: Table, targets: Sequence[Target], live_sizes: Array) -> None:
        """`live_sizes` has the bytes of each live tensor, by its number."""
        self.targets = targets
        self._sources = [target._replace(entry=entry) for target in targets for entry in target.sources]
        self._entries = entry_numbers(table, self._sources)
        numbers = live_numbers(targets)
        self.extents = Extents.of_whole(numbers, live_sizes[numbers])
        self._extent_counts = np.diff(self.extents.firsts(), append=len(self.extents.sizes))

    def update_for(self, version: NodeVersion, threads: int) -> Update:
        contents = list(ordered_map(partial(_converted, version.weights), self.targets, threads))
        check_intact(version, self._sources, self._entries, threads)
        addresses = np.array(list(map(address_of, contents)), np.int64)
        rows = self.extents.rows_at(addresses.repeat(self._extent_counts) + self.extents.starts)
        checksums = np.array([checksum(content, 0) for content in contents], np.uint64)
        return Update(copies_of(rows), checksums, [], contents)

    def check_copied(self, version: NodeVersion, copied: Array, threads: int) -> None:
        """Does nothing, since the node's copy was checked as it was converted."""


def _converted(weights: MappedWeights, target: Target) -> Array:
    if target.layer is None:
        content = converted(weights.read_whole(target.entry), target.entry.dtype, target.dtype)
    else:
        content = dequantised(target.layer, weights.read_whole, target.dtype)
    return content if target.region is None else runs_of(target.region).take(content)


def live_numbers(targets: Sequence[Target]) -> Array:
    return np.array([target.number for target in targets], np.int64)


def entry_numbers(table: Table, targets: Sequence[Target]) -> Array:
    return np.array([table.numbers[target.entry] for target in targets], np.int64)


def segment_counts(table: Table, entries: Array) -> Array:
    counts: Array = table.first_segments[entries + 1] - table.first_segments[entries]
    return counts


def segments_of(table: Table, entries: Array) -> Array:
    """Returns the indices of all the segments of the entries with these numbers."""
    counts = segment_counts(table, entries)
    segments: Array = table.first_segments[entries].repeat(counts) + indices_in_runs(counts)
    return segments


def check_intact(version: NodeVersion, targets: Sequence[Target], entries: Array, threads: int) -> None:
    """Raises `BadCopyError` unless the node's copy of each target, whose entry has this number, has its checksum."""
    table = version.weights.table
    sums = bulk.write_rows(version.weights.rows[segments_of(table, entries)], [], threads, with_checksums=True)
    found = np.add.reduceat(sums, starts_of(segment_counts(table, entries)))
    is_damaged = found != version.checksums.in_order[entries]
    if is_damaged.any():
        raise BadCopyError(targets[is_damaged.argmax()].name)
