"""Telling a node which version is being served on its host, and generating for its trainer."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from types import NoneType

from p2psync.client.rollouts import payloads
from p2psync.errors import Error, UsageError
from p2psync.ipc.connection import NodeConnection, NodeGoneError
from p2psync.ipc.requests import Attend, CallResult, Serves, TakeCall
from p2psync.protocol.records import NOTHING, Position
from p2psync.protocol.rollouts import Reply, Request, Rollout
from p2psync.store.home.home import Home

logger = logging.getLogger("p2psync")

Generate = Callable[[Request], list[Rollout]]

_current_call = ContextVar[NodeConnection | None]("call", default=None)


class _CallAbandoned(BaseException):
    """Unwinds a `Generate`. It is no `Exception`, so that an engine's own handlers let it through."""


def stop_if_abandoned() -> None:
    """Unwind if the trainer no longer waits for this request. A `Generate` calls it between tokens."""
    connection = _current_call.get()
    if connection is not None and connection.is_hung_up():
        raise _CallAbandoned


class EngineSession:
    """Tells the node which version this process serves, and answers the trainer's calls for rollouts.

    It owns one connection for those reports, and a thread for each slot. What it has said holds only while it is open,
    so a process that dies serves nothing. `serve` has one for its engine, and a `Subscriber` has one for what it last
    applied.
    """

    def __init__(
        self,
        home: Home,
        is_engine: bool = False,
        generate: Generate | None = None,
        slots: int = 1,
        deadline: float | None = None,
    ) -> None:
        """`generate` runs on `slots` threads at once. It raises `UsageError` for a request that it will never take."""
        self._home = home
        self._lock = threading.Lock()
        self._connection = NodeConnection(home, deadline)
        self._call_connections = set[NodeConnection]()
        self._is_closed = False
        if generate is None:
            slots = 0
        try:
            self._connection.call(Attend(is_engine, slots), NoneType, deadline=deadline)
        except BaseException:
            self.close()
            raise
        if is_engine:
            self.serves(None)  # so that the trainer knows of its slots while it starts
        for _ in range(slots):
            threading.Thread(target=self._take_calls, args=[generate], daemon=True).start()

    def serves(self, position: Position | None, failure: str = "", deadline: float | None = None) -> None:
        """Report the version that is served, or None. `failure` tells the trainer why there is none."""
        with self._lock:
            self._connection.call(Serves(position or NOTHING, failure), NoneType, deadline=deadline)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            with self._connection:
                for connection in self._call_connections:
                    connection.hang_up()

    def _take_calls(self, generate: Generate) -> None:
        try:
            while True:
                with NodeConnection(self._home) as connection:
                    with self._lock:
                        if self._is_closed:
                            return
                        self._call_connections.add(connection)
                    try:
                        payload, _ = connection.call(TakeCall(), bytes)
                        _current_call.set(connection)
                        with suppress(
                            _CallAbandoned, NodeGoneError
                        ):  # the next connection tells whether the node lives
                            connection.call(CallResult(_perform(generate, payload)), NoneType)
                    finally:
                        with self._lock:
                            self._call_connections.discard(connection)
        except NodeGoneError:
            return


def _perform(generate: Generate, payload: bytes) -> bytes:
    try:
        return payloads.encode(Reply(generate(payloads.decode(payload, Request))))
    except Exception as error:  # whatever an engine raises, the trainer must hear of it
        if not isinstance(error, UsageError):
            logger.error("a request for rollouts failed: %s", error, exc_info=not isinstance(error, Error))
        message = str(error) if isinstance(error, Error) else repr(error)
        return payloads.encode(Reply(error=message, is_request_at_fault=isinstance(error, UsageError)))
