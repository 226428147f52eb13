"""Asking for pieces, chunks and segments alike: the rarest first, each from a neighbour that will deliver it soon."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from p2psync.protocol.messages import Get, Got, Have, Refusal
from p2psync.swarm.state.pieces import Pieces, lowest_of
from p2psync.swarm.state.requests import Requests
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

P = TypeVar("P", bound=Pieces)

_HAVE_SPAN = 1024  # scattered news goes as several short bitmaps


class Fetcher(ABC, Generic[P]):
    """The request scheduling that `ChunkExchange` and `SegmentFetcher` share.

    It keeps each neighbour's window of requests full, and moves a request elsewhere when it is refused, lost or late.
    A subclass says what is wanted and who offers it, and checks the pieces that arrive.
    """

    reach: int  # see `Pieces.pick_rare`

    def __init__(self, state: SwarmState) -> None:
        self._state = state
        self.wanted: Sequence[P] = []  # the most urgent first

    @abstractmethod
    def find(self, key: bytes) -> P | None:
        """The pieces of this key, if this fetcher tracks them."""

    @abstractmethod
    def requests_to(self, neighbour: Neighbour) -> Requests:
        """The neighbour's requests for this kind of piece."""

    @abstractmethod
    def offered_by(self, neighbour: Neighbour, pieces: P) -> int:
        """The set of pieces that the neighbour may be asked for now."""

    def free_slots(self) -> int:
        """How many more requests may be out to all neighbours together."""
        return 1 << 30

    def request_from(self, neighbour: Neighbour) -> None:
        """Fill the neighbour's window with requests for the most urgent pieces that it offers."""
        state = self._state
        requests = self.requests_to(neighbour)
        slots = int(requests.window) - len(requests.pending)
        if slots <= 0 or neighbour.is_silent:
            return
        for pieces in self.wanted:
            choices = self.offered_by(neighbour, pieces) & ~(pieces.have | pieces.requested)
            if choices:
                choices &= ~pieces.avoided[neighbour.peer]
            if not choices:
                continue
            choices &= ~self._sooner_elsewhere(neighbour, pieces)
            picked: list[int] = []
            slots = min(slots, self.free_slots())
            while choices and len(picked) < slots and self._is_within_limit(pieces):
                index = pieces.pick_rare(choices, state.random, self.reach)
                choices &= ~(1 << index)
                pieces.requested |= 1 << index
                requests.sent((pieces.key, index), state.now)
                picked.append(index)
            if picked:
                state.send(neighbour.peer, Get(pieces.key, picked, pieces.lacking, pieces.count_holders(picked[0])))
                slots -= len(picked)

    def request_from_all(self) -> None:
        """Fill every neighbour's window, beginning with the one that answers soonest."""
        if any(pieces.unasked for pieces in self.wanted):
            for neighbour in sorted(self._state.neighbours.values(), key=lambda it: self.requests_to(it).delay):
                self.request_from(neighbour)

    def handle_refusal(self, neighbour: Neighbour, refusal: Refusal) -> None:
        requests = self.requests_to(neighbour)
        pieces = self.find(refusal.key)
        piece = (refusal.key, refusal.index)
        was_lost = refusal.reason == "lost"
        if pieces is None or not requests.refused(piece, self._state.now, was_lost):
            return
        pieces.requested &= ~(1 << refusal.index)
        if refusal.reason == "busy":
            self._avoid(neighbour, pieces, refusal.index)
        elif was_lost:
            self._ask_elsewhere(neighbour, pieces, refusal.index)
        else:
            pieces.denied[neighbour.peer] |= 1 << refusal.index
        self.request_from_all()

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        for key, index in self.requests_to(neighbour).pending:
            if pieces := self.find(key):
                pieces.requested &= ~(1 << index)

    def _receive(self, neighbour: Neighbour, key: bytes, index: int, size: int) -> bool:
        """Send a piece's receipt and settle its request. Return whether it had been asked for, or promised."""
        state = self._state
        requests = self.requests_to(neighbour)
        pieces = self.find(key)
        state.send(neighbour.peer, Got(key, index))
        if pieces is not None and (key, index) in requests.pending:
            pieces.requested &= ~(1 << index)
        was_asked = requests.answered((key, index), state.now, neighbour.round_trip.rtt, neighbour.data_connections)
        if was_asked:  # or a neighbour could use up the limit with pieces that nobody wants
            state.download_limit.spend(size, state.now)
            neighbour.limits.earn(size)
        return was_asked

    def _expire(self) -> None:
        for neighbour in self._state.neighbours.values():
            requests = self.requests_to(neighbour)
            if requests.pending:
                for key, index in requests.expire(self._state.now, neighbour.is_silent):
                    if pieces := self.find(key):
                        pieces.requested &= ~(1 << index)
                        self._ask_elsewhere(neighbour, pieces, index)

    def ask_again_for_stragglers(self) -> None:
        """Give up slow requests for pieces that an idle neighbour also offers, as in BitTorrent's endgame.

        Once all has been asked for, one stalled connection holds up the whole version. A duplicate costs less.
        """
        if not self.wanted:
            return
        pieces = self.wanted[0]
        if pieces.unasked:
            return
        now = self._state.now
        awake = [it for it in self._state.neighbours.values() if not it.is_silent]
        idle = [it for it in awake if self.requests_to(it).delay and not self.requests_to(it).pending]
        if not idle:
            return
        usual = statistics.median(self.requests_to(neighbour).delay for neighbour in idle)
        for neighbour in awake:
            requests = self.requests_to(neighbour)
            cutoff = now - max(2 * usual, 5 * neighbour.round_trip.rtt, 0.25)
            for key, index in [piece for piece, asked_at in requests.pending.items() if asked_at < cutoff]:
                offers = (self.offered_by(other, pieces) & ~pieces.avoided[other.peer] for other in idle)
                if key == pieces.key and any(offer >> index & 1 for offer in offers):
                    requests.give_up((key, index))
                    pieces.requested &= ~(1 << index)
                    self._ask_elsewhere(neighbour, pieces, index)

    def _ask_elsewhere(self, neighbour: Neighbour, pieces: P, index: int) -> None:
        if not pieces.have >> index & 1:
            self._state.counters.retransmissions += 1
            self._avoid(neighbour, pieces, index)

    def _avoid(self, neighbour: Neighbour, pieces: P, index: int) -> None:
        """Stop asking this neighbour for a piece, until every other holder has been tried."""
        bit = 1 << index
        neighbours = self._state.neighbours.values()
        pieces.avoided[neighbour.peer] |= bit
        awake = (other for other in neighbours if not other.is_silent)
        if not any(self.offered_by(other, pieces) & ~pieces.avoided[other.peer] & bit for other in awake):
            for other in neighbours:  # every holder has had its turn: start over
                pieces.avoided[other.peer] &= ~bit

    def _forget_requests(self, key: bytes) -> None:
        for neighbour in self._state.neighbours.values():
            pending = self.requests_to(neighbour).pending
            for piece in [piece for piece in pending if piece[0] == key]:
                del pending[piece]

    def _tell(self, peer: str, pieces: P, news: int) -> None:
        """Announce the set `news` to a peer, which then counts as told of all that is here."""
        key = pieces.key
        pieces.told[peer] = pieces.have
        while news:
            end = lowest_of(news) + _HAVE_SPAN
            span = news if news.bit_length() <= end else news & ((1 << end) - 1)
            self._state.send(peer, Have.of(key, span))
            news = news >> end << end

    def _sooner_elsewhere(self, neighbour: Neighbour, pieces: P) -> int:
        """The pieces to leave to much faster neighbours, if those can deliver all the rest before this one answers.

        Near the end, a piece that a slow neighbour sits on would be the one that everything waits for.
        """
        delay = self.requests_to(neighbour).delay
        unasked = pieces.unasked
        elsewhere = 0
        deliverable = 0.0
        for other in self._state.neighbours.values():
            requests = self.requests_to(other)
            if 0 < 2 * requests.delay < delay and not other.is_silent:
                elsewhere |= self.offered_by(other, pieces) & ~pieces.avoided[other.peer]
                deliverable += requests.window * (delay / requests.delay - 1)
        return elsewhere if elsewhere and unasked.bit_count() < deliverable else 0

    def _is_within_limit(self, pieces: P) -> bool:
        """Whether the user's download limit allows one more request."""
        state = self._state
        if state.download_limit.rate is None:
            return True
        pending = sum(len(self.requests_to(neighbour).pending) for neighbour in state.neighbours.values())
        return state.download_limit.allows(state.now, pending * pieces.piece_bytes)
