"""Joining the swarm's calls to this host's clients: a trainer's that make them, and an engine's that perform them."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from p2psync.protocol.records import ATTEMPT_BYTES, NOTHING, Position
from p2psync.swarm import actions, events


class _Attendant:
    """What a client's `Attendant` has said that it serves."""

    def __init__(self, is_engine: bool, slots: int) -> None:
        self.is_engine = is_engine
        self.slots = slots
        self.serving = NOTHING
        self.failure = ""


class RpcRouter:
    def __init__(self, report: Callable[[events.Event], None]) -> None:
        self._report = report
        self._attendants: list[_Attendant] = []
        self._waiting: dict[bytes, bytes] = {}  # calls to this node, the oldest first
        self._at_work: dict[bytes, trio.CancelScope] = {}
        self._has_calls = trio.lowlevel.ParkingLot()
        self._returns: dict[bytes, trio.MemorySendChannel[bytes | None]] = {}

    @property
    def engine_failure(self) -> str:
        """Why this host's engine serves nothing. Empty unless it has failed."""
        return next((attendant.failure for attendant in self._attendants if attendant.failure), "")

    def carry_out(self, action: actions.CallAction) -> None:
        if isinstance(action, actions.Perform):
            self._waiting[action.id] = action.payload
            self._has_calls.unpark_all()
        elif isinstance(action, actions.Abandon):
            self._waiting.pop(action.id, None)
            if (scope := self._at_work.get(action.id)) is not None:
                scope.cancel()
        elif (caller := self._returns.pop(action.id, None)) is not None:
            caller.send_nowait(action.payload)

    async def call(self, node: bytes, payload: bytes) -> bytes | None:
        """None if the call was lost."""
        id_ = secrets.token_bytes(ATTEMPT_BYTES)
        self._returns[id_], answers = trio.open_memory_channel[bytes | None](1)
        try:
            self._report(events.Calling(id_, node, payload))
            return await answers.receive()
        finally:
            if self._returns.pop(id_, None) is not None:
                self._report(events.HungUp(id_))

    async def next_call(self) -> tuple[bytes, bytes]:
        while not self._waiting:
            await self._has_calls.park()
        id_ = next(iter(self._waiting))
        return id_, self._waiting.pop(id_)

    @contextmanager
    def unless_abandoned(self, id_: bytes) -> Iterator[None]:
        try:
            with trio.CancelScope() as self._at_work[id_]:
                yield
        finally:
            del self._at_work[id_]

    def answer(self, id_: bytes, payload: bytes) -> None:
        self._report(events.Performed(id_, payload))

    @contextmanager
    def attended(self, is_engine: bool, slots: int) -> Iterator[Callable[[Position, str], None]]:
        """Gives the function by which the client says what it serves."""
        attendant = _Attendant(is_engine, slots)

        def serves(position: Position, failure: str) -> None:
            attendant.serving = position
            attendant.failure = failure
            self._tell()

        self._attendants.append(attendant)
        try:
            yield serves
        finally:
            self._attendants.remove(attendant)
            self._tell()
            while self._waiting and not any(other.slots for other in self._attendants):
                self.answer(self._waiting.popitem()[0], b"")

    def _tell(self) -> None:
        """An engine speaks for its own workers. Without one, the host serves what its slowest client has applied."""
        counted = [it for it in self._attendants if it.is_engine] or [
            it for it in self._attendants if it.serving != NOTHING
        ]
        serving = min((it.serving for it in counted), default=NOTHING)
        self._report(events.Serving(serving, sum(it.slots for it in counted)))
