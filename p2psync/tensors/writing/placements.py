"""Which of a version's bytes a live tensor holds: the whole tensor, one rank's shard, or a rounded copy."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from p2psync.codec.changes import Change
from p2psync.codec.checksum import checksum
from p2psync.codec.dtypes import Array
from p2psync.codec.table import Entry, Table
from p2psync.store.memory.changeset import ChangeSet
from p2psync.tensors.casting.conversion import converted
from p2psync.tensors.sharding.regions import Region, runs_of

PlacedChange = tuple[int, Change]  # with the byte offset in the live tensor from which it counts


class NodeTensor(NamedTuple):
    """One tensor of the node's version, for as long as the lease lasts."""

    table: Table
    entry: Entry
    content: Array  # uint8, read-only, in the node's shared memory
    checksum: int  # what `content` must have

    def is_intact(self) -> bool:
        return checksum(self.content, 0) == self.checksum

    def changed_segments(self, changes: ChangeSet) -> list[int]:
        return changes.within(self.table.spans[self.entry])


class Expected(NamedTuple):
    """The bytes that a live tensor must hold after an update."""

    content: Array  # uint8 on the host; may be a view of the node's memory
    checksum: int
    is_verified: bool  # if not, damage in the node's memory would be in `checksum` too


class TensorPlacement(Protocol):
    """Maps a tensor of the node's, and its changes, onto one live tensor. It writes nothing itself."""

    uses_changes: bool

    def expected(self, source: NodeTensor) -> Expected | None:
        """Returns what the live tensor must hold, or None if the node's copy is found to be damaged."""

    def place(self, source: NodeTensor, changes: ChangeSet, expected: Expected) -> Iterator[PlacedChange]:
        """Yields those of one version's changes that fall in the live tensor."""


class WholePlacement:
    """The live tensor is the node's, bit for bit."""

    uses_changes = True

    def expected(self, source: NodeTensor) -> Expected:
        return Expected(source.content, source.checksum, is_verified=True)

    def place(self, source: NodeTensor, changes: ChangeSet, expected: Expected) -> Iterator[PlacedChange]:
        for index in source.changed_segments(changes):
            yield source.table.segments[index].start, changes.read(index)


class ShardPlacement:
    """The live tensor is one rank's shard, which is written with no help from the other ranks.

    The node's checksum is of the whole tensor, so a shard is compared with its part of the node's copy.
    """

    uses_changes = True

    def __init__(self, region: Region) -> None:
        self._runs = runs_of(region)

    def expected(self, source: NodeTensor) -> Expected:
        content = self._runs.take(source.content)
        return Expected(content, checksum(content, 0), is_verified=False)

    def place(self, source: NodeTensor, changes: ChangeSet, expected: Expected) -> Iterator[PlacedChange]:
        for index in source.changed_segments(changes):
            segment = source.table.segments[index]
            held = self._runs.within(segment.start, segment.start + segment.size)
            if held.start == held.stop:
                continue
            positions, values = changes.read(index)
            if positions is None:
                yield held.start, Change(None, expected.content[held])
                continue
            is_held, offsets = self._runs.in_shard(positions.astype(np.int64) * values.itemsize + segment.start)
            if len(offsets):
                lanes = (offsets - held.start) // values.itemsize
                yield held.start, Change(lanes.astype(np.uint32), values[is_held])


class RoundedPlacement:
    """The live tensor, which is whole or the shard `region`, holds the node's values in the narrower `dtype`.

    The version's changes are to other bits, so each update rounds the node's copy afresh.
    """

    uses_changes = False

    def __init__(self, dtype: str, region: Region | None) -> None:
        self._dtype = dtype
        self._region = region

    def expected(self, source: NodeTensor) -> Expected | None:
        content = converted(source.content, source.entry.dtype, self._dtype)
        if not source.is_intact():
            return None
        if self._region is not None:
            content = runs_of(self._region).take(content)
        return Expected(content, checksum(content, 0), is_verified=True)

    def place(self, source: NodeTensor, changes: ChangeSet, expected: Expected) -> Iterator[PlacedChange]:
        return iter(())
