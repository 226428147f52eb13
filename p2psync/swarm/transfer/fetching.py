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
    reach: int  # see `Pieces.pick_rare`

    def __init__(self, context: SwarmState) -> None:
        self._context = context
        self.wanted: Sequence[P] = []  # the most urgent first

    @abstractmethod
    def find(self, key: bytes) -> P | None: ...

    @abstractmethod
    def requests_to(self, neighbour: Neighbour) -> Requests: ...

    @abstractmethod
    def offered_by(self, neighbour: Neighbour, pieces: P) -> int:
        """What it may be asked for now."""

    def room(self) -> int:
        """How many more requests may be out to all neighbours together."""
        return 1 << 30

    def request_from(self, neighbour: Neighbour) -> None:
        context = self._context
        requests = self.requests_to(neighbour)
        room = int(requests.window) - len(requests.pending)
        if room <= 0 or neighbour.is_silent:
            return
        for pieces in self.wanted:
            choices = self.offered_by(neighbour, pieces) & ~(pieces.have | pieces.requested)
            if not (choices := choices and choices & ~pieces.avoided[neighbour.peer]):
                continue
            choices &= ~self._sooner_elsewhere(neighbour, pieces)
            picked: list[int] = []
            room = min(room, self.room())
            while choices and len(picked) < room and self._is_within_limit(pieces):
                index = pieces.pick_rare(choices, context.random, self.reach)
                choices = choices & ~(1 << index)
                pieces.requested = pieces.requested | 1 << index
                requests.sent((pieces.key, index), context.now)
                picked.append(index)
            if picked:
                context.send(neighbour.peer, Get(pieces.key, picked, pieces.lacking, pieces.count_holders(picked[0])))
                room -= len(picked)

    def request_from_all(self) -> None:
        if any(pieces.unasked for pieces in self.wanted):
            for neighbour in sorted(self._context.neighbours.values(), key=lambda it: self.requests_to(it).delay):
                self.request_from(neighbour)

    def handle_refusal(self, neighbour: Neighbour, refusal: Refusal) -> None:
        requests = self.requests_to(neighbour)
        pieces = self.find(refusal.key)
        piece = (refusal.key, refusal.index)
        was_lost = refusal.reason == "lost"
        if pieces is None or not requests.refused(piece, self._context.now, was_lost):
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
        """Whether the piece had been asked for, or promised."""
        context = self._context
        requests = self.requests_to(neighbour)
        pieces = self.find(key)
        context.send(neighbour.peer, Got(key, index))
        if pieces is not None and (key, index) in requests.pending:
            pieces.requested &= ~(1 << index)
        was_asked = requests.answered((key, index), context.now, neighbour.path.rtt, neighbour.lanes)
        if was_asked:  # or a neighbour could use up the limit with pieces that nobody wants
            context.download_limit.spend(size, context.now)
            neighbour.budget.earn(size)
        return was_asked

    def _expire(self) -> None:
        for neighbour in self._context.neighbours.values():
            requests = self.requests_to(neighbour)
            if requests.pending:
                for key, index in requests.expire(self._context.now, neighbour.is_silent):
                    if pieces := self.find(key):
                        pieces.requested &= ~(1 << index)
                        self._ask_elsewhere(neighbour, pieces, index)

    def ask_again_for_stragglers(self) -> None:
        """Once all has been asked for, one stalled connection holds up the whole version. A duplicate costs less."""
        if not self.wanted or (pieces := self.wanted[0]).unasked:
            return
        now = self._context.now
        awake = [it for it in self._context.neighbours.values() if not it.is_silent]
        idle = [it for it in awake if self.requests_to(it).delay and not self.requests_to(it).pending]
        if not idle:
            return
        usual = statistics.median(self.requests_to(neighbour).delay for neighbour in idle)
        for neighbour in awake:
            requests = self.requests_to(neighbour)
            cutoff = now - max(2 * usual, 5 * neighbour.path.rtt, 0.25)
            for key, index in [piece for piece, asked_at in requests.pending.items() if asked_at < cutoff]:
                offers = (self.offered_by(other, pieces) & ~pieces.avoided[other.peer] for other in idle)
                if key == pieces.key and any(offer >> index & 1 for offer in offers):
                    requests.give_up((key, index))
                    pieces.requested &= ~(1 << index)
                    self._ask_elsewhere(neighbour, pieces, index)

    def _ask_elsewhere(self, neighbour: Neighbour, pieces: P, index: int) -> None:
        if not pieces.have >> index & 1:
            self._context.counters.retransmissions += 1
            self._avoid(neighbour, pieces, index)

    def _avoid(self, neighbour: Neighbour, pieces: P, index: int) -> None:
        bit = 1 << index
        neighbours = self._context.neighbours.values()
        pieces.avoided[neighbour.peer] |= bit
        awake = (other for other in neighbours if not other.is_silent)
        if not any(self.offered_by(other, pieces) & ~pieces.avoided[other.peer] & bit for other in awake):
            for other in neighbours:  # every holder has had its turn: start over
                pieces.avoided[other.peer] &= ~bit

    def _forget_requests(self, key: bytes) -> None:
        for neighbour in self._context.neighbours.values():
            pending = self.requests_to(neighbour).pending
            for piece in [piece for piece in pending if piece[0] == key]:
                del pending[piece]

    def _tell(self, peer: str, pieces: P, news: int) -> None:
        key = pieces.key
        pieces.told[peer] = pieces.have
        while news:
            end = lowest_of(news) + _HAVE_SPAN
            self._context.send(peer, Have.of(key, news if news.bit_length() <= end else news & (1 << end) - 1))
            news = news >> end << end

    def _sooner_elsewhere(self, neighbour: Neighbour, pieces: P) -> int:
        """Near the end, a piece that a slow neighbour sits on would be the one that everything waits for."""
        delay = self.requests_to(neighbour).delay
        unasked = pieces.unasked
        elsewhere = 0
        deliverable = 0.0
        for other in self._context.neighbours.values():
            requests = self.requests_to(other)
            if 0 < 2 * requests.delay < delay and not other.is_silent:
                elsewhere |= self.offered_by(other, pieces) & ~pieces.avoided[other.peer]
                deliverable += requests.window * (delay / requests.delay - 1)
        return elsewhere if elsewhere and unasked.bit_count() < deliverable else 0

    def _is_within_limit(self, pieces: P) -> bool:
        context = self._context
        if context.download_limit.rate is None:
            return True
        pending = sum(len(self.requests_to(neighbour).pending) for neighbour in context.neighbours.values())
        return context.download_limit.allows(context.now, pending * pieces.piece_bytes)
