"""Pieces that a partial node has fetched on an errand, and keeps only until the neighbour that asked has them."""

import threading

from p2psync.bounded import BoundedDict
from p2psync.codec import dense
from p2psync.codec.manifest import hash_segment
from p2psync.errors import FormatError
from p2psync.protocol.limits import MAX_ERRANDS
from p2psync.protocol.messages import Chunk, Piece, SegmentData
from p2psync.protocol.parts import part_holding
from p2psync.protocol.records import Part, hash_chunk
from p2psync.store.store import Store
from p2psync.swarm.events import Outcome


class CarriedPieces:
    """Checks each piece against the signed hashes, so that a carrier never passes on what would get it banned.

    `Uploads` owns it, and looks here before it reads the store. Any thread may call it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pieces = BoundedDict[Piece, Chunk | SegmentData](2 * MAX_ERRANDS)
        self._is_idle = True
        self._changing = threading.Lock()

    def find(self, key: bytes, index: int) -> Chunk | SegmentData | None:
        piece = self._pieces.get((key, index))
        tip = self._store.tip
        is_stale = isinstance(piece, SegmentData) and (tip is None or piece.position < tip.seal.header.parent)
        return None if is_stale else piece

    def add(self, piece: Chunk | SegmentData, part: Part | None) -> Outcome:
        """`part` is that of a chunk whose patch is still in transit."""
        outcome = self._check_chunk(piece, part) if isinstance(piece, Chunk) else self._check_segment(piece)
        if outcome is Outcome.DONE:
            with self._changing:
                self._is_idle = False
                self._pieces.pop((piece.key, piece.index), None)
                self._pieces[piece.key, piece.index] = piece
        return outcome

    def expire(self) -> None:
        """Drop all the pieces if none has come since the last call."""
        with self._changing:
            if self._is_idle:
                self._pieces.clear()
            self._is_idle = True

    def _check_chunk(self, chunk: Chunk, part: Part | None) -> Outcome:
        if part is None and (patch := self._store.log.find(chunk.attempt)) is not None:
            part = part_holding(patch.parts, chunk.index)
        if part is None:
            return Outcome.RETRY
        return Outcome.DONE if hash_chunk(chunk.data) == part.digest_of(chunk.index) else Outcome.BAD

    def _check_segment(self, segment: SegmentData) -> Outcome:
        """Only the tip's hashes are at hand, so a segment of another version must be asked for again."""
        tip = self._store.tip
        if tip is None or (tip.seal.position, tip.weights.table.digest) != (segment.position, segment.table):
            return Outcome.RETRY
        try:
            content = dense.decode(segment.payload, tip.weights.table.segments[segment.index].size)
        except FormatError:
            return Outcome.BAD
        if hash_segment(content) == tip.weights.hashes[segment.index]:
            return Outcome.DONE
        return Outcome.BAD if self._store.tip is tip else Outcome.RETRY  # a commit replaces the hashes
