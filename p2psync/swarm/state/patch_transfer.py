"""The progress of one patch that this node is downloading or publishing."""

from bisect import insort
from collections import defaultdict

from p2psync.bounded import BoundedDict
from p2psync.codec.segment_set import SegmentSet
from p2psync.protocol.records import Header, IndexedHeader, IndexedPart, Part, PartKind, Seal
from p2psync.swarm.state.pieces import Pieces

_SHARES_REMEMBERED = 64


def bits_of(chunks: range) -> int:
    """The bit set of these chunks."""
    return ((1 << len(chunks)) - 1) << chunks.start


class PatchTransfer(Pieces):
    """The parts, seal and chunks that this node has of one attempt at a version.

    `ChunkExchange` keeps one for each attempt, from its first record until the patch is logged or dropped.
    """

    def __init__(self, header: Header, now: float) -> None:
        super().__init__(header.attempt)
        self.header = header
        self.table = header.table if isinstance(header, IndexedHeader) else None  # its digest, in an indexed patch
        self.seal: Seal | None = None
        self.parts_in_all: int | None = None  # if a seal that is not announced yet has said so
        self.parts: list[Part] = []  # in order, perhaps with gaps
        self.leading_parts = 0  # how many are here before the first gap
        self.is_own = False  # this node is encoding it
        self.only_copies = 0  # the chunks that the trainer has promised to this node alone
        self.bytes_here = 0
        self.parts_decoded = 0
        self.progress_at = now  # when a part or a chunk last arrived
        self.ask_at = now  # when to ask the neighbours again, if nothing arrives
        self.missing_since = now  # since when a known chunk has been missing, for `Throughput`
        self.common = 0  # the chunks that hold no frames, which every node needs
        self.early_claims: defaultdict[str, int] = defaultdict(int)  # by partial neighbours, of unknown parts
        self.is_selected = True  # it is known which frames this node wants
        self._selection: SegmentSet | None = None
        self._frame_parts: list[IndexedPart] = []  # in the order of their arrival
        self._chunks_for = BoundedDict[SegmentSet, tuple[int, int]](
            _SHARES_REMEMBERED
        )  # and how many parts that counts

    def add_part(self, part: Part) -> bool:
        """Add a part, and return whether it is new."""
        if self.known >> part.first_chunk & 1:
            return False
        insort(self.parts, part, key=lambda part: part.index)
        self.known |= bits_of(part.chunks)
        self.piece_bytes = part.chunk_bytes
        while self.leading_parts < len(self.parts) and self.parts[self.leading_parts].index == self.leading_parts:
            self.leading_parts += 1
        if isinstance(part, IndexedPart):
            self.piece_bytes = part.length // len(part.chunks)
            if part.kind is PartKind.FRAMES:
                self._frame_parts.append(part)
            else:
                self.common |= bits_of(part.chunks)
            self._mark_unwanted()
        return True

    def select(self, segments: SegmentSet | None) -> None:
        """Want only the frames of these segments from now on, or with None all."""
        self._selection = segments
        self._mark_unwanted()

    def chunks_for(self, segments: SegmentSet) -> int:
        """The known chunks of an indexed patch that a node with this share needs."""
        chunks, counted = self._chunks_for.get(segments, (0, 0))
        for part in self._frame_parts[counted:]:
            own = (segments.meets(*part.span_of(chunk)) << at for at, chunk in enumerate(part.chunks))
            chunks |= sum(own) << part.first_chunk
        self._chunks_for[segments] = chunks, len(self._frame_parts)
        return chunks | self.common

    def _mark_unwanted(self) -> None:
        self.unwanted = 0 if self._selection is None else self.known & ~self.chunks_for(self._selection)

    @property
    def lacks_parts(self) -> bool:
        """Whether a part is known to exist and is not here."""
        return self.leading_parts < ((self.parts_in_all or len(self.parts)) if self.seal is None else self.seal.parts)

    @property
    def is_complete(self) -> bool:
        return self.seal is not None and self.is_selected and not self.needed and not self.lacks_parts

    @property
    def expected_bytes(self) -> int:
        """The size of what it wants of the patch. It grows with each part until the seal comes."""
        if self.unwanted:
            return self.bytes_here + self.lacking * self.piece_bytes
        if self.seal is None:
            return sum(part.length for part in self.parts)
        return self.seal.patch_bytes
