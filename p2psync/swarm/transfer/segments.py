"""Fetching the segments that the tip lacks, each whole from one neighbour, and announcing them."""

from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.protocol.messages import Get, Have
from p2psync.protocol.records import MAX_CHUNKS, NOTHING
from p2psync.swarm.actions import CheckSegment
from p2psync.swarm.events import Outcome, SegmentArrived, SegmentChecked
from p2psync.swarm.state.pieces import Pieces
from p2psync.swarm.state.requests import Requests
from p2psync.swarm.state.swarm_state import Neighbour, PeerFault, SwarmState
from p2psync.swarm.transfer.fetching import Fetcher

_MAX_OUTSTANDING = 128  # segments asked for or waiting to be checked, so about as many MiB
_BESIDE_A_PATCH = 4  # segments yield to patches, but never stop: a steady stream of patches must not starve them
_HOLD_SECONDS = 30.0
_REST_SECONDS = 1.0
_ASK_SECONDS = 2.0


class SegmentFetcher(Fetcher[Pieces]):
    reach = MAX_CHUNKS  # newcomers that pick far apart have the most to give each other

    def __init__(self, context: SwarmState) -> None:
        super().__init__(context)
        self._pieces = Pieces(b"")
        self._checking: dict[int, int] = {}  # with the size of each
        self._early: dict[int, tuple[float, SegmentArrived]] = {}  # from a version that the tip has yet to reach
        self._resting_until: dict[str, float] = {}
        self._ask_at = 0.0

    @property
    def remaining(self) -> int:
        return self._pieces.lacking if self.wanted else 0

    def find(self, key: bytes) -> Pieces | None:
        return self._pieces if key == self._pieces.key else None

    def requests_to(self, neighbour: Neighbour) -> Requests:
        return neighbour.segments

    def offered_by(self, neighbour: Neighbour, pieces: Pieces) -> int:
        context = self._context
        status = neighbour.status
        if status.tip < context.holding.oldest_usable or self._resting_until.get(neighbour.peer, 0.0) > context.now:
            return 0
        if context.is_halted:
            return 0
        if (pin := context.pin) is not None and (pin.peer != neighbour.peer or pin.seal.position != context.tip):
            return 0
        is_whole = status.held >= context.holding.oldest_usable
        return (pieces.known if is_whole else pieces.holders[neighbour.peer]) & ~pieces.denied[neighbour.peer]

    def room(self) -> int:
        neighbours = self._context.neighbours.values()
        asked = sum(len(neighbour.segments.pending) for neighbour in neighbours)
        room = _MAX_OUTSTANDING - asked - len(self._checking) - len(self._early)
        return min(room, _BESIDE_A_PATCH - asked) if any(neighbour.chunks.pending for neighbour in neighbours) else room

    def handle_holding(self) -> None:
        holding = self._context.holding
        if holding.table != self._pieces.key or not holding.missing:
            self._forget_requests(self._pieces.key)
            self._pieces = Pieces(holding.table)
            self._checking = {}
            self._early = {}
            self._ask_at = 0.0
        if (pin := self._context.pin) is not None:
            self._resting_until.pop(pin.peer, None)  # it was rested for being too far ahead
        pieces = self._pieces
        present = bytearray(b"1" * holding.segments)
        self.wanted = [pieces] if holding.missing else []
        if holding.missing:
            for index in holding.missing:
                present[-1 - index] = ord("0")
            pieces.known = (1 << holding.segments) - 1
            pieces.have = int(present, 2)
            self.tick()

    def handle_connected(self, neighbour: Neighbour) -> None:
        if self.wanted:
            self._context.send(neighbour.peer, Get(self._pieces.key, [], 0))

    def tell_all(self, neighbour: Neighbour, key: bytes) -> None:
        if self.wanted and key == self._pieces.key:
            self._tell(neighbour.peer, self._pieces, self._pieces.have)

    def handle_have(self, neighbour: Neighbour, message: Have) -> None:
        if self.wanted and (pieces := self.find(message.key)):
            pieces.add_holder(neighbour.peer, message.pieces & pieces.known)
            self.request_from(neighbour)

    def handle_segment(self, neighbour: Neighbour, event: SegmentArrived) -> None:
        context = self._context
        pieces = self._pieces
        segment = event.segment
        index = event.segment.index
        if event.size > MAX_PAYLOAD_BYTES:
            raise PeerFault("it sent a segment that is longer than any can be")
        if not self._receive(neighbour, segment.table, index, event.size) or segment.table != pieces.key:
            return
        if context.is_halted:
            return
        if (pin := context.pin) is not None and pin.peer == neighbour.peer and pin.seal.position == context.tip:
            pin.misses += segment.position == NOTHING or segment.position > context.tip
        if segment.position == NOTHING:
            self._resting_until[neighbour.peer] = context.now + _REST_SECONDS
            pieces.forget_peer(neighbour.peer)
        elif pieces.have >> index & 1 or index in self._checking or index in self._early:
            context.counters.duplicates += 1
        else:
            self._early[index] = (context.now, event)
            self._check_what_is_due()
        self.request_from(neighbour)

    def handle_checked(self, event: SegmentChecked) -> None:
        context = self._context
        pieces = self._pieces
        bit = 1 << event.index
        size = self._checking.pop(event.index, event.mirrored_bytes) if event.table == pieces.key else 0
        if event.outcome is Outcome.DONE:
            context.counters.segments_received += 1
            context.counters.useful_bytes += event.mirrored_bytes or size
        else:
            context.counters.retransmissions += 1
            context.counters.bad_hashes += event.outcome is Outcome.BAD
            self._resting_until[event.peer] = context.now + _REST_SECONDS
        if size:
            pieces.requested &= ~bit
            if event.outcome is Outcome.DONE:
                pieces.have = pieces.have | bit
                pieces.piece_bytes = size
                context.has_news = True
        if neighbour := context.neighbours.get(event.peer):
            if event.outcome is not Outcome.RETRY:
                neighbour.judge_hash(event.outcome is Outcome.DONE)
            self.request_from(neighbour)

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        super().handle_disconnected(neighbour)
        self._pieces.forget_peer(neighbour.peer)
        self._resting_until.pop(neighbour.peer, None)

    def tell_news(self, neighbour: Neighbour) -> bool:
        pieces = self._pieces
        peer = neighbour.peer
        if not self.wanted or neighbour.status.held >= neighbour.status.tip:
            return False
        if news := pieces.have & ~(pieces.told[peer] | pieces.holders[peer]):
            self._tell(peer, pieces, news)
        return bool(news)

    def tick(self) -> None:
        if not self.wanted:
            return
        context = self._context
        self._expire()
        self._check_what_is_due()
        self.request_from_all()
        if context.now >= self._ask_at and (not self._ask_at or not self._pieces.requested):
            self._ask_at = context.now + _ASK_SECONDS
            self._pieces.avoided.clear()
            self._pieces.denied.clear()
            self._resting_until = {peer: at for peer, at in self._resting_until.items() if at > context.now}
            for neighbour in context.neighbours.values():
                self.handle_connected(neighbour)

    def _check_what_is_due(self) -> None:
        """A segment counts as requested until its check has ended."""
        context = self._context
        pieces = self._pieces
        for index, (since, event) in list(self._early.items()):
            pieces.requested |= 1 << index
            if event.segment.position <= context.tip:
                del self._early[index]
                self._checking[index] = max(event.size, 1)
                context.actions.append(CheckSegment(event.peer, event.segment))
            elif context.pin is not None and event.segment.position > context.pin.seal.position:
                del self._early[index]  # no patch will take the tip there
                pieces.requested &= ~(1 << index)
            elif context.now > since + _HOLD_SECONDS:
                del self._early[index]
                self._resting_until[event.peer] = context.now + _HOLD_SECONDS
                pieces.requested &= ~(1 << index)
