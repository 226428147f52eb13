"""The order in which a trainer makes a version: reserve a position, encode, announce the seal, commit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, assert_never

from msgspec.structs import asdict

from p2psync.errors import Error, NetworkError
from p2psync.protocol.messages import MAX_REASON_LENGTH, SIGNER, Abort, Encoded, Prepared
from p2psync.protocol.records import NOTHING, Header, IndexedHeader, Position, Seal
from p2psync.swarm import events
from p2psync.swarm.actions import BeginTerm, CommitDraft, Encode, Refuse, Reserve
from p2psync.swarm.peers.mesh import Mesh
from p2psync.swarm.state.swarm_state import SwarmState
from p2psync.swarm.status import TermPhase, TermStatus
from p2psync.swarm.sync.publisher_term import PublisherTerm
from p2psync.swarm.sync.signing import POLL_SECONDS, Signing
from p2psync.swarm.transfer.chunks import ChunkExchange
from p2psync.swarm.transfer.super_seeding import SuperSeeder

_LISTENING_CHECK_SECONDS = 0.05
_INDEXED_SECONDS = 600.0  # after the last sign of a partial worker, which may only be restarting


class Audience(NamedTuple):
    """What the workers' reports say about how to encode a patch."""

    bytes_per_second: int | None  # at which patches reach the slower ones
    has_partial: bool


@dataclass
class _Attempt:
    """The version that is being made."""

    header: Header
    parent: Seal | None
    reserves: Position  # the header's, except that a handover repeats an earlier number


