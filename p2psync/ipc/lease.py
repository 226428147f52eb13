"""A client's hold on the node's weights."""

from dataclasses import dataclass

from p2psync.codec.table import Entry
from p2psync.ipc.connection import NodeConnection
from p2psync.protocol.records import Position
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.weights import MappedWeights


@dataclass(frozen=True)
class Lease:
    """The node's weights, which stay as they are until the lease ends."""

    connection: NodeConnection
    position: Position
    root: bytes
    weights: MappedWeights | None  # only a publisher's may be None
    checksums: dict[Entry, int]
    changes: list[ChangeSet] | None
