"""A client's end of a request to the node that runs in a home."""

import select
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType
from typing import Self, TypeVar

from p2psync.codec.packing import conform, unpack
from p2psync.errors import FormatError, NodeError, WaitTimeoutError
from p2psync.ipc.fork_safety import kept_from_children
from p2psync.ipc.framing import MessageReader, attachment, framed
from p2psync.ipc.requests import GetOptions, GetStatus, NodeReply, Schedule
from p2psync.ipc.socket_path import socket_path
from p2psync.ipc.status import NodeStatus
from p2psync.options.node_settings import NodeOptions
from p2psync.store.home.home import Home
from p2psync.system.files import RawFile

ANSWER_SECONDS = 10.0

_GRACE_SECONDS = 3.0  # for a busy node to answer a caller whose own time is up
_BACKLOG_SECONDS = 0.05
_READ_BYTES = 1 << 18
_LONGEST_SECONDS = 1e6  # a socket takes no endless timeout

T = TypeVar("T")


class NodeGoneError(NodeError):
    """No node listens in the home, or it closed the connection."""

    def __init__(self, home: Home, exit_status: int | None = None) -> None:
        why = f"; {home / 'node.log'} may say why"
        if exit_status == -signal.SIGKILL:
            why = ": it was killed, which the system also does when memory runs out"
        super().__init__(f"the node in {home} has stopped{why}")
        self.home = home


class NodeSilentError(WaitTimeoutError):
    """The node's socket is open, but no answer came by the deadline."""

    def __init__(self, home: Home) -> None:
        super().__init__(f"the node in {home} does not answer: it is suspended, hangs, or is restoring its weights")


def deadline_for(timeout: float | None) -> float | None:
    """Return the time, on the monotonic clock, by which the node must answer a caller that has this timeout."""
    if timeout is None or timeout > _LONGEST_SECONDS:
        return None
    return time.monotonic() + timeout + _GRACE_SECONDS


def open_reply(body: bytes, schema: type[T]) -> T:
    """Return the value in a `NodeReply`, or raise the error that it carries."""
    reply = unpack(body, NodeReply, "the node's reply")
    if reply.failure is not None:
        raise reply.failure.as_error()
    return conform(reply.value, schema, "the reply of the node, which may run another release of p2psync,")


class NodeConnection:
    """One Unix connection to a home's node, for one request and whatever follows from it.

    It owns the socket. What the node grants on it, such as a lease, lasts until it closes. A deadline is on the
    monotonic clock. Past one, the connection raises `NodeSilentError` and is of no further use.
    """

    def __init__(self, home: Home, deadline: float | None = None) -> None:
        self._home = home
        with kept_from_children() as kept:
            self._socket = socket.socket(socket.AF_UNIX)
            kept.add(self._socket)
        try:
            self._connect(deadline)
        except BaseException:
            self._socket.close()
            raise

    def _connect(self, deadline: float | None) -> None:
        path = str(socket_path(self._home))
        while True:
            try:
                self._waiting_until(deadline).connect(path)
                return
            except BlockingIOError:  # the backlog is full, as when a suspended node has been asked many times
                if deadline is not None and time.monotonic() > deadline:
                    raise NodeSilentError(self._home) from None
                time.sleep(_BACKLOG_SECONDS)
            except OSError as error:
                raise NodeGoneError(self._home) from error

    def _waiting_until(self, deadline: float | None) -> socket.socket:
        self._socket.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-3))
        return self._socket

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with self._socket:  # which closes it, even if Ctrl-C lands in between
            self.hang_up()

    def is_hung_up(self) -> bool:
        """Whether the node has closed its end. Ask only between calls, when it has nothing else to say."""
        return self._is_readable(0)

    def hang_up(self) -> None:
        """End the connection, from any thread. A call that is under way raises."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a child forked outside Python would keep the lease

    def send(self, data: bytes) -> None:
        """Send bytes on a connection that has no deadline. Another thread may `receive` meanwhile."""
        try:
            self._socket.sendall(data)
        except OSError as error:
            raise NodeGoneError(self._home) from error

    def receive(self, seconds: float) -> bytes:
        """Return the bytes that have come, or none after that time."""
        try:
            if not self._is_readable(seconds):
                return b""
            data = self._socket.recv(_READ_BYTES)
        except (OSError, ValueError) as error:
            raise NodeGoneError(self._home) from error
        if not data:
            raise NodeGoneError(self._home)
        return data

    def close(self) -> None:
        self.__exit__(None, None, None)

    def _is_readable(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def call(
        self, request: object, schema: type[T], files: Sequence[RawFile] = (), deadline: float | None = None
    ) -> tuple[T, list[RawFile]]:
        """Send a request with its files, and return the reply's value and files."""
        data = memoryview(framed(request))
        reader = MessageReader()
        try:
            sent = self._waiting_until(deadline).sendmsg([data], attachment(files))
            if sent < len(data):
                self._waiting_until(deadline).sendall(data[sent:])
            while reader.needs:
                received, ancillary, *_ = self._waiting_until(deadline).recvmsg(reader.needs, reader.ANCILLARY_BYTES)
                reader.add(received, ancillary)
        except TimeoutError:
            raise NodeSilentError(self._home) from None
        except (OSError, EOFError) as error:
            raise NodeGoneError(self._home) from error
        return open_reply(reader.body, schema), reader.files


def ask(home: Home, request: object, schema: type[T], deadline: float | None = None) -> T:
    """Make one request on a connection of its own."""
    with NodeConnection(home, deadline) as connection:
        return connection.call(request, schema, deadline=deadline)[0]


def scheduler_line(home: Home) -> NodeConnection:
    """Connect to the scheduler in a trainer's node."""
    connection = NodeConnection(home)
    connection.send(framed(Schedule()))
    return connection


def ask_status(home: Home, unless_serial: int = -1, deadline: float | None = None) -> NodeStatus:
    return ask(home, GetStatus(unless_serial), NodeStatus, deadline)


def ask_options(home: Home, deadline: float | None = None) -> NodeOptions:
    """Return the options that the node runs with, or raise if the node is of another release.

    This is the first request of a client that attaches, and one that a node of release 0.1.0 does not know.
    """
    try:
        return ask(home, GetOptions(), NodeOptions, deadline)
    except FormatError:
        raise NodeError(f"the node in {home} is of another release of p2psync: stop it, and start it again") from None


def status_if_running(home: Home, deadline: float | None = None) -> NodeStatus | None:
    try:
        return ask_status(home, deadline=deadline) if home.exists() else None
    except NodeGoneError:
        return None


def status_unless_hung(home: Home) -> NodeStatus | None:
    """Return the status, or None if no node runs. Raise if the node is silent, so that its asker does not hang too."""
    try:
        return ask_status(home, deadline=time.monotonic() + ANSWER_SECONDS)
    except NodeGoneError:
        return None
    except NodeSilentError as error:
        raise NodeError(str(error)) from None
