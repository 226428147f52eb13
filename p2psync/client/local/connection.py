"""One request to the node that runs in a home."""

import select
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType
from typing import Self, TypeVar

from p2psync.client.local.unforked import kept_from_children
from p2psync.codec.packing import conform, unpack
from p2psync.errors import NodeError
from p2psync.node import ipc
from p2psync.store.files import RawFile
from p2psync.store.home import Home

ANSWER_SECONDS = 10.0

T = TypeVar("T")


class NodeGoneError(NodeError):
    def __init__(self, home: Home, exit_status: int | None = None) -> None:
        why = f"; {home / 'node.log'} may say why"
        if exit_status == -signal.SIGKILL:
            why = ": it was killed, which the system also does when memory runs out"
        super().__init__(f"the node in {home} has stopped{why}")
        self.home = home


def open_reply(body: bytes, schema: type[T]) -> T:
    reply = unpack(body, ipc.Reply, "the node's reply")
    if reply.failure is not None:
        raise reply.failure.as_error()
    return conform(reply.value, schema, "the reply of the node, which may run another release of p2psync,")


class Connection:
    def __init__(self, home: Home) -> None:
        with kept_from_children() as kept:
            self._home, self._socket = home, socket.socket(socket.AF_UNIX)
            kept.add(self._socket)
        self._socket.settimeout(None)
        try:
            self._socket.connect(str(ipc.socket_path(home)))
        except BaseException as error:
            self._socket.close()
            if isinstance(error, OSError):
                raise NodeGoneError(home) from error
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.hang_up()
        self._socket.close()

    def is_hung_up(self) -> bool:
        """Between calls, when the node has nothing else to say."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def hang_up(self) -> None:
        """From any thread. A call that is under way raises."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a child forked outside Python would keep the lease

    def call(self, request: object, schema: type[T], files: Sequence[RawFile] = ()) -> tuple[T, list[RawFile]]:
        data, inbox = memoryview(ipc.framed(request)), ipc.Inbox()
        try:
            if rest := data[self._socket.sendmsg([data], ipc.attachment(files)) :]:
                self._socket.sendall(rest)
            while inbox.needs:
                inbox.add(*self._socket.recvmsg(inbox.needs, ipc.Inbox.ANCILLARY_BYTES)[:2])
        except (OSError, EOFError) as error:
            raise NodeGoneError(self._home) from error
        return open_reply(inbox.body, schema), inbox.files


def ask_status(home: Home, unless_serial: int = -1) -> ipc.Status:
    with Connection(home) as connection:
        return connection.call(ipc.GetStatus(unless_serial), ipc.Status)[0]


def status_if_running(home: Home) -> ipc.Status | None:
    try:
        return ask_status(home) if home.exists() else None
    except NodeGoneError:
        return None


def status_unless_hung(home: Home) -> ipc.Status | None:
    """None if no node runs. One that is suspended must not take its asker with it."""
    has_timed_out = threading.Event()

    def give_up() -> None:
        has_timed_out.set()
        connection.hang_up()

    timer = threading.Timer(ANSWER_SECONDS, give_up)
    timer.daemon = True
    try:
        with Connection(home) as connection:
            timer.start()
            return connection.call(ipc.GetStatus(), ipc.Status)[0]
    except NodeGoneError:
        if has_timed_out.is_set():
            raise NodeError(f"the node in {home} does not answer: it hangs, or is restoring its weights") from None
        return None
    finally:
        timer.cancel()
