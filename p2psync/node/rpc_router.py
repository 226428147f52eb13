"""Routes rollout calls between the swarm and this host: the scheduler makes them, and an engine answers them."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import assert_never

import trio

from p2psync.protocol.offers import Offer
from p2psync.protocol.records import ATTEMPT_BYTES, NOTHING, Position
from p2psync.swarm import actions, events


@dataclass(eq=False)
class _ServingClient:
    """What one client's `EngineSession` has told the node."""

    is_engine: bool
    slots: int  # how many calls it answers at once
    serving: Position = NOTHING
    failure: str = ""
    offer: Offer = field(default_factory=Offer)


class RpcRouter:
    """Matches the swarm's calls with whoever makes or answers them, and tells the swarm what this host serves.

    An outgoing call lasts for one `call`. An incoming call is *waiting* until a client takes it with `next_call`, and
    is then *running* until `answer`. The driver passes it the swarm's actions, the scheduler makes calls, and the
    control server does the rest.
    """

    def __init__(self, report: Callable[[events.Event], None]) -> None:
        self._report = report
        self._clients: list[_ServingClient] = []
        self._outgoing: dict[bytes, trio.MemorySendChannel[bytes | None]] = {}  # by call id; takes the answer
        self._waiting: dict[bytes, bytes] = {}  # payloads by call id, the oldest first
        self._running: dict[bytes, trio.CancelScope] = {}  # by call id
        self._has_waiting = trio.lowlevel.ParkingLot()

    @property
    def engine_failure(self) -> str:
        """Why this host's engine serves nothing. Empty unless it has failed."""
        return next((client.failure for client in self._clients if client.failure), "")

    def carry_out(self, action: actions.CallAction) -> None:
        match action:
            case actions.Perform(call_id, payload):
                self._waiting[call_id] = payload
                self._has_waiting.unpark_all()
            case actions.Abandon(call_id):
                self._waiting.pop(call_id, None)
                if call_id in self._running:
                    self._running[call_id].cancel()
            case actions.Return(call_id, answer):
                if call_id in self._outgoing:
                    self._outgoing.pop(call_id).send_nowait(answer)
            case _:
                assert_never(action)

    async def call(self, node: bytes, payload: bytes) -> bytes | None:
        """Calls the node with this public key, and returns its answer, or None if the call was lost.

        Cancelling it hangs up.
        """
        call_id = secrets.token_bytes(ATTEMPT_BYTES)
        sender, answers = trio.open_memory_channel[bytes | None](1)
        self._outgoing[call_id] = sender
        try:
            self._report(events.Calling(call_id, node, payload))
            return await answers.receive()
        finally:
            if self._outgoing.pop(call_id, None) is not None:
                self._report(events.HungUp(call_id))

    async def next_call(self) -> tuple[bytes, bytes]:
        """Waits for an incoming call, and returns its id and payload. The taker must `answer` it."""
        while not self._waiting:
            await self._has_waiting.park()
        call_id = next(iter(self._waiting))
        return call_id, self._waiting.pop(call_id)

    @contextmanager
    def unless_abandoned(self, call_id: bytes) -> Iterator[None]:
        """Cancels the block if the trainer stops waiting for this call."""
        try:
            with trio.CancelScope() as self._running[call_id]:
                yield
        finally:
            del self._running[call_id]

    def answer(self, call_id: bytes, payload: bytes) -> None:
        """Answers an incoming call. An empty payload says that it was lost."""
        self._report(events.Performed(call_id, payload))

    @contextmanager
    def serving_client(self, is_engine: bool, slots: int) -> Iterator[Callable[[Position, str, Offer], None]]:
        """Counts a client for the block, and gives the function that takes its version, its failure and its offer.

        When the last client with slots leaves, the waiting calls are answered as lost.
        """
        client = _ServingClient(is_engine, slots)

        def serves(position: Position, failure: str, offer: Offer) -> None:
            client.offer = offer
            client.serving = position
            client.failure = failure
            self._report_serving()

        self._clients.append(client)
        try:
            yield serves
        finally:
            self._clients.remove(client)
            self._report_serving()
            while self._waiting and not any(other.slots for other in self._clients):
                call_id, _ = self._waiting.popitem()
                self.answer(call_id, b"")

    def _report_serving(self) -> None:
        """Reports the oldest version that an engine serves here or, with no engine, that a client has applied."""
        counted = [client for client in self._clients if client.is_engine]
        if not counted:
            counted = [client for client in self._clients if client.serving != NOTHING]
        serving = min((client.serving for client in counted), default=NOTHING)
        offer = next((client.offer for client in counted if client.slots), Offer())
        self._report(events.Serving(serving, sum(client.slots for client in counted), offer))