class PublishSequence:
    """Leads a trainer's driver through one version at a time, and through the handover that may begin its term.

        the driver's event                  the action that answers it
        PublishRequested                    Reserve, or Refuse
        HandoverRequested                   Reserve, or none if no handover is due
        Reserved                            Encode
        Produced, with the seal             CommitDraft
        PublishEnded, after any of these    none

    At a signer, `Signing` fills in the steps between `Encode` and the seal.

    So a position is on disk before anything is signed for it, and a seal is on disk before the weights move.
    It owns the attempt under way, and moves the `PublisherTerm` through its phases. Only `Swarm` calls it.
    """

    def __init__(
        self,
        state: SwarmState,
        swarm_id: bytes,
        term: PublisherTerm,
        mesh: Mesh,
        chunks: ChunkExchange,
        seeder: SuperSeeder,
        audience: Callable[[], Audience],
    ) -> None:
        self._chunks = chunks
        self._seeder = seeder
        self._signing: Signing | None = None
        self._sealed = b""  # the last attempt that was
        self._indexed_until = -math.inf
        self._state = state
        self._swarm_id = swarm_id
        self._term = term
        self._mesh = mesh
        self._audience = audience
        self._attempt: _Attempt | None = None
        self.deadline = state.now  # for the next `tick`

    def status(self) -> TermStatus:
        return TermStatus(self._term.phase, self._term.reserved, self._obstacle())

    def tick(self) -> None:
        """Begins the term, if the trainer has now heard enough. Later, it polls a signer's owners."""
        if self._signing is not None:
            self._signing.poll()
            self.deadline = self._state.now + POLL_SECONDS
            return
        self._term.listen(self._mesh.untried())
        if self._term.phase is TermPhase.HANDOVER:
            self._state.actions.append(BeginTerm())
            self.deadline = math.inf
        else:
            self.deadline = self._state.now + _LISTENING_CHECK_SECONDS

    def handle(self, event: events.PublishEvent) -> None:
        match event:
            case events.HandoverRequested():
                self._begin_handover(event)
            case events.PublishRequested():
                self._begin_version(event)
            case events.Reserved():
                self._encode()
            case events.OwnersStarted():
                self._begin_signing(event)
            case events.RootComputed():
                assert self._signing is not None
                self._signing.handle_root(event)
            case events.PublishEnded(failure):
                self._end(failure)
            case _:
                assert_never(event)

    def handle_message(self, peer: str, message: Encoded | Prepared | Abort) -> None:
        if self._signing is not None and message.attempt == self._signing.attempt:
            self._signing.handle_message(peer, message)
        elif isinstance(message, Prepared) and all(it.attempt != message.attempt for it in self._state.store.log):
            self._state.send(peer, Abort(message.attempt, "the signer gave it up"))

    def review(self) -> None:
        if self._signing is not None:
            self._signing.review()

    def handle_sealed(self, seal: Seal) -> None:
        if self._attempt is not None and self._attempt.header.attempt == seal.attempt:
            self._sealed = seal.attempt
            self._state.actions.append(CommitDraft())

    def _begin_signing(self, event: events.OwnersStarted) -> None:
        attempt = self._attempt
        assert attempt is not None
        key = self._term.credentials.key
        self._signing = Signing(self._state, self._chunks, self._seeder, attempt.header, attempt.parent, key, event)
        self.deadline = self._state.now + POLL_SECONDS

    def _end(self, failure: str) -> None:
        state = self._state
        if self._attempt is not None and self._attempt.header.attempt != self._sealed:
            for peer in state.colleagues:
                state.send(peer, Abort(self._attempt.header.attempt, failure[:MAX_REASON_LENGTH]))
        self._attempt = None
        self._signing = None
        self.deadline = math.inf
        state.own_transfer = None
        self._term.activate()

    def _needs_index(self, parent: Seal | None) -> bool:
        """Whether the next patch has format 2. A trainer that has just started goes on as it was."""
        now = self._state.now
        is_resuming = self._indexed_until == -math.inf and parent is not None and parent.is_indexed
        if self._audience().has_partial or is_resuming:
            self._indexed_until = now + _INDEXED_SECONDS
        return self._state.share_name == SIGNER or now < self._indexed_until

    def _begin_handover(self, event: events.HandoverRequested) -> None:
        position = self._term.handover_position()
        held = event.held
        if held is None or position is None or self._obstacle() is not None:
            return
        header = self._header(event.attempt, position, held, held.header.model_bytes)
        self._reserve(_Attempt(header, held, self._term.last_used(event.floor)))

    def _begin_version(self, event: events.PublishRequested) -> None:
        assert self._term.phase is TermPhase.ACTIVE
        obstacle = self._obstacle()
        if obstacle is not None:
            self._state.actions.append(Refuse(obstacle))
            return
        last = self._term.last_used(event.floor)
        position = last._replace(version=last.version + 1)
        header = self._header(event.attempt, position, event.held, event.model_bytes)
        self._state.colleagues = event.owners  # who must hear of a failure, even before they are all started
        if self._needs_index(event.held):
            header = IndexedHeader(**asdict(header), table=event.table)
        self._reserve(_Attempt(header, event.held, position))

    def _reserve(self, attempt: _Attempt) -> None:
        self._attempt = attempt
        self._state.actions.append(Reserve(attempt.reserves))

    def _encode(self) -> None:
        attempt = self._attempt
        assert attempt is not None
        self._term.note_reserved(attempt.reserves)
        key = self._term.credentials.key
        self._state.actions.append(Encode(attempt.header, attempt.parent, key, self._audience().bytes_per_second))

    def _header(self, attempt: bytes, position: Position, parent: Seal | None, model_bytes: int) -> Header:
        parent_position = NOTHING if parent is None else parent.position
        parent_root = b"" if parent is None else parent.root
        grant = self._term.credentials.raw_grant
        return Header(self._swarm_id, attempt, position, parent_position, parent_root, model_bytes, grant)

    def _obstacle(self) -> Error | None:
        """The term's, with the reason why no peer answers if that is the cause."""
        obstacle = self._term.obstacle()
        if isinstance(obstacle, NetworkError) and (problem := self._mesh.problem()):
            return NetworkError(f"{problem[0]}; {obstacle}")
        return obstacle
