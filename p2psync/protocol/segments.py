"""Fetching the segments that the tip lacks, each whole from one neighbour."""

from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.protocol.actions import CheckSegment
from p2psync.protocol.context import Context, Neighbour, PeerFault
from p2psync.protocol.events import Outcome, SegmentChecked
from p2psync.protocol.messages import GetSegments, SegmentData
from p2psync.protocol.records import NOTHING

_MAX_OUTSTANDING = 128  # segments asked for or waiting to be checked, so about as many MiB
_HOLD_SECONDS = 30.0
_REST_SECONDS = 1.0


class SegmentFetcher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._table = b""
        self._missing: set[int] = set()
        self._unasked: list[int] = []  # a stack
        self._checking: set[int] = set()
        self._early: dict[int, tuple[float, str, SegmentData]] = {}  # from a version that the tip has yet to reach
        self._resting_until: dict[str, float] = {}

    @property
    def remaining(self) -> int:
        return len(self._missing)

    def handle_holding(self) -> None:
        context, holding = self._context, self._context.holding
        if holding.table != self._table:
            self._table = holding.table
            self._checking.clear()
            self._early.clear()
            for neighbour in context.neighbours.values():
                neighbour.segments.pending.clear()
        self._missing = set(holding.missing)
        self._unasked = sorted(self._missing - self._outstanding(), reverse=True)
        self.tick()

    def handle_segment(self, neighbour: Neighbour, message: SegmentData) -> None:
        context, index = self._context, message.index
        if len(message.payload) > MAX_PAYLOAD_BYTES:
            raise PeerFault("it sent a segment that is longer than any can be")
        was_pending = index in neighbour.segments.pending
        if message.table != self._table or not neighbour.segments.answered(index, context.now):
            return
        if message.position == NOTHING:
            self._resting_until[neighbour.peer] = context.now + _REST_SECONDS
            if was_pending:
                self._unasked.append(index)
        elif index in self._missing and index not in self._checking:
            self._early[index] = (context.now, neighbour.peer, message)
            self._check_what_is_due()
        self._request()

    def handle_checked(self, event: SegmentChecked) -> None:
        if event.table != self._table:
            return
        context = self._context
        self._checking.discard(event.index)
        if event.outcome is Outcome.DONE:
            context.counters.segments_received += 1
            self._missing.discard(event.index)
        else:
            context.counters.retransmissions += 1
            context.counters.bad_hashes += event.outcome is Outcome.BAD
            self._resting_until[event.peer] = context.now + _REST_SECONDS
            self._unasked.append(event.index)
        if event.outcome is not Outcome.RETRY and (neighbour := context.neighbours.get(event.peer)):
            neighbour.judge_hash(event.outcome is Outcome.DONE)
        self._request()

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        self._unasked += neighbour.segments.pending
        self._resting_until.pop(neighbour.peer, None)

    def tick(self) -> None:
        context = self._context
        for neighbour in context.neighbours.values():
            if late := neighbour.segments.expire(context.now):
                context.counters.retransmissions += len(self._missing.intersection(late))
                self._resting_until[neighbour.peer] = context.now + _REST_SECONDS
                self._unasked += late
        self._check_what_is_due()
        self._request()

    def _outstanding(self) -> set[int]:
        pending = (neighbour.segments.pending for neighbour in self._context.neighbours.values())
        return self._checking.union(self._early, *pending)

    def _check_what_is_due(self) -> None:
        context = self._context
        for index, (since, peer, message) in list(self._early.items()):
            if message.position <= context.tip:
                del self._early[index]
                self._checking.add(index)
                context.actions.append(CheckSegment(peer, message))
            elif context.now > since + _HOLD_SECONDS:
                del self._early[index]
                self._resting_until[peer] = context.now + _HOLD_SECONDS
                self._unasked.append(index)

    def _request(self) -> None:
        if not self._unasked:
            return
        context, outstanding = self._context, self._outstanding()
        for neighbour in sorted(context.neighbours.values(), key=lambda neighbour: neighbour.segments.delay):
            is_resting = self._resting_until.get(neighbour.peer, 0.0) > context.now
            if is_resting or neighbour.status.held < context.holding.oldest_usable:
                continue
            # Segments yield to patches, but never stop: a steady stream of patches must not starve them.
            room = 1 - len(neighbour.segments.pending) if neighbour.chunks.pending else neighbour.segments.room
            picked: list[int] = []
            while self._unasked and len(picked) < room and len(outstanding) < _MAX_OUTSTANDING:
                index = self._unasked.pop()
                if index in self._missing and index not in outstanding:
                    outstanding.add(index)
                    neighbour.segments.sent(index, context.now)
                    picked.append(index)
            if picked:
                context.send(neighbour.peer, GetSegments(self._table, picked))
