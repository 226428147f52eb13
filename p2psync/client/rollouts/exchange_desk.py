"""A worker's end of the trainer's exchanges: starting and cancelling tasks, and answering with their news."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec

from p2psync.bounded import BoundedDict
from p2psync.client.rollouts.asker import Asker
from p2psync.client.rollouts.task_runner import TaskRunner
from p2psync.errors import Error, UsageError
from p2psync.ipc import payloads
from p2psync.protocol.exchanges import BUNDLE_BYTES, HELD_EXCHANGES, Exchange, InOrder, News, Task
from p2psync.protocol.rollouts import Delta, Reply, Request

CHECK_SECONDS = 0.1  # between two looks at whether the trainer has hung up

_FORGET_SECONDS = 150.0  # without an exchange. A large answer may take minutes on a slow link
_IDLE_SECONDS = 10.0  # the same, for a session that has no task
_REMEMBERED_SESSIONS = 4096


class _DeskSession:
    """One session's tasks, the news of them that has not been sent, and its exchanges that wait for news."""

    def __init__(self) -> None:
        self.exchanges = InOrder[Exchange]()
        self.held: deque[int] = deque()  # the numbers of the exchanges that have been obeyed, and not answered
        self.tasks: dict[int, Asker] = {}
        self.deltas: dict[tuple[int, int], list[Delta]] = {}  # by task and sample
        self.replies: deque[tuple[int, msgspec.Raw]] = deque()
        self.answers = 0
        self.heard_at = time.monotonic()
        self.has_ended = False

    def is_due(self, number: int) -> bool:
        """Whether this exchange is to be answered now."""
        if not self.held or self.held[0] != number:
            return False
        return bool(self.deltas or self.replies) or not self.tasks or len(self.held) > HELD_EXCHANGES

    def take_news(self) -> News:
        self.held.popleft()
        self.answers += 1
        news = News(self.answers - 1, [], [])
        size = 0
        while self.replies and (not news.replies or size + len(self.replies[0][1]) <= BUNDLE_BYTES):
            news.replies.append(self.replies.popleft())
            size += len(news.replies[-1][1])
        if size <= BUNDLE_BYTES:
            while self.deltas and size <= 2 * BUNDLE_BYTES:
                key = next(iter(self.deltas))
                own = self.deltas.pop(key)
                news.deltas.extend((key[0], delta) for delta in own)
                size += len(msgspec.msgpack.encode(own))
        return news


class ExchangeDesk:
    """Owns the sessions of one engine. Each of `EngineSession`'s threads brings it an exchange, and waits for news."""

    def __init__(self, runner: TaskRunner) -> None:
        self._runner = runner
        self._changed = threading.Condition()
        self._sessions: dict[bytes, _DeskSession] = {}
        self._ended = BoundedDict[bytes, None](_REMEMBERED_SESSIONS)

    def answer(self, exchange: Exchange, is_hung_up: Callable[[], bool]) -> News | None:
        """Obeys an exchange in its turn, and waits for news. Returns None if the session has ended."""
        with self._changed:
            session = self._session_for(exchange)
            if session is None:
                return None
            for each in session.exchanges.add(exchange.number, exchange):
                self._obey(session, each)
            self._changed.notify_all()
            give_up_at = time.monotonic() + _FORGET_SECONDS  # on an earlier exchange that this one has overtaken
            while not (session.has_ended or session.is_due(exchange.number)):
                self._changed.wait(CHECK_SECONDS)
                is_orphan = exchange.number >= session.exchanges.count and time.monotonic() > give_up_at
                if is_orphan or is_hung_up():
                    self._end(exchange.session)
            session.heard_at = time.monotonic()
            self._changed.notify_all()  # it may now be the next one's turn
            return None if session.has_ended else session.take_news()

    def end(self, session_id: bytes | None = None) -> None:
        """Cancels the tasks of one session, or of all."""
        with self._changed:
            for each in list(self._sessions) if session_id is None else [session_id]:
                self._end(each)

    def _session_for(self, exchange: Exchange) -> _DeskSession | None:
        """Returns None for a session that has ended, or that another process began to answer."""
        now = time.monotonic()
        for key, other in list(self._sessions.items()):
            is_idle = not (other.tasks or other.replies)
            limit = _IDLE_SECONDS if is_idle else _FORGET_SECONDS
            if key != exchange.session and not other.held and now > other.heard_at + limit:
                self._end(key)
        if exchange.session in self._ended:
            return None
        session = self._sessions.setdefault(exchange.session, _DeskSession())
        if exchange.answered > session.answers:
            self._end(exchange.session)
        return None if session.has_ended else session

    def _obey(self, session: _DeskSession, exchange: Exchange) -> None:
        session.held.append(exchange.number)
        for task in exchange.start:
            self._start(session, task)
        for task_id in exchange.cancel:
            if task_id in session.tasks:
                session.tasks.pop(task_id).cancel()

    def _start(self, session: _DeskSession, task: Task) -> None:
        asker = Asker(partial(self._note_delta, session, task.id) if task.is_streamed else None)
        session.tasks[task.id] = asker
        try:
            request = payloads.unbundled(task.request, Request)
        except Error as error:
            self._note_reply(session, task.id, Reply.of_error(UsageError(error)))
        else:
            self._runner.add(request, asker, partial(self._note_reply, session, task.id))

    def _note_delta(self, session: _DeskSession, task_id: int, delta: Delta) -> None:
        with self._changed:
            if task_id in session.tasks:
                own = session.deltas.setdefault((task_id, delta.sample), [])
                own.append(own.pop().then(delta) if own and own[-1].position == delta.position else delta)
                if len(session.deltas) == 1:
                    self._changed.notify_all()

    def _note_reply(self, session: _DeskSession, task_id: int, reply: Reply) -> None:
        try:
            raw = payloads.for_bundling(reply)
        except (Error, UnicodeError) as error:
            raw = payloads.for_bundling(Reply.of_error(error))
        with self._changed:
            if session.tasks.pop(task_id, None) is not None:
                session.replies.append((task_id, raw))
                self._changed.notify_all()

    def _end(self, session_id: bytes) -> None:
        if (session := self._sessions.pop(session_id, None)) is not None:
            session.has_ended = True
            self._ended[session_id] = None
            for asker in session.tasks.values():
                asker.cancel()
            session.tasks.clear()
            self._changed.notify_all()
