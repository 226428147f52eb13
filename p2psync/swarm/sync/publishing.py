"""The order in which a trainer makes a version: reserve a position, encode, announce the seal, commit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

from p2psync.errors import Error, NetworkError
from p2psync.protocol.records import NOTHING, Header, Position, Seal
from p2psync.swarm import events
from p2psync.swarm.actions import BeginTerm, CommitDraft, Encode, Refuse, Reserve
from p2psync.swarm.peers.mesh import Mesh
from p2psync.swarm.state.swarm_state import SwarmState
from p2psync.swarm.status import TermPhase, TermStatus
from p2psync.swarm.sync.publisher_term import PublisherTerm

_LISTENING_CHECK_SECONDS = 0.05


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

    So a position is on disk before anything is signed for it, and a seal is on disk before the weights move.
    It owns the attempt under way, and moves the `PublisherTerm` through its phases. Only `Swarm` calls it.
    """

    def __init__(
        self,
        state: SwarmState,
        swarm_id: bytes,
        term: PublisherTerm,
        mesh: Mesh,
        swarm_throughput: Callable[[], int | None],
    ) -> None:
        self._state = state
        self._swarm_id = swarm_id
        self._term = term
        self._mesh = mesh
        self._swarm_throughput = swarm_throughput
        self._attempt: _Attempt | None = None
        self.deadline = state.now  # for the next `tick`

    def status(self) -> TermStatus:
        return TermStatus(self._term.phase, self._term.reserved, self._obstacle())

    def tick(self) -> None:
        """Begins the term, if the trainer has now heard enough."""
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
            case events.PublishEnded():
                self._attempt = None
                self._term.activate()
            case _:
                assert_never(event)

    def handle_sealed(self, seal: Seal) -> None:
        if self._attempt is not None and self._attempt.header.attempt == seal.attempt:
            self._state.actions.append(CommitDraft())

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
        self._reserve(_Attempt(header, event.held, position))

    def _reserve(self, attempt: _Attempt) -> None:
        self._attempt = attempt
        self._state.actions.append(Reserve(attempt.reserves))

    def _encode(self) -> None:
        attempt = self._attempt
        assert attempt is not None
        self._term.note_reserved(attempt.reserves)
        key = self._term.credentials.key
        self._state.actions.append(Encode(attempt.header, attempt.parent, key, self._swarm_throughput()))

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
