"""A client's hold on the node's weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.segment_set import SegmentSet
from p2psync.codec.table import Entry, Table
from p2psync.ipc.connection import NodeConnection
from p2psync.protocol.records import Position
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.weights import MappedWeights


class Checksums(Mapping[Entry, int]):
    """The checksum of each of a table's entries. A lease has them in one array, so that none costs time until used."""

    def __init__(self, table: Table, in_order: Array) -> None:
        self._table = table
        self.in_order = in_order  # uint64, in the order of the table's entries

    @classmethod
    def decode(cls, table: Table, encoded: bytes) -> "Checksums":
        return cls(table, np.frombuffer(encoded, np.uint64))

    def replacing(self, changed: Mapping[Entry, int]) -> "Checksums":
        """Returns a copy in which some entries have other checksums."""
        in_order = self.in_order.copy()
        for entry, checksum in changed.items():
            in_order[self._table.numbers[entry]] = checksum
        return Checksums(self._table, in_order)

    def __getitem__(self, entry: Entry) -> int:
        return int(self.in_order[self._table.numbers[entry]])

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._table.entries)

    def __len__(self) -> int:
        return len(self.in_order)


@dataclass(frozen=True)
class Lease:
    """The node's weights, which stay as they are until the lease ends.

    `Session.lease` makes one. Its memory and changes must not be read after that block.
    """

    connection: NodeConnection  # the lease lasts while this is open
    position: Position
    root: bytes
    weights: MappedWeights | None  # read-only; None for a publisher whose node has no version yet
    checksums: Checksums
    changes: list[ChangeSet] | None  # from the root that the client holds, if the node still keeps them
    present: SegmentSet = field(default_factory=SegmentSet)  # the segments that an owner has
