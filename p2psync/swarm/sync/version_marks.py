"""Whether another node's version is this node's own: across a fork, one position names two sets of weights."""

from collections.abc import Iterable

from p2psync.bounded import BoundedDict
from p2psync.protocol.records import NOTHING, Position, Seal
from p2psync.swarm.sync.publisher_term import PublisherTerm
from p2psync.swarm.sync.seal_history import SealHistory

MAX_MARKS = 4096


class VersionMarks:
    """Remembers the mark of each version that this node has held or sealed, for longer than its log does.

    `Swarm` feeds it. `Reporter` takes the marks for its own reports from it, and judges those of others by it.
    """

    def __init__(self, history: SealHistory, term: PublisherTerm | None) -> None:
        self._term = term  # at a trainer
        self._history = history
        self._marks = BoundedDict[Position, bytes](MAX_MARKS, on_evict=self._forget)
        self._forgotten = NOTHING  # marks up to here have been evicted

    def add(self, seals: Iterable[Seal]) -> None:
        """Remembers their marks. The first at a position stays, since an engine may still serve that branch."""
        new = [seal for seal in seals if seal.position > self._forgotten and seal.position not in self._marks]
        for seal in new:
            self._marks.setdefault(seal.position, seal.mark)

    def _forget(self, position: Position, _: bytes) -> None:
        self._forgotten = max(self._forgotten, position)

    def mark_at(self, position: Position) -> bytes:
        """Empty if it is not known."""
        return self._marks.get(position, b"")

    def includes(self, position: Position, mark: bytes, is_forked: bool) -> bool:
        """Whether another node's version counts. `mark` may be empty, and `is_forked` says that it knows of a fork."""
        history = self._history
        if position == NOTHING or history.is_superseded(position):
            return False
        # Of an earlier term, what counts is the line that the new trainer built on, whatever this node held then.
        ancestor = history.at(position) if position.term < history.term else None
        own = self.mark_at(position) if ancestor is None else ancestor.mark
        if own and mark:
            return own == mark
        if is_forked or position.term in history.forked_terms:
            return False  # it may be of either branch
        if own or self._term is None:
            return True
        return position <= max(self._term.inherited, self._forgotten)  # or this trainer would have sealed it
