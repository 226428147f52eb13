"""A rank's shard of a tensor as a piece to capture, and the batches in which pieces are captured."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from p2psync.codec.table import Entry
from p2psync.tensors.capture import AnyPiece, Piece
from p2psync.tensors.regions import Region


class ShardPiece(NamedTuple):
    entry: Entry  # of the whole tensor
    region: Region
    load: Callable[[], Piece]  # the shard's own bytes


Batch = Iterable[AnyPiece | ShardPiece]
Batches = Callable[[bytes | None], Iterator[Batch]]  # takes the version's config.json, which decides what is cast
