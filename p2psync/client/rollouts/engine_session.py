"""Telling a node which version is being served on its host, and generating for its trainer."""

import queue
import threading
from contextlib import suppress
from types import NoneType

from p2psync.client.rollouts.asker import Asker, Generate
from p2psync.client.rollouts.exchange_desk import CHECK_SECONDS, ExchangeDesk
from p2psync.client.rollouts.task_runner import TaskRunner
from p2psync.errors import Error
from p2psync.ipc import payloads
from p2psync.ipc.connection import NodeConnection, NodeGoneError
from p2psync.ipc.requests import Attend, CallResult, Serves, TakeCall
from p2psync.protocol.exchanges import HELD_EXCHANGES, Exchange, News
from p2psync.protocol.offers import Ability, Offer
from p2psync.protocol.records import NOTHING, Position
from p2psync.protocol.rollouts import Reply, Request
from p2psync.store.home.home import Home

ONE_AT_A_TIME = Offer(Ability.EXCHANGES | Ability.TRUNCATION, capacity=1)

_EXCHANGE_THREADS = 3 * HELD_EXCHANGES + 2  # for those that are held or early, in a session and the one before


class EngineSession:
    """Tells the node which version this process serves, and answers the trainer's calls for rollouts.

    It owns one connection for those reports, and a thread for each call that it may hold. What it has said holds only
    while it is open, so a process that dies serves nothing. `serve` has one for its engine, and a `Subscriber` has one
    for what it last applied.
    """

    def __init__(
        self,
        home: Home,
        is_engine: bool = False,
        generate: Generate | None = None,
        slots: int = 1,
        offer: Offer = ONE_AT_A_TIME,
        deadline: float | None = None,
    ) -> None:
        """`slots` is how many requests the engine should be given at once, by a trainer that makes no exchanges."""
        self._home = home
        self._lock = threading.Lock()
        self._connection = NodeConnection(home, deadline)
        self._call_connections = set[NodeConnection]()
        self._is_closed = False
        self._runner = None if generate is None else TaskRunner(generate, offer.capacity)
        self._desk = None if self._runner is None else ExchangeDesk(self._runner)
        self.offer = offer  # which the next `serves` reports
        try:
            self._connection.call(Attend(is_engine, slots if generate else 0), NoneType, deadline=deadline)
        except BaseException:
            self.close()
            raise
        if is_engine:
            self.serves(None)  # so that the trainer knows of its offer while it starts
        for _ in range(max(slots, _EXCHANGE_THREADS) if generate else 0):
            threading.Thread(target=self._take_calls, daemon=True).start()

    def serves(self, position: Position | None, failure: str = "", deadline: float | None = None) -> None:
        """Report the version that is served, or None. `failure` tells the trainer why there is none."""
        if self._runner is not None:
            self._runner.capacity = max(self.offer.capacity, 1)
        offer = Offer() if self._runner is None else self.offer
        with self._lock:
            self._connection.call(Serves(position or NOTHING, failure, offer), NoneType, deadline=deadline)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            with self._connection:
                for connection in self._call_connections:
                    connection.hang_up()
        if self._desk is not None:
            self._desk.end()

    def _take_calls(self) -> None:
        with suppress(NodeGoneError):
            while True:
                with NodeConnection(self._home) as connection:
                    with self._lock:
                        if self._is_closed:
                            return
                        self._call_connections.add(connection)
                    try:
                        self._answer(connection, connection.call(TakeCall(), bytes)[0])
                    finally:
                        with self._lock:
                            self._call_connections.discard(connection)

    def _answer(self, connection: NodeConnection, payload: bytes) -> None:
        """An empty answer tells the trainer that the call was lost."""
        assert self._desk is not None
        asked: Request | Exchange | None = None
        outcome: News | Reply | None
        try:
            asked = payloads.decode_call(payload)
            if isinstance(asked, Exchange):
                outcome = self._desk.answer(asked, connection.is_hung_up)
            else:
                outcome = self._reply_to(asked, connection)
            answer = b"" if outcome is None else payloads.encode(outcome)
        except (Error, UnicodeError) as error:
            answer = payloads.encode(Reply.of_error(error))
        try:
            connection.call(CallResult(answer), NoneType)
        except NodeGoneError:  # the trainer has hung up. The next connection tells whether the node lives
            if isinstance(asked, Exchange):
                self._desk.end(asked.session)

    def _reply_to(self, request: Request, connection: NodeConnection) -> Reply | None:
        """Answers a trainer of release 0.1.0, which makes a call for each request."""
        assert self._runner is not None
        asker = Asker()
        replies = queue.SimpleQueue[Reply]()
        self._runner.add(request, asker, replies.put)
        while not connection.is_hung_up():
            with suppress(queue.Empty):
                return replies.get(timeout=CHECK_SECONDS)
        asker.cancel()
        return None
