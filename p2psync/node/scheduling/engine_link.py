"""Carrying attempts to one engine and their outcomes back, through the swarm's calls."""

import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import trio

from p2psync.errors import Error
from p2psync.ipc import payloads
from p2psync.node.scheduling.jobs import SliceAttempt
from p2psync.protocol.exchanges import BUNDLE_BYTES, HELD_EXCHANGES, Exchange, InOrder, News, Task
from p2psync.protocol.request_checks import in_first_form
from p2psync.protocol.rollouts import Delta, Reply

MakeCall = Callable[[bytes], Awaitable[bytes | None]]  # gives the answer, which is empty or None if the call was lost

LOST = Reply(error="the request was lost")

_MOST_OPEN = HELD_EXCHANGES + 2
_MOST_CANCELS = 4096  # in one exchange, which fit in the room beside the largest request


class Outcomes(Protocol):
    """Where an engine's answers go."""

    def note_delta(self, attempt: SliceAttempt, delta: Delta) -> None: ...

    def note_reply(self, attempt: SliceAttempt, reply: Reply) -> None: ...


async def call_alone(attempt: SliceAttempt, call: MakeCall) -> Reply:
    """Asks an engine of release 0.1.0, which takes one request in each call."""
    request = attempt.slice.request
    try:
        answer = await call(payloads.encode(in_first_form(request)))
        return payloads.decode(answer, Reply) if answer else LOST
    except Error as error:
        return Reply.of_error(error)


class ExchangeSession:
    """One session of exchanges with an engine. It ends when it has no work left, or when one of its calls is lost.

    `SchedulerService` makes one when an engine without a session gets an attempt, and runs it.
    """

    def __init__(self, call: MakeCall, outcomes: Outcomes, pause: Callable[[], float]) -> None:
        """`pause` gives the least time between two exchanges, in which more work can gather."""
        self._call = call
        self._outcomes = outcomes
        self._pause = pause
        self._id = secrets.token_bytes(16)
        self._attempts: dict[int, SliceAttempt] = {}  # whether sent or not
        self._unsent: deque[SliceAttempt] = deque()
        self._to_cancel: list[int] = []
        self._sent = 0  # exchanges
        self._news = InOrder[News]()
        self._changed = trio.Event()
        self._fault: Reply | None = None
        self.has_ended = False

    def start(self, attempt: SliceAttempt) -> None:
        self._attempts[attempt.id] = attempt
        self._unsent.append(attempt)
        self._changed.set()

    def cancel(self, attempt: SliceAttempt) -> None:
        if self._attempts.pop(attempt.id, None) is not None:
            self._to_cancel.append(attempt.id)
            self._changed.set()

    async def run(self) -> None:
        async with trio.open_nursery() as calls:
            while self._fault is None and (self._attempts or self._to_cancel or self._open):
                self._changed = trio.Event()
                if self._is_exchange_due():
                    calls.start_soon(self._exchange, partial(self._call, payloads.encode(self._next_exchange())))
                    await trio.sleep(self._pause())
                else:
                    await self._changed.wait()
            self.has_ended = True
            calls.cancel_scope.cancel()  # which hangs up, and so ends the session's tasks at the engine
            for attempt in list(self._attempts.values()):
                self._outcomes.note_reply(attempt, self._fault or LOST)

    @property
    def _open(self) -> int:
        """How many exchanges have had no answer, or one that waits for its turn."""
        return self._sent - self._news.count

    def _is_exchange_due(self) -> bool:
        has_orders = bool(self._unsent or self._to_cancel)
        return self._open < (_MOST_OPEN if has_orders else min(len(self._attempts), HELD_EXCHANGES))

    def _next_exchange(self) -> Exchange:
        tasks: list[Task] = []
        size = 0
        while self._unsent:
            attempt = self._unsent.popleft()
            if attempt.id not in self._attempts:
                continue
            try:
                request = payloads.for_bundling(attempt.slice.request)
            except Error as error:
                self._outcomes.note_reply(self._attempts.pop(attempt.id), Reply.of_error(error))
                continue
            size += len(request)
            if tasks and size > BUNDLE_BYTES:
                self._unsent.appendleft(attempt)
                break
            tasks.append(Task(attempt.id, request, attempt.slice.job.terms.is_streamed))
        cancel = self._to_cancel[:_MOST_CANCELS]
        del self._to_cancel[:_MOST_CANCELS]
        self._sent += 1
        return Exchange(self._id, self._sent - 1, self._news.count, tasks, cancel)

    async def _exchange(self, call: Callable[[], Awaitable[bytes | None]]) -> None:
        answer = await call()
        try:
            news = payloads.decode(answer, News) if answer else None
            if news is None or news.number >= self._sent or not self._news.is_new(news.number):
                self._fault = LOST
            else:
                for each in self._news.add(news.number, news):
                    self._pass_on(each)
        except Error as error:
            self._fault = Reply.of_error(error)
        self._changed.set()

    def _pass_on(self, news: News) -> None:
        for task, delta in news.deltas:
            if task in self._attempts:
                self._outcomes.note_delta(self._attempts[task], delta)
        for task, raw in news.replies:
            if task in self._attempts:
                reply = payloads.unbundled(raw, Reply)
                self._outcomes.note_reply(self._attempts.pop(task), reply)
