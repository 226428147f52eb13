"""Lines from the other ranks to the scheduler, by way of the first rank, which alone can reach the node.

They run through the job's key-value store. Unlike a process group, that needs no matching call at the other end.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from p2psync.client.rollouts.job_client import SchedulerLine
from p2psync.codec.packing import Packed, pack, unpack
from p2psync.errors import Error, NetworkError
from p2psync.ipc.status import Failure

_POLL_SECONDS = 0.01
_IDLE_POLL_SECONDS = 0.1  # while no rank has a line
_PART_BYTES = 1 << 20  # a store takes values of a few MiB
_UP = "up"
_CLOSED = "closed"


class _LinePart(Packed, frozen=True):
    """Some bytes of one line. Without any, it ends the line."""

    line: str
    data: bytes
    failure: Failure | None = None


class _StoreQueue:
    """A queue under one name in the store, for any number of writers and one reader."""

    def __init__(self, store: Any, name: str) -> None:
        self._store = store
        self._name = name
        self._taken = 0

    def put(self, line: str, data: bytes, failure: Failure | None = None) -> None:
        for start in range(0, max(len(data), 1), _PART_BYTES):
            part = _LinePart(line, data[start : start + _PART_BYTES], failure)
            self._store.set(f"{self._name}/{self._store.add(self._name, 1)}", pack(part))

    def take_all(self) -> Iterator[_LinePart]:
        while self._store.check([key := f"{self._name}/{self._taken + 1}"]):
            part = unpack(self._store.get(key), _LinePart, "a message from another rank")
            self._store.delete_key(key)
            self._taken += 1
            yield part


class RelayedLine:
    """The `SchedulerLine` of a rank other than the first."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._name = secrets.token_hex(8)
        self._up = _StoreQueue(store, _UP)
        self._down = _StoreQueue(store, self._name)

    def send(self, data: bytes) -> None:
        with _using_the_store():
            self._up.put(self._name, data)

    def receive(self, seconds: float) -> bytes:
        give_up_at = time.monotonic() + seconds
        with _using_the_store():
            while time.monotonic() < give_up_at:
                for part in self._down.take_all():
                    if part.failure is not None:
                        raise part.failure.as_error()
                    return part.data
                time.sleep(_POLL_SECONDS)
            if self._store.check([_CLOSED]):
                raise NetworkError("the first rank has closed its publisher")
        return b""

    def close(self) -> None:
        with suppress(NetworkError):
            self.send(b"")


class SchedulerRelay:
    """The first rank's end. It owns a thread, and a connection to the node for each line. `RankPublisher` owns it."""

    def __init__(self, store: Any, connect: Callable[[], SchedulerLine]) -> None:
        self._store = store
        self._connect = connect
        self._lines: dict[str, SchedulerLine | None] = {}  # None once it has broken
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="p2psync ranks' rollouts", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Python aborts if it exits while a thread is inside the store."""
        self._is_closed.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(1)

    def _run(self) -> None:
        up = _StoreQueue(self._store, _UP)
        with suppress(NetworkError), _using_the_store():
            while not self._is_closed.wait(_POLL_SECONDS if self._lines else _IDLE_POLL_SECONDS):
                for part in up.take_all():
                    self._pass_up(part)
                for name in list(self._lines):
                    self._pass_down(name)
            self._store.set(_CLOSED, b"1")
        for line in filter(None, self._lines.values()):
            line.close()

    def _pass_up(self, part: _LinePart) -> None:
        if not part.data:
            if line := self._lines.pop(part.line, None):
                line.close()
            return
        with self._breaking_on_error(part.line):
            if part.line not in self._lines:
                self._lines[part.line] = self._connect()
            if line := self._lines[part.line]:
                line.send(part.data)

    def _pass_down(self, name: str) -> None:
        with self._breaking_on_error(name):
            while (line := self._lines[name]) and (data := line.receive(0)):
                _StoreQueue(self._store, name).put(name, data)

    @contextmanager
    def _breaking_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if line := self._lines.get(name):
                line.close()
            self._lines[name] = None
            _StoreQueue(self._store, name).put(name, b"", Failure.of(error))


@contextmanager
def _using_the_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise NetworkError("the link to the first rank is lost: it has ended, or the job's store has") from error
