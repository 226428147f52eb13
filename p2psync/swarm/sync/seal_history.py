"""The seals that this node knows, which of them count, and the line that they form from its tip."""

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
    """Once a later term has begun, a seal of an earlier one counts only as an ancestor of the later term's."""

    def __init__(self) -> None:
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
        of_term = self.fork or (() if self.head is None or self.term == NOTHING.term else (self.head,))
        return of_term if self._revoked is None else (*of_term, self._revoked)

    def recall(self, evidence: Sequence[Seal]) -> None:
        """An earlier run's. Only a revoked version in it is of an older generation than the rest."""
        self.add(evidence)
        older = (seal for seal in evidence if seal.position.generation < self.head_position.generation)
        self._revoked = next(older, None)

    def at(self, position: Position) -> Seal | None:
        return self.seals.get(position) or self._behind.get(position)

    def counts(self, seal: Seal) -> bool:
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
        """Returns whether that is news. The verdict outlasts the seals that led to it, which a restart forgets."""
        if (self._revoked is not None and tip.raw == self._revoked.raw) or not self.is_revoked(tip):
            return False
        self._revoked = tip
        return True

    def add(self, seals: Iterable[Seal]) -> list[Seal]:
        """Returns the news. A seal at or before the tip never is, so a replay cannot move a node back."""
        newest_first = sorted(seals, key=lambda seal: seal.position, reverse=True)  # each vouches for its parent
        news = [seal for seal in newest_first if self._add(seal)]
        for later, earlier in pairwise(newest_first):
            self._check(earlier, later)
        return news

    def move_to(self, tip: Seal, log: Iterable[Seal]) -> None:
        """The tip has been added."""
        for position in [position for position in self.seals if position <= tip.position]:
            self._remove(position)
        self._tip = tip.position
        self._behind = {seal.position: seal for seal in (*log, tip)}
        self._order = sorted({*self._behind, *self.seals})
        for seal in reversed(self._behind.values()):
            if seal.header.parent.term < self.term and self.counts(seal):
                self._vouch_for_ancestors(seal)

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
            self._check(known, seal)
            return False
        for other in filter(None, map(self.at, self._order[max(at - 1, 0) : at + 1])):
            self._check(*sorted([other, seal], key=lambda it: it.position))
        if position <= self._tip:
            return False
        self.seals[position] = seal
        insort(self._order, position)
        self._children.setdefault(seal.header.parent, []).append(seal)
        if len(self.seals) > MAX_SEALS:
            self._remove(self._order[-1])  # the farthest is needed last, and can be asked for again
        return True

    def _begin_term(self, seal: Seal) -> None:
        self.head = seal
        self.fork = None
        self._ancestors = {}
        self._vouch_for_ancestors(seal)
        for position in [position for position, other in self.seals.items() if not self.counts(other)]:
            self._remove(position)

    def _vouch_for_ancestors(self, child: Seal) -> None:
        seal: Seal | None = child
        while seal is not None and (parent := seal.header.parent) != NOTHING and parent.term < self.term:
            if self._ancestors.get(parent) == seal.parent_digest and seal is not child:
                return
            self._ancestors[parent], known = seal.parent_digest, self.at(parent)
            seal = known if known is not None and known.digest == seal.parent_digest else None

    def _check(self, earlier: Seal, later: Seal) -> None:
        if self.fork is None and later.position.term == self.term and conflict(earlier, later):
            self.fork = earlier, later
            self.forked_terms.add(self.term)

    def _remove(self, position: Position) -> None:
        seal = self.seals.pop(position)
        del self._order[bisect_left(self._order, position)]
        self._children[seal.header.parent].remove(seal)
        if not self._children[seal.header.parent]:
            del self._children[seal.header.parent]
