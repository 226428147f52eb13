"""Whoever waits for a request's rollouts, as the engine that generates them sees it."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from p2psync.protocol.rollouts import Delta, Request, Rollout


class Asker:
    """Takes a request's deltas if it wants a stream, and tells the engine when the rollouts are no longer wanted.

    Any thread may use it. What an engine returns or raises after `cancel` is dropped.
    """

    def __init__(self, stream: Callable[[Delta], None] | None = None) -> None:
        self.stream = stream
        self.is_cancelled = False
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled = True
            if self._connection is not None:
                with suppress(OSError):
                    self._connection.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def hanging_up(self, connection: socket.socket) -> Iterator[None]:
        """Shuts the connection to the engine down if the request is cancelled before the block ends."""
        self._connection = connection
        try:
            if self.is_cancelled:
                self.cancel()
            yield
        finally:
            with self._lock:
                self._connection = None


Generate = Callable[[Request, Asker], list[Rollout]]  # raises `UsageError` for a request that it will never take
