"""Bringing each piece into a site once.

The members of a site share the pieces out by rendezvous hashing, which needs no messages: for each piece they all find
the same order of members. The first asks for it outside, and the others wait until a mate has it. If that takes long,
the piece's turn passes to more and more members, so a mate that is slow, gone or faulty only costs a moment.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Generic, TypeVar

from p2psync.swarm.state.pieces import Pieces
from p2psync.swarm.state.requests import Requests
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

P = TypeVar("P", bound=Pieces)

_STRIPES = 256  # piece `i` is in stripe `i % _STRIPES`
_RANKS = (1, 2, 4)  # how many members may import a piece that has waited for 0, 1 and 2 rounds; later, all may
_LEAST_ROUND_SECONDS = 0.4
_STARVED_ROUNDS = 3
_MOST_HELD_ROUNDS = 3  # after that, its own imports are stuck, and not just slow
_MUCH_FASTER = 3
_POOR_BYTES_PER_SECOND = 250e3  # for one request
_FEWEST_TO_JUDGE = 32  # pieces


@dataclass
class _Waiting:
    """How long the pieces of one key have been on offer outside, but not from a mate that delivers well."""

    round_at: float
    by_rounds: list[int] = field(default_factory=lambda: [0] * (len(_RANKS) + 1))  # at `n`: for `n` rounds or more
    absent: int = 0  # from the whole site, when the last round began
    held_badly: int = 0  # in the site at that time, but with no mate delivering well
    given_up: int = 0  # on getting them from such mates
    have: int = 0  # when the last round began
    starved_rounds: int = 0
    held_rounds: int = 0  # since this node last got a piece of its own turn


class SiteImports(Generic[P]):
    """Decides which pieces a `Fetcher` may ask for outside the site, and sets `Pieces.importable` and `in_site`.

    Each fetcher has one, and calls `review` on its timer.
    """

    def __init__(
        self,
        state: SwarmState,
        offered_by: Callable[[Neighbour, P], int],
        requests_to: Callable[[Neighbour], Requests],
        wanted_by: Callable[[Neighbour, P], int],
    ) -> None:
        self._wanted_by = wanted_by
        self._state = state
        self._offered_by = offered_by
        self._requests_to = requests_to
        self._waiting: dict[bytes, _Waiting] = {}
        self._is_site_slow = False  # most of a patch has had to come from outside, though mates had it

    def forget_all_but(self, keys: set[bytes]) -> None:
        self._waiting = {key: waiting for key, waiting in self._waiting.items() if key in keys}

    def review(self, pieces: P, importers: list[str]) -> None:
        """`importers` are the members of the site that fetch these pieces from outside, perhaps with this node."""
        state = self._state
        awake = [it for it in state.neighbours.values() if not it.is_silent]
        offers = [(it, offer) for it in awake if (offer := self._offered_by(it, pieces))]
        inside = [(it, offer) for it, offer in offers if it.peer in state.site.mates and not it.is_doubted]
        outside = [(it, offer) for it, offer in offers if it.peer not in state.site.mates]
        round_seconds = self._round_seconds([it for it, _ in outside])
        fastest = max((it.status.uplink for it in awake if it.peer not in state.site.mates), default=0)
        if self._is_site_slow and all(_is_much_slower(it, fastest) for it in awake if it.peer in state.site.mates):
            pieces.lift_site_limits()
            return
        patience = max(round_seconds, pieces.piece_bytes / _POOR_BYTES_PER_SECOND)
        pieces.in_site = _union(inside)
        well_held = _union([(it, offer) for it, offer in inside if self._delivers_well(it, fastest, patience)])
        on_offer = _union(outside) & ~(pieces.have | pieces.unwanted)

        waiting = self._waiting.setdefault(pieces.key, _Waiting(state.now))
        waiting.by_rounds = [it & on_offer & ~well_held for it in waiting.by_rounds]
        turns = self._turns(pieces, importers)
        if state.now >= waiting.round_at + round_seconds:
            self._doubt_if_starved(waiting, pieces, [it for it, offer in inside if offer & on_offer])
            self._end_round(waiting, pieces, turns[0], on_offer, well_held)
        pieces.own_turn = turns[0]
        pieces.overdue = waiting.by_rounds[-1] | waiting.given_up & ~well_held
        for turn, waited in zip(turns[1:], waiting.by_rounds[1:], strict=False):
            pieces.overdue |= turn & waited

    def _turns(self, pieces: P, importers: list[str]) -> list[int]:
        """For each of `_RANKS`, the pieces for which this node is among that many first of those who want them."""
        state = self._state
        repeats = pieces.known.bit_length() // _STRIPES + 2
        mates = list(filter(None, map(state.neighbours.get, importers)))
        if not any(mate.status.is_partial for mate in mates):
            return _turns_among_whole(state.own_id, frozenset(importers), repeats)
        behind = [0] * max(_RANKS)  # at `n`, the pieces for which more than `n` mates are ahead in line
        for mate in mates:
            is_ahead = ~_turns_among_whole(state.own_id, frozenset([state.own_id, mate.peer]), repeats)[0]
            carry = self._wanted_by(mate, pieces) & (is_ahead if state.own_id in importers else -1)
            for level, pieces_behind in enumerate(behind):
                behind[level] |= carry
                carry &= pieces_behind
        return [pieces.known & ~behind[most - 1] for most in _RANKS]

    def _end_round(self, waiting: _Waiting, pieces: Pieces, own_turn: int, on_offer: int, well_held: int) -> None:
        has_imported = pieces.have & ~waiting.have & own_turn
        waiting.held_rounds = 0 if has_imported else waiting.held_rounds + 1
        # While this node's own imports take longer than a round, its mates' likely do too.
        is_late_itself = waiting.by_rounds[0] & own_turn & ~pieces.in_site
        if not is_late_itself or waiting.held_rounds > _MOST_HELD_ROUNDS:
            self._age(waiting, pieces, on_offer & ~well_held)

        waiting.given_up |= waiting.held_badly & ~pieces.have
        self._is_site_slow = 2 * waiting.given_up.bit_count() > pieces.known.bit_count() > _FEWEST_TO_JUDGE

        waiting.round_at = self._state.now
        waiting.have = pieces.have
        waiting.absent = on_offer & ~pieces.in_site
        waiting.held_badly = 0 if well_held else on_offer & pieces.in_site

    def _age(self, waiting: _Waiting, pieces: Pieces, newest: int) -> None:
        """While absent pieces keep arriving, only the second in line helps: the site's own link may be the limit."""
        by_rounds = [newest, *waiting.by_rounds[:-1]]
        if waiting.absent & (pieces.in_site | pieces.have):
            by_rounds[2:] = [it & pieces.in_site for it in by_rounds[2:]]
        waiting.by_rounds = by_rounds

    def _doubt_if_starved(self, waiting: _Waiting, pieces: Pieces, claimants: list[Neighbour]) -> None:
        """Stop counting on the mates that claim pieces which never come, until they next deliver one."""
        is_starved = bool(claimants) and pieces.have == waiting.have
        waiting.starved_rounds = waiting.starved_rounds + 1 if is_starved else 0
        if waiting.starved_rounds >= _STARVED_ROUNDS:
            for mate in claimants:
                mate.is_doubted = True

    def _round_seconds(self, outside: list[Neighbour]) -> float:
        """Somewhat longer than an import takes."""
        seconds = [max(self._requests_to(it).delay, 3 * it.round_trip.rtt) for it in outside]
        return max(1.5 * sum(seconds) / (len(seconds) or 1), _LEAST_ROUND_SECONDS)

    def _delivers_well(self, mate: Neighbour, fastest_outside: int, patience: float) -> bool:
        return not _is_much_slower(mate, fastest_outside) and self._requests_to(mate).delay < patience


