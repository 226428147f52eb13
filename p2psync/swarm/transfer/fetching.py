"""Asking for pieces, chunks and segments alike: the rarest first, each from a neighbour that will deliver it soon."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from p2psync.protocol.messages import Get, Got, Have, Refusal, Status
from p2psync.swarm.state.pieces import Pieces, lowest_of
from p2psync.swarm.state.requests import Requests
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.transfer.orphans import OrphanFinder
from p2psync.swarm.transfer.site_imports import SiteImports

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
        self._imports = SiteImports(state, self.offered_by, self.requests_to, self.wanted_by)
        self.orphans = OrphanFinder(state, self.held_by)

    @abstractmethod
    def find(self, key: bytes) -> P | None:
        """The pieces of this key, if this fetcher tracks them."""

    @abstractmethod
    def requests_to(self, neighbour: Neighbour) -> Requests:
        """The neighbour's requests for this kind of piece."""

    @abstractmethod
    def held_by(self, neighbour: Neighbour, pieces: P) -> int:
        """The set of pieces that the neighbour is thought to have."""

    @abstractmethod
    def wanted_by(self, neighbour: Neighbour, pieces: P) -> int:
        """The set of pieces that are known to be in the neighbour's share."""

    @abstractmethod
    def offered_by(self, neighbour: Neighbour, pieces: P) -> int:
        """The set of pieces that the neighbour may be asked for now."""

    @abstractmethod
    def is_fetched_by(self, status: Status, pieces: P) -> bool:
        """Whether a node with this status is fetching these pieces too, and as fast as it can."""

    def review_orphans(self) -> None:
        self.orphans.review(self.wanted)

    def review_imports(self) -> None:
        """Work out anew which pieces may be asked for outside this node's site."""
        state = self._state
        self._imports.forget_all_but({pieces.key for pieces in self.wanted})
        mates = [it for it in map(state.neighbours.get, state.site.mates) if it and not it.is_silent]
        for pieces in self.wanted:
            if not mates or not state.site.has_border or state.pin is not None:
                pieces.lift_site_limits()
                continue
            importers = [it.peer for it in mates if it.profile.imports and self.is_fetched_by(it.status, pieces)]
            own = Status(held=state.store.held, tip=state.tip, takes_pushes=state.takes_pushes)
            if self.is_fetched_by(own, pieces) or not importers:
                importers.append(state.own_id)
            self._imports.review(pieces, importers)

    def askable_of(self, neighbour: Neighbour, pieces: P) -> int:
        """What it offers, less what this node should get inside its site, or should ask of another holder."""
        askable = self.offered_by(neighbour, pieces)
        if askable and neighbour.peer not in self._state.site.mates:
            askable &= pieces.importable
        return askable and askable & ~pieces.avoided[neighbour.peer]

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
            choices = self.askable_of(neighbour, pieces) & ~(pieces.have | pieces.requested | pieces.unwanted)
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
                is_import = state.site.has_border and neighbour.peer not in state.site.mates
                holders = 1 if is_import else pieces.count_holders(picked[0])  # a whole site waits for an import
                is_errand = bool(self.orphans.carried_by(neighbour, pieces))
                state.send(neighbour.peer, Get(pieces.key, picked, pieces.lacking, holders, is_errand))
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
            if self.orphans.carried_by(neighbour, pieces) >> refusal.index & 1:
                self.orphans.note_busy(neighbour)
            self._avoid(neighbour, pieces, refusal.index)
        elif refusal.reason == "early":
            self.orphans.note_early(pieces)
        elif was_lost:
            self._ask_elsewhere(neighbour, pieces, refusal.index)
        else:
            is_orphan = pieces.orphans >> refusal.index & 1  # to try the others one by one would only flood it
            pieces.denied[neighbour.peer] |= pieces.orphans if is_orphan else 1 << refusal.index
        self.request_from_all()

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        for key, index in self.requests_to(neighbour).pending:
            if pieces := self.find(key):
                pieces.requested &= ~(1 << index)

    def _add_holder(self, neighbour: Neighbour, pieces: P, held: int) -> None:
        """Rarity is judged within the site, since a holder outside is of no use for a piece that is inside."""
        site = self._state.site
        pieces.add_holder(neighbour.peer, held, counts=not site.has_border or neighbour.peer in site.mates)
        if neighbour.peer in site.within_border and not neighbour.is_doubted:
            pieces.in_site |= held & self.offered_by(neighbour, pieces)

    def _receive(self, neighbour: Neighbour, key: bytes, index: int, size: int) -> bool:
        """Send a piece's receipt and settle its request. Return whether it had been asked for, or promised."""
        state = self._state
        requests = self.requests_to(neighbour)
        pieces = self.find(key)
        state.send(neighbour.peer, Got(key, index))
        if pieces is not None and (key, index) in requests.pending:
            pieces.requested &= ~(1 << index)
            pieces.quiet_since = state.now
        was_asked = requests.answered((key, index), state.now, neighbour.round_trip.rtt, neighbour.data_connections)
        if was_asked:  # or a neighbour could use up the limit with pieces that nobody wants
            state.download_limit.spend(size, state.now)
            neighbour.limits.earn(size)
            neighbour.is_doubted = False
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
                offers = (self.askable_of(other, pieces) for other in idle)
                if key == pieces.key and any(offer >> index & 1 for offer in offers):
                    requests.give_up((key, index))
                    pieces.requested &= ~(1 << index)
                    self._ask_elsewhere(neighbour, pieces, index)

    def _ask_elsewhere(self, neighbour: Neighbour, pieces: P, index: int) -> None:
        if not pieces.have >> index & 1:
            self._state.counters.retransmissions += 1
            neighbour.is_doubted = True
            self._avoid(neighbour, pieces, index)

    def _avoid(self, neighbour: Neighbour, pieces: P, index: int) -> None:
        """Stop asking this neighbour for a piece, until every other holder has been tried."""
        bit = 1 << index
        neighbours = self._state.neighbours.values()
        pieces.avoided[neighbour.peer] |= bit
        awake = (other for other in neighbours if not other.is_silent)
        if not any(self.askable_of(other, pieces) & bit for other in awake):
            for other in neighbours:  # every holder has had its turn: start over
                pieces.avoided[other.peer] &= ~bit

    def _forget_requests(self, key: bytes) -> None:
        for neighbour in self._state.neighbours.values():
            pending = self.requests_to(neighbour).pending
            for piece in [piece for piece in pending if piece[0] == key]:
                del pending[piece]

    def _tell(self, peer: str, pieces: Pieces, news: int) -> None:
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
                elsewhere |= self.askable_of(other, pieces)
                deliverable += requests.window * (delay / requests.delay - 1)
        return elsewhere if elsewhere and unasked.bit_count() < deliverable else 0

    def _is_within_limit(self, pieces: P) -> bool:
        """Whether the user's download limit allows one more request."""
        state = self._state
        if state.download_limit.rate is None:
            return True
        pending = sum(len(self.requests_to(neighbour).pending) for neighbour in state.neighbours.values())
        return state.download_limit.allows(state.now, pending * pieces.piece_bytes)
