"""The seals that this node knows: which of them count, whether they fork, and the line that they form from its tip."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from itertools import pairwise

from p2psync.protocol.records import NOTHING, Position, Seal, Term, follows

MAX_SEALS = 4096  # ahead of the tip


def conflict(earlier: Seal, later: Seal) -> bool:
    """Whether no single trainer could have sealed both. One that lost its weights starts again from nothing."""
    if earlier.position.term != later.position.term or earlier.raw == later.raw:
        return False
    parent = later.header.parent
    if parent == earlier.position:
        return later.parent_digest != earlier.digest
    return earlier.position == later.position or NOTHING < parent < earlier.position


class SealHistory:
    """Keeps the seals from the store's log to the head, and judges them.

    Once a later term has begun, a seal of an earlier one counts only as an ancestor of the later term's. Two seals of
    the head's term that conflict are a fork, until a later term begins. `SealExchange` adds to it, `Swarm` tells it of
    each new tip, and the other parts only read it.
    """

    def __init__(self, keeps_newest: bool = False) -> None:
        """`keeps_newest` is for a node whose tip never moves, and which only needs seals to tell forks."""
        self._keeps_newest = keeps_newest
        self.head: Seal | None = None
        self.fork: tuple[Seal, Seal] | None = None  # in the head's term
        self.forked_terms: set[Term] = set()  # with those whose fork a takeover has ended
        self.seals: dict[Position, Seal] = {}  # ahead of the tip
        self._behind: dict[Position, Seal] = {}  # the tip, and the log that leads to it
        self._order: list[Position] = []  # of both
        self._tip = NOTHING
        self._children: dict[Position, list[Seal]] = {}
        self._ancestors: dict[Position, bytes] = {}  # digests, in earlier terms
        self._revoked: Seal | None = None  # the latest of this node's own versions that was found to be so

    @property
    def head_position(self) -> Position:
        return NOTHING if self.head is None else self.head.position

    @property
    def term(self) -> Term:
        return self.head_position.term

    @property
    def evidence(self) -> tuple[Seal, ...]:
        """What a restart must not forget: that this term has begun or has forked, and which weights are revoked."""
        of_term: tuple[Seal, ...] = ()
        if self.fork is not None:
            of_term = self.fork
        elif self.head is not None and self.term != NOTHING.term:
            of_term = (self.head,)
        return of_term if self._revoked is None else (*of_term, self._revoked)

    def recall(self, evidence: Sequence[Seal]) -> None:
        """Takes in an earlier run's `evidence`. A seal in it of an older generation than the rest is revoked."""
        self.add(evidence)
        older = (seal for seal in evidence if seal.position.generation < self.head_position.generation)
        self._revoked = next(older, None)

    def at(self, position: Position) -> Seal | None:
        return self.seals.get(position) or self._behind.get(position)

    def counts(self, seal: Seal) -> bool:
        """Whether it is of the head's term or a later one, or is an ancestor of the head."""
        return seal.position.term >= self.term or self._ancestors.get(seal.position) == seal.digest

    def is_superseded(self, position: Position) -> bool:
        """Whether it is of an earlier term, and not known to be an ancestor of the head."""
        seal = self.at(position)
        return position != NOTHING and position.term < self.term and not (seal is not None and self.counts(seal))

    def is_revoked(self, seal: Seal) -> bool:
        """Whether its key has been replaced, and the new key's line is known to pass it by.

        A version that is merely behind is also superseded, until the seals that lead on from it arrive.
        """
        if seal.position.generation >= self.head_position.generation or self.counts(seal):
            return False
        if self._revoked is not None and seal.raw == self._revoked.raw:
            return True
        starts_afresh = any(child.position > seal.position for child in self._children.get(NOTHING, []))
        return starts_afresh or any(ancestor <= seal.position for ancestor in self._ancestors)

    def note_if_revoked(self, tip: Seal) -> bool:
        """Keeps a revoked tip for the `evidence`, since a restart forgets the proof. Returns whether that is news."""
        if (self._revoked is not None and tip.raw == self._revoked.raw) or not self.is_revoked(tip):
            return False
        self._revoked = tip
        return True

    def add(self, seals: Iterable[Seal]) -> list[Seal]:
        """Adds seals, and returns the new ones. None at or before the tip is new, so no replay moves a node back."""
        newest_first = sorted(seals, key=lambda seal: seal.position, reverse=True)  # each vouches for its parent
        news = [seal for seal in newest_first if self._add(seal)]
        for later, earlier in pairwise(newest_first):
            self._check_for_fork(earlier, later)
        return news

    def move_to(self, tip: Seal, log: Iterable[Seal]) -> None:
        """Takes note of the store's new tip and log. The tip must have been through `add`."""
        for position in [position for position in self.seals if position <= tip.position]:
            self._remove(position)
        self._tip = tip.position
        self._behind = {seal.position: seal for seal in (*log, tip)}
        self._order = sorted({*self._behind, *self.seals})
        for seal in reversed(self._behind.values()):
            if seal.header.parent.term < self.term and self.counts(seal):
                self._vouch_for_ancestors(seal)

    def line_from(self, tip: Seal | None, most: int) -> list[Seal]:
        """Lists the next patches to apply, in order."""
        line: list[Seal] = []
        while len(line) < most:
            candidates = self._children.get(NOTHING, []) + ([] if tip is None else self._children.get(tip.position, []))
            usable = [seal for seal in candidates if follows(seal.header, tip)]
            if not usable:
                break
            tip = max(usable, key=lambda seal: seal.position)
            line.append(tip)
        return line

    def is_dead_end(self, tip: Seal) -> bool:
        """Whether the line to the head passes this version by, so that no patch will ever follow it."""
        at = bisect_left(self._order, tip.position._replace(version=tip.position.version + 1))
        following = self.at(self._order[at]) if at < len(self._order) else None
        return following is not None and following.header.parent <= tip.position and not follows(following.header, tip)

    def _add(self, seal: Seal) -> bool:
        position = seal.position
        if not self.counts(seal):
            return False
        if position.term > self.term:
            self._begin_term(seal)
        elif position > self.head_position:
            self.head = seal
        self._vouch_for_ancestors(seal)
        known = self.at(position)
        at = bisect_left(self._order, position)
        if known is not None:
            self._check_for_fork(known, seal)
            return False
        for other in filter(None, map(self.at, self._order[max(at - 1, 0) : at + 1])):
            self._check_for_fork(*sorted([other, seal], key=lambda it: it.position))
        if position <= self._tip:
            return False
        self.seals[position] = seal
        insort(self._order, position)
        self._children.setdefault(seal.header.parent, []).append(seal)
        if len(self.seals) > MAX_SEALS:
            # Elsewhere the farthest is needed last, and can be asked for again.
            self._remove(self._order[0 if self._keeps_newest else -1])
        return True

    def _begin_term(self, seal: Seal) -> None:
        self.head = seal
        self.fork = None
        self._ancestors = {}
        self._vouch_for_ancestors(seal)
        for position in [position for position, other in self.seals.items() if not self.counts(other)]:
            self._remove(position)

    def _vouch_for_ancestors(self, child: Seal) -> None:
        """Records the ancestors of a seal that counts, as far as they are known and of earlier terms."""
        seal: Seal | None = child
        while seal is not None:
            parent = seal.header.parent
            if parent == NOTHING or parent.term >= self.term:
                return
            if self._ancestors.get(parent) == seal.parent_digest and seal is not child:
                return
            self._ancestors[parent] = seal.parent_digest
            known = self.at(parent)
            seal = known if known is not None and known.digest == seal.parent_digest else None

    def _check_for_fork(self, earlier: Seal, later: Seal) -> None:
        if self.fork is None and later.position.term == self.term and conflict(earlier, later):
            self.fork = earlier, later
            self.forked_terms.add(self.term)

    def _remove(self, position: Position) -> None:
        seal = self.seals.pop(position)
        del self._order[bisect_left(self._order, position)]
        self._children[seal.header.parent].remove(seal)
        if not self._children[seal.header.parent]:
            del self._children[seal.header.parent]