def _is_much_slower(mate: Neighbour, fastest_outside: int) -> bool:
    """Homes in one town are near each other too, and must not be held to each other's uplinks."""
    return 0 < _MUCH_FASTER * mate.status.uplink < fastest_outside


def _union(offers: list[tuple[Neighbour, int]]) -> int:
    pieces = 0
    for _, offer in offers:
        pieces |= offer
    return pieces


@lru_cache(maxsize=2048)
def _turns_among_whole(own_id: str, importers: frozenset[str], repeats: int) -> list[int]:
    """For each of `_RANKS`, the pieces for which this node is among that many first in line."""
    own = _scores(own_id)
    others = [_scores(peer) for peer in importers if peer != own_id]
    if own_id in importers:
        ranks = [sum(scores[stripe] > own[stripe] for scores in others) for stripe in range(_STRIPES)]
    else:
        ranks = [len(others)] * _STRIPES
    patterns = (sum(1 << stripe for stripe, rank in enumerate(ranks) if rank < most) for most in _RANKS)
    return [int.from_bytes(pattern.to_bytes(_STRIPES // 8, "little") * repeats, "little") for pattern in patterns]


@lru_cache(maxsize=1024)
def _scores(peer: str) -> list[bytes]:
    """A member's score for each stripe. The highest is first in line."""
    stream = hashlib.shake_128(peer.encode()).digest(8 * _STRIPES)
    return [stream[at : at + 8] for at in range(0, len(stream), 8)]
