"""Scheduling uploads: whose request is served next, and which are refused so that they are made elsewhere."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

from p2psync.bounded import BoundedDict
from p2psync.protocol.messages import Get, Got, Piece, Refusal, is_table
from p2psync.protocol.records import MAX_CHUNK_BYTES, MIN_CHUNK_BYTES, NOTHING
from p2psync.swarm.actions import ServePiece
from p2psync.swarm.events import Sent
from p2psync.swarm.state.outbox import PieceInFlight, QueuedRequest
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.transfer.passing_on import ChunkPasser
from p2psync.swarm.transfer.super_seeding import SuperSeeder

MAX_QUEUED = 256  # requests from one neighbour

_REQUESTS_TURN = 8  # one piece in this many goes to a request, even while first copies wait
_SEGMENTS_SHARE = 1 / 10  # of the uplink, while a patch is on its way
_MOST_RESERVED_SECONDS = 1.0
_KEYS_COUNTED = 8
_PACING_SECONDS = 0.005  # waking for each piece would cost more
_MIN_RECEIPT_SECONDS = 0.5
_LONGEST_GUESS_SECONDS = 8.0
_LACKING_FLOOR = 10  # pieces; against this, how much more a neighbour lacks than the one that lacks least
_FEW_SOURCES_WEIGHT = 8
_CONSIDERED = 8  # of each neighbour's requests, the oldest
_MOST_PASSED_OVER = 64  # what neighbours say of their needs decides the order, but never starves one


@dataclass(slots=True)
class _Served:
    """What is known of the pieces of one patch, or of one table."""

    piece_bytes: int
    is_upper_bound: bool  # no piece has left yet to say how large they are
    copies: Counter[int] = field(default_factory=Counter)  # sent so far, by index


class Uploader:
    """Fills the uplink's window with the most useful pieces, within the user's upload limit.

    It chooses among the requests in each neighbour's `Outbox` and the pushes of `SuperSeeder` and `ChunkPasser`. A
    piece starts with a `ServePiece` action, has left at the `Sent` event, and ends with the neighbour's `Got`
    or is written off as lost. `Swarm` calls it for those events and messages, and at each tick.
    """

    def __init__(self, state: SwarmState, seeder: SuperSeeder, passer: ChunkPasser) -> None:
        self._state = state
        self._passer = passer
        self._seeder = seeder
        self._served = BoundedDict[bytes, _Served](_KEYS_COUNTED)
        self.deadline = math.inf  # when to `pump` again, if no event does
        self._turn = 0  # pieces started
        self._patch_until = 0.0  # until then, segments get only their share of the uplink
        self._segment_due_at = 0.0  # when that share next allows one

    @property
    def is_active(self) -> bool:
        outboxes = (neighbour.outbox for neighbour in self._state.neighbours.values())
        return self._seeder.position != NOTHING or any(it.chunks or it.segments or it.flights for it in outboxes)

    def handle_get(self, neighbour: Neighbour, message: Get, servable: int) -> None:
        """Queue or refuse each request. `servable` is the set of pieces that this node may have."""
        state = self._state
        outbox = neighbour.outbox
        key = message.key
        queue = outbox.segments if is_table(key) else outbox.chunks
        outbox.lacking = message.lacking
        if not is_table(key):
            self._keep_segments_out(key, message.lacking - len(message.indexes))
        for index in dict.fromkeys(message.indexes):
            if not servable >> index & 1:
                state.send(neighbour.peer, Refusal(key, index, "missing"))
            elif len(queue) >= MAX_QUEUED:
                state.send(neighbour.peer, Refusal(key, index, "busy"))
            elif (key, index) not in outbox.flights:
                queue.setdefault((key, index), QueuedRequest(state.now, max(message.holders, 1)))
        self.pump()

    def handle_sent(self, neighbour: Neighbour, event: Sent) -> None:
        """Replace the guess at a piece's size, now that it has left. A size of 0 means that nothing was sent."""
        state = self._state
        outbox = neighbour.outbox
        piece = (event.key, event.index)
        outbox.unsent = max(outbox.unsent - 1, 0)
        flight = outbox.flights.get(piece)
        if flight is not None and flight.left_at is None:
            state.upload_limit.spend(event.size - flight.size, state.now)
            if flight.is_counted:
                state.uplink.bytes_in_flight += event.size - flight.size
            flight.size = event.size
            flight.left_at = state.now
            neighbour.limits.earn(event.size)
            if not event.size:
                self._end(neighbour, piece)
            elif served := self._served.get(event.key):
                faded = 0 if served.is_upper_bound else served.piece_bytes * 7 // 8
                served.piece_bytes = max(event.size, faded)
                served.is_upper_bound = False
                if not is_table(event.key) or state.now > self._patch_until:
                    state.uplink.piece_bytes = served.piece_bytes
        self.pump()

    def handle_got(self, neighbour: Neighbour, message: Got) -> None:
        state = self._state
        outbox = neighbour.outbox
        piece = (message.key, message.index)
        if piece in outbox.flights:
            flight = self._end(neighbour, piece)
            if flight.is_counted:
                outbox.note_receipt(is_late=False)
            seconds = state.now - (flight.left_at or state.now)
            outbox.receipt_seconds += (seconds - outbox.receipt_seconds) / 4
            outbox.backoff.reset()
            state.uplink.delivered(flight.size, neighbour.round_trip.rtt, state.now)
            self.pump()

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        for piece in list(neighbour.outbox.flights):
            self._end(neighbour, piece)

    def tick(self) -> None:
        neighbours = self._state.neighbours.values()
        usual_timeout = 0.0
        for neighbour in neighbours:
            outbox = neighbour.outbox
            if outbox.flights:
                usual_timeout = usual_timeout or statistics.median_low(map(_receipt_timeout, neighbours))
                self._write_off_lost(neighbour, usual_timeout)
            for queue in (outbox.chunks, outbox.segments):
                if queue:
                    self._refuse_stale(neighbour, queue)
        self.pump()

    def pump(self) -> None:
        """Start pieces until the window is full, the upload limit is reached or nothing waits."""
        state = self._state
        uplink = state.uplink
        self.deadline = math.inf
        while state.upload_limit.allows(state.now):
            if state.now < uplink.paced_until:
                self.deadline = uplink.paced_until + _PACING_SECONDS
                return
            if not uplink.can_send:
                uplink.is_wanted = uplink.is_wanted or self._has_waiting()
                return
            choice = self._choose()
            if choice is None:
                return
            self._start(*choice)

    def _keep_segments_out(self, key: bytes, chunks_to_come: int) -> None:
        """Reserve the uplink for the chunks that a neighbour is about to ask for.

        A segment that filled a short gap between a patch's chunks would hold up the next several.
        """
        now = self._state.now
        uplink = self._state.uplink
        if uplink.bytes_per_second:
            size = self._served[key].piece_bytes if key in self._served else MIN_CHUNK_BYTES
            seconds = chunks_to_come * size / uplink.bytes_per_second
            self._patch_until = max(self._patch_until, now + min(seconds, _MOST_RESERVED_SECONDS))

    def _has_waiting(self) -> bool:
        idle = [it.outbox for it in self._state.neighbours.values() if it.outbox.can_send(it.data_connections)]
        return any(it.chunks or it.segments for it in idle) or (bool(idle) and self._seeder.position != NOTHING)

    def _choose(self) -> tuple[Neighbour, Piece] | None:
        """Choose the next piece. First copies go before requested chunks, and chunks before segments.

        Segments and requested chunks each have a small share in which they go first, so that neither starves.
        """
        now = self._state.now
        choice = self._colleagues_request()
        if choice is None and now >= self._segment_due_at:
            choice = self._best_request(of_segments=True)
        if choice is None and self._turn % _REQUESTS_TURN == 0:
            choice = self._best_request(of_segments=False)
        if choice is None:
            choice = self._seeder.next_push() or self._passer.next_push()
        if choice is None:
            choice = self._best_request(of_segments=False)
        if choice is None and now > self._patch_until:
            choice = self._best_request(of_segments=True)
        return choice

    def _colleagues_request(self) -> tuple[Neighbour, Piece] | None:
        """A chunk for another of the trainer's nodes. The seal waits for those, and they do not cross the uplink."""
        for neighbour in filter(None, map(self._state.neighbours.get, self._state.colleagues)):
            if neighbour.outbox.chunks and neighbour.outbox.can_send(neighbour.data_connections):
                return neighbour, next(iter(neighbour.outbox.chunks))
        return None

    def _best_request(self, of_segments: bool) -> tuple[Neighbour, Piece] | None:
        """A piece that few others have and this node has seldom sent, for a neighbour that lacks much and is fast.

        One that has hardly anybody else to ask, like a node behind a strict NAT, goes before those that have.
        """
        best = None
        best_score = -1.0
        own_rate = self._state.uplink.bytes_per_second
        waiting = []
        for neighbour in self._state.neighbours.values():
            queue = neighbour.outbox.segments if of_segments else neighbour.outbox.chunks
            if queue and neighbour.outbox.can_send(neighbour.data_connections) and not neighbour.is_silent:
                waiting.append((neighbour, queue))
        least = min([neighbour.outbox.lacking for neighbour, _ in waiting], default=0)
        for neighbour, queue in waiting:
            outbox = neighbour.outbox
            rate = neighbour.status.uplink
            speed = min(max(rate / own_rate, 0.1), 10) if rate and own_rate else 1
            need = (outbox.lacking - least + _LACKING_FLOOR) * speed**0.5
            if neighbour.has_few_sources and neighbour.peer not in self._state.site.mates:
                need *= _FEW_SOURCES_WEIGHT
            if not neighbour.limits.repeats.has_some(self._state.now):
                need = 0  # it keeps asking for what it has been given, so it gets what nobody else wants
            elif outbox.passed_over >= _MOST_PASSED_OVER:
                return neighbour, next(iter(queue))
            outbox.passed_over += 1
            for piece, request in islice(queue.items(), _CONSIDERED):
                score = need / (request.holders**2 * (1 + self._copies_of(piece)) ** 0.5)
                if score > best_score:
                    best = (neighbour, piece)
                    best_score = score
        return best

    def _copies_of(self, piece: Piece) -> int:
        served = self._served.get(piece[0])
        return 0 if served is None else served.copies.get(piece[1], 0)

    def _start(self, neighbour: Neighbour, piece: Piece) -> None:
        state = self._state
        outbox = neighbour.outbox
        key, index = piece
        queue = outbox.segments if is_table(key) else outbox.chunks
        queue.pop(piece, None)
        if piece in outbox.flights:
            return
        if outbox.note_given(piece):
            neighbour.limits.repeats.charge(state.now)
        if key not in self._served:
            # Too low a guess would let a burst past a limit. The first piece to leave corrects it.
            is_cautious = is_table(key) or state.upload_limit.rate is not None
            guess = MAX_CHUNK_BYTES if is_cautious else state.uplink.piece_bytes
            self._served[key] = _Served(guess, is_upper_bound=is_cautious)
        served = self._served[key]
        served.copies[index] += 1
        self._turn += 1
        size = served.piece_bytes
        outbox.flights[piece] = PieceInFlight(size, state.now)
        outbox.unsent += 1
        if is_table(key):
            rate = state.uplink.bytes_per_second
            gap = min(size / rate / _SEGMENTS_SHARE, 2.0) if rate else 1.0
            self._segment_due_at = state.now + gap
        state.uplink.add(size, state.now)
        state.upload_limit.spend(size, state.now)
        state.actions.append(ServePiece(neighbour.peer, key, index))

    def _end(self, neighbour: Neighbour, piece: Piece) -> PieceInFlight:
        flight = neighbour.outbox.flights.pop(piece)
        if flight.is_counted:
            self._state.uplink.remove(flight.size)
        return flight

    def _write_off_lost(self, neighbour: Neighbour, usual_timeout: float) -> None:
        """Give up the pieces whose receipt is overdue, and stop counting stalled ones against the window.

        A neighbour can stretch its own timeout, so that of the others bounds how long it takes up the window.
        """
        state = self._state
        outbox = neighbour.outbox
        timeout = _receipt_timeout(neighbour)
        patience = 4 * min(timeout, usual_timeout)
        lost = [piece for piece, it in outbox.flights.items() if it.left_at and state.now > it.left_at + timeout]
        for piece in lost:
            if self._end(neighbour, piece).is_counted:
                outbox.note_receipt(is_late=True)
            state.send(neighbour.peer, Refusal(*piece, "lost"))
        if lost:
            outbox.backoff.fail()  # in case they were only slow
        for flight in outbox.flights.values():
            if flight.is_counted and (neighbour.is_silent or state.now > flight.started_at + patience):
                outbox.note_receipt(is_late=True)
                flight.is_counted = False  # a stalled connection uses none of the uplink
                state.uplink.remove(flight.size)

    def _refuse_stale(self, neighbour: Neighbour, queue: dict[Piece, QueuedRequest]) -> None:
        """Refuse the requests that have waited too long, so that the neighbour asks elsewhere.

        What only waits for the neighbour's own busy connections stays, so that they never run dry.
        """
        state = self._state
        patience = neighbour.round_trip.rtt + 2 * state.uplink.piece_seconds + 0.025
        kept = 0 if neighbour.outbox.can_send(neighbour.data_connections) else neighbour.data_connections
        for piece in [piece for piece, it in queue.items() if state.now > it.asked_at + patience][kept:]:
            del queue[piece]
            state.send(neighbour.peer, Refusal(*piece, "busy"))


def _receipt_timeout(neighbour: Neighbour) -> float:
    """How long after a piece has left its `Got` may take."""
    measured = neighbour.outbox.receipt_seconds
    receipt = max(measured, min(measured * neighbour.outbox.backoff.delay, _LONGEST_GUESS_SECONDS))
    return max(4 * receipt, 4 * neighbour.round_trip.rtt, _MIN_RECEIPT_SECONDS)
