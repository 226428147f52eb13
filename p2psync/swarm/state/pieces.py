"""The chunks of one patch, or the segments of one table: who has which. A set of them is an integer's bits."""

from collections import defaultdict
from collections.abc import Iterator
from random import Random

_RARITY_LEVELS = 4  # past this many holders, a piece is simply common


def lowest_of(pieces: int) -> int:
    return (pieces & -pieces).bit_length() - 1


def indexes_of(pieces: int) -> Iterator[int]:
    while pieces:
        yield lowest_of(pieces)
        pieces &= pieces - 1


class Pieces:
    def __init__(self, key: bytes) -> None:
        self.key = key
        self.known = 0  # those whose hash is signed
        self.have = 0
        self.requested = 0
        self.piece_bytes = 1 << 20
        self.holders: defaultdict[str, int] = defaultdict(int)  # by their announcements
        self.told: defaultdict[str, int] = defaultdict(int)
        self.denied: defaultdict[str, int] = defaultdict(int)  # claimed, but then refused for good
        self.avoided: defaultdict[str, int] = defaultdict(int)  # late, bad or put off there, so best asked elsewhere
        self.held_by_more_than = [0] * _RARITY_LEVELS

    @property
    def lacking(self) -> int:
        return (self.known & ~self.have).bit_count()

    @property
    def unasked(self) -> int:
        return self.known & ~(self.have | self.requested)

    def add_holder(self, peer: str, pieces: int) -> None:
        carry = pieces & ~self.holders[peer]
        self.holders[peer] |= carry
        levels = self.held_by_more_than
        for level, held in enumerate(levels):
            levels[level] = held | carry
            carry = held & carry
            if not carry:
                return

    def count_holders(self, index: int) -> int:
        return sum(held >> index & 1 for held in self.held_by_more_than)

    def forget_peer(self, peer: str) -> None:
        self.told.pop(peer, None)
        self.denied.pop(peer, None)
        self.avoided.pop(peer, None)
        if self.holders.pop(peer, 0):
            holders = self.holders
            self.holders = defaultdict(int)
            self.held_by_more_than = [0] * _RARITY_LEVELS
            for other, pieces in holders.items():
                self.add_holder(other, pieces)

    def pick_rare(self, choices: int, random: Random, reach: int) -> int:
        """One of the rarest, no further than `reach` from the first. Chance keeps neighbours from picking the same."""
        for common in self.held_by_more_than:
            if rare := choices & ~common:
                choices = rare
                break
        lowest = lowest_of(choices)
        start = lowest + int(random.random() * min(choices.bit_length() - lowest, reach))
        return start + lowest_of(choices >> start)
