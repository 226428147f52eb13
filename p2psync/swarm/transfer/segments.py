"""Downloading the segments that the tip lacks, each whole from one neighbour, and announcing them."""

from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.protocol.messages import Get, Have, Status
from p2psync.protocol.records import MAX_CHUNKS, NOTHING
from p2psync.swarm.actions import CheckSegment
from p2psync.swarm.events import Outcome, SegmentArrived, SegmentChecked
from p2psync.swarm.state.ban_score import PeerFault
from p2psync.swarm.state.pieces import Pieces
from p2psync.swarm.state.requests import Requests
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.transfer.fetching import Fetcher

_MAX_OUTSTANDING = 128  # segments asked for or waiting to be checked, so about as many MiB
_BESIDE_A_PATCH = 4  # segments yield to patches, but never stop: a steady stream of patches must not starve them
_HOLD_SECONDS = 30.0  # how long a segment from a later version waits for the tip
_REST_SECONDS = 1.0  # before a neighbour that could not serve a segment is asked again
_ASK_SECONDS = 2.0


class SegmentFetcher(Fetcher[Pieces]):
    """Fetches the segments that the store says are missing from its tip. `Swarm` gives it the messages about them.

    A segment that arrives is *early* until the tip has reached the version that it comes from. It is then *checking*,
    while the store rolls it forward and hashes it. `SegmentChecked` says whether it is here or must be fetched again.
    """

    reach = MAX_CHUNKS  # newcomers that pick far apart have the most to give each other

    def __init__(self, state: SwarmState) -> None:
        super().__init__(state)
        self._pieces = Pieces(b"")
        self._checking: dict[int, int] = {}  # with the size of each
        self._early: dict[int, tuple[float, SegmentArrived]] = {}  # from a version that the tip has yet to reach
        self._resting_until: dict[str, float] = {}
        self._ask_at = 0.0

    @property
    def remaining(self) -> int:
        """How many segments are still missing."""
        return self._pieces.lacking if self.wanted else 0

    def find(self, key: bytes) -> Pieces | None:
        return self._pieces if key == self._pieces.key else None

    def requests_to(self, neighbour: Neighbour) -> Requests:
        return neighbour.segments

    def offered_by(self, neighbour: Neighbour, pieces: Pieces) -> int:
        state = self._state
        status = neighbour.status
        if status.tip < state.store.oldest_usable or self._resting_until.get(neighbour.peer, 0.0) > state.now:
            return 0
        if state.is_halted:
            return 0
        pin = state.pin
        if pin is not None and (pin.peer != neighbour.peer or pin.seal.position != state.tip):
            return 0
        return self.held_by(neighbour, pieces) | self.orphans.carried_by(neighbour, pieces)

    def held_by(self, neighbour: Neighbour, pieces: Pieces) -> int:
        status = neighbour.status
        held = pieces.holders[neighbour.peer]
        # A partial node's holdings are those of its tip, whole or not.
        if (status.tip if status.is_partial else status.held) >= self._state.store.oldest_usable:
            held |= pieces.known & neighbour.segments_of(pieces.key)
        return held & ~pieces.denied[neighbour.peer]

    def wanted_by(self, neighbour: Neighbour, pieces: Pieces) -> int:
        if not neighbour.status.is_partial:
            return -1
        return neighbour.holdings.wanted.bits if neighbour.holdings.table == pieces.key else 0

    def is_fetched_by(self, status: Status, pieces: Pieces) -> bool:
        return status.held < status.tip and status.tip >= self._state.store.oldest_usable

    def free_slots(self) -> int:
        neighbours = self._state.neighbours.values()
        asked = sum(len(neighbour.segments.pending) for neighbour in neighbours)
        slots = _MAX_OUTSTANDING - asked - len(self._checking) - len(self._early)
        if any(neighbour.chunks.pending for neighbour in neighbours):
            return min(slots, _BESIDE_A_PATCH - asked)
        return slots

    def handle_store_state(self) -> None:
        """Take over the store's latest list of missing segments."""
        holding = self._state.store
        if holding.table != self._pieces.key or not holding.missing:
            self._forget_requests(self._pieces.key)
            self._pieces = Pieces(holding.table)
            self._checking = {}
            self._early = {}
            self._ask_at = 0.0
        pin = self._state.pin
        if pin is not None:
            self._resting_until.pop(pin.peer, None)  # it was rested for being too far ahead
        pieces = self._pieces
        present = bytearray(b"1" * holding.segments)  # binary digits, since setting bits one by one is quadratic
        self.wanted = [pieces] if holding.missing else []
        if holding.missing:
            for index in holding.missing:
                present[-1 - index] = ord("0")
            pieces.known = (1 << holding.segments) - 1
            pieces.unwanted = 0 if holding.share is None else pieces.known & ~holding.share.wanted.bits
            pieces.have = int(present, 2) & ~pieces.unwanted
            self.review_imports()
            self.tick()

    def handle_connected(self, neighbour: Neighbour) -> None:
        """Ask which segments the neighbour has, with a `Get` for none."""
        if self.wanted:
            self._state.send(neighbour.peer, Get(self._pieces.key, [], 0))

    def tell_all(self, neighbour: Neighbour, key: bytes) -> None:
        """Announce every segment that is here, in answer to a `Get` for none."""
        if self.wanted and key == self._pieces.key:
            self._tell(neighbour.peer, self._pieces, self._pieces.have)

    def handle_have(self, neighbour: Neighbour, message: Have) -> None:
        pieces = self.find(message.key)
        if self.wanted and pieces is not None:
            self._add_holder(neighbour, pieces, message.pieces & pieces.known)
            self.request_from(neighbour)

    def handle_segment(self, neighbour: Neighbour, event: SegmentArrived) -> None:
        state = self._state
        pieces = self._pieces
        segment = event.segment
        index = segment.index
        if event.size > MAX_PAYLOAD_BYTES:
            raise PeerFault("it sent a segment that is longer than any can be")
        was_asked = self._receive(neighbour, segment.table, index, event.size)
        if not was_asked or segment.table != pieces.key or state.is_halted:
            return
        pin = state.pin
        is_miss = segment.position == NOTHING or segment.position > state.tip
        if pin is not None and pin.peer == neighbour.peer and pin.seal.position == state.tip and is_miss:
            pin.misses += 1
        if segment.position == NOTHING:
            self._resting_until[neighbour.peer] = state.now + _REST_SECONDS
            pieces.forget_peer(neighbour.peer)
        elif pieces.have >> index & 1 or index in self._checking or index in self._early:
            state.counters.duplicates += 1
        else:
            self._early[index] = (state.now, event)
            self._check_what_is_due()
        self.request_from(neighbour)

    def handle_checked(self, event: SegmentChecked) -> None:
        """Take the store's verdict on a segment, from a neighbour or from the mirror."""
        state = self._state
        pieces = self._pieces
        bit = 1 << event.index
        size = self._checking.pop(event.index, event.mirrored_bytes) if event.table == pieces.key else 0
        if event.outcome is Outcome.DONE:
            state.counters.segments_received += 1
            state.counters.useful_bytes += event.mirrored_bytes or size
        else:
            state.counters.retransmissions += 1
            if event.outcome is Outcome.BAD:
                state.counters.bad_hashes += 1
            self._resting_until[event.peer] = state.now + _REST_SECONDS
        if size:
            pieces.requested &= ~bit
            if event.outcome is Outcome.DONE:
                pieces.have |= bit
                pieces.piece_bytes = size
                state.has_news = True
        if neighbour := state.neighbours.get(event.peer):
            if event.outcome is not Outcome.RETRY:
                neighbour.ban_score.judge_hash(event.outcome is Outcome.DONE)
            self.request_from(neighbour)

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        super().handle_disconnected(neighbour)
        self._pieces.forget_peer(neighbour.peer)
        self._resting_until.pop(neighbour.peer, None)

    def tell_news(self, neighbour: Neighbour) -> bool:
        """Announce new segments to a neighbour that is fetching segments too, and return whether there were any."""
        pieces = self._pieces
        peer = neighbour.peer
        if not self.wanted or neighbour.status.held >= neighbour.status.tip:
            return False
        news = pieces.have & ~(pieces.told[peer] | pieces.holders[peer])
        if news and neighbour.holdings.table == pieces.key:
            news &= self.wanted_by(neighbour, pieces)
        if news:
            self._tell(peer, pieces, news)
        return bool(news)

    def tick(self) -> None:
        if not self.wanted:
            return
        state = self._state
        self._expire()
        self._check_what_is_due()
        self.request_from_all()
        if state.now >= self._ask_at and (not self._ask_at or not self._pieces.requested):
            self._ask_at = state.now + _ASK_SECONDS
            self._pieces.avoided.clear()
            self._pieces.denied.clear()
            self._resting_until = {peer: at for peer, at in self._resting_until.items() if at > state.now}
            for neighbour in state.neighbours.values():
                self.handle_connected(neighbour)

    def _check_what_is_due(self) -> None:
        """Send the store each early segment whose version the tip has reached, and drop those that wait in vain.

        A segment counts as requested until its check has ended.
        """
        state = self._state
        pieces = self._pieces
        for index, (since, event) in list(self._early.items()):
            pieces.requested |= 1 << index
            if event.segment.position <= state.tip:
                del self._early[index]
                self._checking[index] = max(event.size, 1)
                state.actions.append(CheckSegment(event.peer, event.segment))
            elif state.pin is not None and event.segment.position > state.pin.seal.position:
                del self._early[index]  # no patch will take the tip there
                pieces.requested &= ~(1 << index)
            elif state.now > since + _HOLD_SECONDS:
                del self._early[index]
                self._resting_until[event.peer] = state.now + _HOLD_SECONDS
                pieces.requested &= ~(1 << index)
