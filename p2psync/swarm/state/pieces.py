"""Who has which chunks of one patch, or which segments of one table.

Throughout the core, a set of pieces is an integer, in which bit `i` stands for piece `i`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from random import Random

_RARITY_LEVELS = 4  # past this many holders, a piece is simply common


def lowest_of(pieces: int) -> int:
    """The lowest index in a set that is not empty."""
    return (pieces & -pieces).bit_length() - 1


def indexes_of(pieces: int) -> Iterator[int]:
    while pieces:
        yield lowest_of(pieces)
        pieces &= pieces - 1


class Pieces:
    """The bit sets for the pieces of one key: this node's own, and by peer id those of each neighbour.

    A `Fetcher` keeps them up to date and picks from them. `SuperSeeder` uses them to see its chunks spread.
    """

    def __init__(self, key: bytes) -> None:
        self.key = key  # an attempt, or a table's digest
        self.known = 0  # those whose hash is signed
        self.unwanted = 0  # of those, the ones outside this node's share
        self.have = 0
        self.requested = 0
        self.piece_bytes = 1 << 20
        self.holders: defaultdict[str, int] = defaultdict(int)  # what each has announced
        self.told: defaultdict[str, int] = defaultdict(int)  # what each need not be told of again
        self.denied: defaultdict[str, int] = defaultdict(int)  # claimed, but then refused for good
        self.avoided: defaultdict[str, int] = defaultdict(int)  # late, bad or put off there, so best asked elsewhere
        self.held_by_more_than = [0] * _RARITY_LEVELS  # at `n`, the pieces with more than `n` holders
        self._uncounted: set[str] = set()
        self.in_site = 0  # those that a mate offers; `SiteImports` sets this and the next two
        self.own_turn = -1  # for which this node is the first in its site's line
        self.overdue = 0  # for which it has waited long enough on its mates
        self.orphans = 0  # that no neighbour offers, and for which it sends errands; see `OrphanFinder`
        self.quiet_since = math.inf  # since when no piece has come or been asked for
        self.early_at = -math.inf  # when a carrier last said that an orphan is on its way

    @property
    def needed(self) -> int:
        """The set of wanted pieces that are not here."""
        return self.known & ~(self.have | self.unwanted)

    @property
    def lacking(self) -> int:
        """How many wanted pieces are not here."""
        return self.needed.bit_count()

    @property
    def unasked(self) -> int:
        """The set of wanted pieces that are neither here nor requested."""
        return self.known & ~(self.have | self.requested | self.unwanted)

    @property
    def importable(self) -> int:
        """The set of pieces that may be asked for outside this node's site."""
        return self.own_turn & ~self.in_site | self.overdue

    def lift_site_limits(self) -> None:
        self.in_site = 0
        self.own_turn = -1

    def add_holder(self, peer: str, pieces: int, counts: bool = True) -> None:
        """Record that a peer has these pieces. If it `counts`, each new one rises to the next level of rarity."""
        carry = pieces & ~self.holders[peer]
        self.holders[peer] |= carry
        if not counts:
            self._uncounted.add(peer)
            return
        levels = self.held_by_more_than
        for level, held in enumerate(levels):
            levels[level] = held | carry
            carry = held & carry
            if not carry:
                return

    def count_holders(self, index: int) -> int:
        """How many neighbours have a piece, counted up to `_RARITY_LEVELS`."""
        return sum(held >> index & 1 for held in self.held_by_more_than)

    def forget_peer(self, peer: str) -> None:
        self._uncounted.discard(peer)
        self.told.pop(peer, None)
        self.denied.pop(peer, None)
        self.avoided.pop(peer, None)
        if self.holders.pop(peer, 0):
            holders = self.holders
            self.holders = defaultdict(int)
            self.held_by_more_than = [0] * _RARITY_LEVELS
            for other, pieces in holders.items():
                self.add_holder(other, pieces, counts=other not in self._uncounted)

    def pick_rare(self, choices: int, random: Random, reach: int) -> int:
        """Pick one of the rarest of `choices`, from a random start within `reach` of the first.

        The randomness keeps neighbours from all picking the same piece.
        """
        for common in self.held_by_more_than:
            if rare := choices & ~common:
                choices = rare
                break
        lowest = lowest_of(choices)
        start = lowest + int(random.random() * min(choices.bit_length() - lowest, reach))
        return start + lowest_of(choices >> start)
