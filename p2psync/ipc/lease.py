"""A client's hold on the node's weights."""

from dataclasses import dataclass

from p2psync.codec.table import Entry
from p2psync.ipc.connection import NodeConnection
from p2psync.protocol.records import Position
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.weights import MappedWeights


@dataclass(frozen=True)
class Lease:
    """The node's weights, which stay as they are until the lease ends.

    `Session.lease` makes one. Its memory and changes must not be read after that block.
    """

    connection: NodeConnection  # the lease lasts while this is open
    position: Position
    root: bytes
    weights: MappedWeights | None  # read-only; None for a publisher whose node has no version yet
    checksums: dict[Entry, int]
    changes: list[ChangeSet] | None  # from the root that the client holds, if the node still keeps them
