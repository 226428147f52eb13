"""Calls from the trainer to one node. They go back along the way that its reports came, and its answer retraces them.

Nothing is sent twice: a call that falls silent is reported as lost, and its caller asks another node.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import assert_never

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from p2psync.protocol.call_records import URGENT_BYTES, Answer, Assembler, Call, CallPiece, cut, open_answer, open_call
from p2psync.protocol.messages import AnswerData, CallData
from p2psync.protocol.records import public_key_of, sign, swarm_id
from p2psync.swarm import events
from p2psync.swarm.actions import Abandon, Forward, Perform, Return
from p2psync.swarm.config import SwarmConfig
from p2psync.swarm.rpc.reports import Reporter
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.sync.publisher_term import PublisherTerm
from p2psync.swarm.sync.seal_history import SealHistory

MAX_CALLS = 8192  # that a node makes, forwards or works on at once
LOST_SECONDS = 6.0

_HEARTBEAT_SECONDS = 1.0
_IDLE_SECONDS = 30.0
_REMEMBER_SECONDS = 150.0  # longer than a report's serial stays fresh
_LINGER_SECONDS = 120.0  # for a call or its answer to drain through slow links
_MAX_BACKLOG = 1024


@dataclass
class _CallProgress:
    """The pieces and heartbeats of one call that have passed, and when the last new one did."""

    heard_at: float
    _pieces: set[tuple[type, int]] = field(default_factory=set)
    _last_heartbeat: int = -1

    def add(self, piece: CallPiece, now: float) -> bool:
        """Notes a piece, and returns whether it is new. A repeat is no sign of life."""
        if piece.count and (type(piece), piece.index) not in self._pieces:
            self._pieces.add((type(piece), piece.index))
        elif not piece.count and piece.index > self._last_heartbeat:
            self._last_heartbeat = piece.index
        else:
            return False
        self.heard_at = now
        return True


@dataclass
class _OutgoingCall:
    """A call that this trainer has made."""

    hang_up: Call  # not yet signed
    via: str
    progress: _CallProgress
    answer: Assembler = field(default_factory=Assembler)


@dataclass
class _ForwardedCall:
    """A call that passes through this node."""

    node: bytes
    came_from: str
    onward: str
    progress: _CallProgress


@dataclass
class _IncomingCall:
    """A call to this node."""

    came_from: str
    heartbeat_at: float
    give_up_at: float
    call: Assembler = field(default_factory=Assembler)
    heartbeats: int = 0


class Calls:
    """Makes, forwards and takes calls, and owns the table of each kind. Only `Swarm` calls it.

    A call and its answer are cut into signed pieces. A piece with a count of 0 carries no data: from the node it is a
    heartbeat, sent each second while it works, and from the trainer it hangs up. The trainer hangs up when it has the
    answer, when its caller has gone, or when the heartbeats stop. An id that has ended is remembered, against replays.
    """

    def __init__(
        self,
        state: SwarmState,
        history: SealHistory,
        reporter: Reporter,
        config: SwarmConfig,
        term: PublisherTerm | None,
    ) -> None:
        self._state = state
        self._history = history
        self._reporter = reporter
        self.take_identity(config.identity)
        self._root_key = config.root_key
        self._swarm = swarm_id(config.root_key)
        self._term = term
        self._outgoing: dict[bytes, _OutgoingCall] = {}
        self._forwarded: dict[bytes, _ForwardedCall] = {}
        self._incoming: dict[bytes, _IncomingCall] = {}
        self._backlog: deque[tuple[CallPiece, Forward]] = deque()
        self._ended: dict[bytes, float] = {}  # with when to forget each, the oldest first

    def take_identity(self, identity: Ed25519PrivateKey) -> None:
        self._identity = identity
        self._key = public_key_of(identity)

    def handle(self, event: events.CallEvent) -> None:
        match event:
            case events.Calling():
                self._make(event)
            case events.HungUp():
                self._hang_up(event.id)
            case events.Performed():
                if incoming := self._incoming.get(event.id):
                    incoming.give_up_at = self._state.now + _LINGER_SECONDS
                    pieces = cut(event.payload)
                    for index, data in enumerate(pieces):
                        self._answer(event.id, incoming, index, len(pieces), data)
            case _:
                assert_never(event)

    def handle_call(self, neighbour: Neighbour, message: CallData) -> None:
        if not neighbour.limits.records.take(self._state.now):
            return
        call = open_call(message.record, self._root_key)
        if call.id in self._ended or call.id in self._outgoing or not self._is_from_the_trainer(call):
            return
        if call.node == self._key:
            self._take(neighbour, call)
        else:
            self._forward(neighbour, call)

    def handle_answer(self, neighbour: Neighbour, message: AnswerData) -> None:
        state = self._state
        if not neighbour.limits.records.take(state.now):
            return
        answer = open_answer(message.record, self._root_key)
        outgoing = self._outgoing.get(answer.id)
        route = self._forwarded.get(answer.id)
        if outgoing and outgoing.hang_up.node == answer.node:
            outgoing.progress.add(answer, state.now)
            if (payload := outgoing.answer.add(answer)) is not None:
                state.actions.append(Return(answer.id, payload))
                self._hang_up(answer.id)
        elif route and route.node == answer.node:
            is_new = route.progress.add(answer, state.now)
            if is_new:
                self._send(route.came_from, answer)

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        for id_ in [id_ for id_, outgoing in self._outgoing.items() if outgoing.via == neighbour.peer]:
            self._lose(id_)
        for id_ in [id_ for id_, incoming in self._incoming.items() if incoming.came_from == neighbour.peer]:
            self._abandon(id_)

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def release(self) -> None:
        """Sends as much of the backlog as the user's limit on uploads allows."""
        state = self._state
        while self._backlog and state.upload_limit.allows(state.now):
            piece, action = self._backlog.popleft()
            if piece.id not in self._ended:
                state.upload_limit.spend(len(piece.raw), state.now)
                state.actions.append(action)

    def tick(self) -> None:
        """Ends the calls that have fallen silent, and sends the heartbeats that are due."""
        now = self._state.now
        for id_ in [id_ for id_, outgoing in self._outgoing.items() if now > outgoing.progress.heard_at + LOST_SECONDS]:
            self._lose(id_)
        for id_ in [id_ for id_, route in self._forwarded.items() if now > route.progress.heard_at + _IDLE_SECONDS]:
            del self._forwarded[id_]
            self._end(id_)
        for id_, incoming in list(self._incoming.items()):
            if now > incoming.give_up_at:
                self._abandon(id_)
            elif now >= incoming.heartbeat_at:
                incoming.heartbeat_at = now + _HEARTBEAT_SECONDS
                incoming.heartbeats += 1
                self._answer(id_, incoming, incoming.heartbeats, 0, b"")
        while self._ended and next(iter(self._ended.values())) < now:
            del self._ended[next(iter(self._ended))]

    def _is_from_the_trainer(self, call: Call) -> bool:
        head = self._history.head
        if head is None or call.term > head.position.term:
            return True
        return call.term == head.position.term and call.grant == head.header.grant and self._history.fork is None

    def _make(self, event: events.Calling) -> None:
        route = self._reporter.route_to(event.node)
        term = self._term
        if route is None or term is None or len(self._outgoing) >= MAX_CALLS:
            self._state.actions.append(Return(event.id, None))
            return
        via, serial = route
        pieces = cut(event.payload)
        authority = serial, *term.reserved.term, term.credentials.raw_grant
        for index, data in enumerate(pieces):
            call = Call(b"", self._swarm, event.id, event.node, index, len(pieces), data, *authority)
            self._send(via, sign(call, term.credentials.key))
        self._outgoing[event.id] = _OutgoingCall(
            replace(call, index=0, count=0, data=b""), via, _CallProgress(self._state.now)
        )

    def _hang_up(self, id_: bytes) -> None:
        if (outgoing := self._outgoing.pop(id_, None)) and self._term is not None:
            self._send(outgoing.via, sign(outgoing.hang_up, self._term.credentials.key))
            self._end(id_)

    def _lose(self, id_: bytes) -> None:
        self._state.actions.append(Return(id_, None))
        self._hang_up(id_)

    def _forward(self, neighbour: Neighbour, call: Call) -> None:
        now = self._state.now
        if call.id not in self._forwarded:
            onward = self._reporter.route_to(call.node)
            if onward is None or len(self._forwarded) >= MAX_CALLS:
                return
            self._forwarded[call.id] = _ForwardedCall(call.node, neighbour.peer, onward[0], _CallProgress(now))
        route = self._forwarded[call.id]
        if not call.count:
            del self._forwarded[call.id]
            self._end(call.id)
        if not call.count or route.progress.add(call, now):
            self._send(route.onward, call)

    def _take(self, neighbour: Neighbour, call: Call) -> None:
        state = self._state
        if not call.count:
            self._abandon(call.id)
            return
        if call.id not in self._incoming:
            if not self._reporter.slots or not self._reporter.is_fresh(call.serial) or len(self._incoming) >= MAX_CALLS:
                return
            self._incoming[call.id] = _IncomingCall(neighbour.peer, state.now, state.now + _LINGER_SECONDS)
        incoming = self._incoming[call.id]
        if (payload := incoming.call.add(call)) is not None:
            incoming.give_up_at = math.inf
            state.actions.append(Perform(call.id, payload))

    def _abandon(self, id_: bytes) -> None:
        if self._incoming.pop(id_, None):
            self._state.actions.append(Abandon(id_))
        self._end(id_)

    def _end(self, id_: bytes) -> None:
        self._ended.setdefault(id_, self._state.now + _REMEMBER_SECONDS)

    def _answer(self, id_: bytes, incoming: _IncomingCall, index: int, count: int, data: bytes) -> None:
        self._send(
            incoming.came_from, sign(Answer(b"", self._swarm, id_, self._key, index, count, data), self._identity)
        )

    def _send(self, peer: str, piece: CallPiece) -> None:
        """Sends a small piece at once, and a large one as bulk data, so that heartbeats never wait behind it."""
        message = CallData(piece.raw) if isinstance(piece, Call) else AnswerData(piece.raw)
        if len(piece.data) <= URGENT_BYTES:
            self._state.send(peer, message)
        elif len(self._backlog) < _MAX_BACKLOG:
            self._backlog.append((piece, Forward(peer, message)))
            self.release()
