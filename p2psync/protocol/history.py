"""The seals that lie ahead of this node, and the line that they form from its tip."""

from p2psync.protocol.records import NOTHING, Header, Position, Seal

MAX_SEALS = 4096


def follows(header: Header, tip: Seal | None) -> bool:
    """Whether this attempt's patch applies to the weights of `tip`, and leads past them."""
    if tip is None:
        return header.parent == NOTHING
    is_child = (header.parent, header.parent_root) == (tip.position, tip.root)
    return header.position > tip.position and (is_child or header.parent == NOTHING)


class History:
    def __init__(self) -> None:
        self.head: Seal | None = None
        self.seals: dict[Position, Seal] = {}
        self._children: dict[Position, list[Seal]] = {}

    @property
    def head_position(self) -> Position:
        return NOTHING if self.head is None else self.head.position

    def add(self, seal: Seal, tip: Position) -> bool:
        """Whether it is news. A seal at or before the tip never is, so a replay cannot move a node back."""
        if seal.position > self.head_position:
            self.head = seal
        if seal.position <= tip or seal.position in self.seals:
            return False
        self.seals[seal.position] = seal
        self._children.setdefault(seal.header.parent, []).append(seal)
        if len(self.seals) > MAX_SEALS:
            self._remove(max(self.seals))  # the farthest is needed last, and can be asked for again
        return True

    def forget_through(self, tip: Position) -> None:
        for position in [position for position in self.seals if position <= tip]:
            self._remove(position)

    def line_from(self, tip: Seal | None, most: int) -> list[Seal]:
        """The next patches to apply, in order."""
        line: list[Seal] = []
        while len(line) < most:
            candidates = self._children.get(NOTHING, []) + ([] if tip is None else self._children.get(tip.position, []))
            usable = [seal for seal in candidates if follows(seal.header, tip)]
            if not usable:
                break
            tip = max(usable, key=lambda seal: seal.position)
            line.append(tip)
        return line

    def _remove(self, position: Position) -> None:
        seal = self.seals.pop(position)
        self._children[seal.header.parent].remove(seal)
        if not self._children[seal.header.parent]:
            del self._children[seal.header.parent]
