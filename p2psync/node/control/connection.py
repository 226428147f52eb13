"""The node's end of a client's connection."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import trio

from p2psync.codec.packing import unpack
from p2psync.ipc.framing import MessageReader, attachment, framed
from p2psync.ipc.requests import NodeReply
from p2psync.ipc.status import Failure
from p2psync.system.files import RawFile

T = TypeVar("T")


class ClientConnection:
    """The node's end of one client's connection. A client that has gone shows as `EOFError`."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self.stream = stream
        self._connection = stream.socket

    async def receive(self, schema: type[T]) -> tuple[T, list[RawFile]]:
        """Returns the client's next message, and the files that came with it."""
        inbox = MessageReader()
        try:
            while inbox.needs:
                data, ancillary, _, _ = await self._connection.recvmsg(inbox.needs, MessageReader.ANCILLARY_BYTES)
                inbox.add(data, ancillary)
        except ConnectionError:
            raise EOFError from None
        return unpack(inbox.body, schema, "a client's request"), inbox.files

    async def reply(self, value: object, files: Sequence[RawFile] = (), failure: Failure | None = None) -> None:
        """Sends a reply, unless the client has gone."""
        data = memoryview(framed(NodeReply(failure, value)))
        with suppress(ConnectionError):
            sent = await self._connection.sendmsg([data], attachment(files))
            while sent < len(data):
                sent += await self._connection.send(data[sent:])

    async def unless_closed(self, work: Callable[[], Awaitable[T]]) -> T:
        """Returns the result of `work`, or cancels it and raises `EOFError` if the client closes first."""
        results: list[T] = []

        async def run() -> None:
            results.append(await work())
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            await self.wait_closed()
            nursery.cancel_scope.cancel()
        if not results:
            raise EOFError
        return results[0]

    async def wait_closed(self) -> None:
        with suppress(ConnectionError):
            await self._connection.recv(1)
