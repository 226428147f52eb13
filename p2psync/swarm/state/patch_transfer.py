"""The progress of one patch that this node is downloading or publishing."""

from bisect import insort

from p2psync.protocol.records import Header, Part, Seal
from p2psync.swarm.state.pieces import Pieces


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
        self.seal: Seal | None = None
        self.parts: list[Part] = []  # in order, perhaps with gaps
        self.leading_parts = 0  # how many are here before the first gap
        self.is_own = False  # this node is encoding it
        self.only_copies = 0  # the chunks that the trainer has promised to this node alone
        self.bytes_here = 0
        self.parts_decoded = 0
        self.progress_at = now  # when a part or a chunk last arrived
        self.ask_at = now  # when to ask the neighbours again, if nothing arrives
        self.missing_since = now  # since when a known chunk has been missing, for `Throughput`

    def add_part(self, part: Part) -> bool:
        """Add a part, and return whether it is new."""
        if self.known >> part.first_chunk & 1:
            return False
        insort(self.parts, part, key=lambda part: part.index)
        self.known |= bits_of(part.chunks)
        self.piece_bytes = part.chunk_bytes
        while self.leading_parts < len(self.parts) and self.parts[self.leading_parts].index == self.leading_parts:
            self.leading_parts += 1
        return True

    @property
    def lacks_parts(self) -> bool:
        """Whether a part is known to exist and is not here."""
        return self.leading_parts < (len(self.parts) if self.seal is None else self.seal.parts)

    @property
    def is_complete(self) -> bool:
        return self.seal is not None and self.have == self.known and not self.lacks_parts

    @property
    def expected_bytes(self) -> int:
        """The size of the patch. It grows with each part until the seal comes."""
        if self.seal is None:
            return sum(part.length for part in self.parts)
        return self.seal.patch_bytes
