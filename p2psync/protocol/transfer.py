"""One attempt's patch on its way through this node. Sets of chunks are integers, with a bit for each."""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable

from p2psync.protocol.context import Neighbour
from p2psync.protocol.records import Header, Part, Seal


def bits_of(chunks: range) -> int:
    return ((1 << len(chunks)) - 1) << chunks.start


def part_holding(parts: list[Part], chunk: int) -> Part | None:
    """`parts` are in order, perhaps with gaps."""
    found = bisect_right(parts, chunk, key=lambda part: part.first_chunk)
    return parts[found - 1] if found and chunk in parts[found - 1].chunks else None


class Transfer:
    def __init__(self, header: Header, now: float) -> None:
        self.header = header
        self.seal: Seal | None = None
        self.parts: list[Part] = []
        self.is_own = False  # this node is encoding it
        self.known = 0  # chunks whose hash is signed in a part that is here
        self.have = 0
        self.requested = 0
        self.unannounced = 0
        self.bytes_here = 0
        self.parts_decoded = 0
        self.holders: defaultdict[str, int] = defaultdict(int)
        self.denied: defaultdict[str, int] = defaultdict(int)  # claimed, but answered with NoChunk
        self.failed: defaultdict[str, int] = defaultdict(int)  # late or bad from this peer, so best asked elsewhere
        self.progress_at = self.ask_at = self.missing_since = now

    def add_part(self, part: Part) -> bool:
        """Whether it is new."""
        if self.known >> part.first_chunk & 1:
            return False
        insort(self.parts, part, key=lambda part: part.index)
        self.known |= bits_of(part.chunks)
        return True

    @property
    def leading_parts(self) -> int:
        """How many parts are here before the first gap."""
        return bisect_right(range(len(self.parts)), 0, key=lambda at: self.parts[at].index - at)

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

    def offered_by(self, neighbour: Neighbour) -> int:
        is_logged = self.seal is not None and neighbour.status.has_patch(self.header.position)
        return (self.known if is_logged else self.holders[neighbour.peer]) & ~self.denied[neighbour.peer]

    def has_source(self, neighbours: Iterable[Neighbour]) -> bool:
        return any(self.offered_by(neighbour) & ~self.have for neighbour in neighbours)

    def forget_peer(self, peer: str) -> None:
        for by_peer in (self.holders, self.denied, self.failed):
            by_peer.pop(peer, None)
