"""One attempt's patch on its way through this node."""

from bisect import insort

from p2psync.protocol.records import Header, Part, Seal
from p2psync.swarm.state.pieces import Pieces


def bits_of(chunks: range) -> int:
    return ((1 << len(chunks)) - 1) << chunks.start


class PatchTransfer(Pieces):
    def __init__(self, header: Header, now: float) -> None:
        super().__init__(header.attempt)
        self.header = header
        self.seal: Seal | None = None
        self.parts: list[Part] = []
        self.leading_parts = 0  # how many are here before the first gap
        self.is_own = False  # this node is encoding it
        self.bytes_here = 0
        self.parts_decoded = 0
        self.progress_at = now
        self.ask_at = now
        self.missing_since = now

    def add_part(self, part: Part) -> bool:
        """Whether it is new."""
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
        """Grows with each part until the seal comes."""
        return sum(part.length for part in self.parts) if self.seal is None else self.seal.patch_bytes
