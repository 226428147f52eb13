"""One connection to a neighbour: a stream for control messages and one for bulk data, each with a reader and a writer.

A cancelled read or write leaves a libp2p stream unusable, so when any of the four ends, the link ends.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio
from libp2p.abc import INetStream

from p2psync.errors import FormatError
from p2psync.protocol.actions import ServeChunk, Upload
from p2psync.protocol.messages import MAX_BULK_BYTES, MAX_CONTROL_BYTES, Message, decode_message, encode_message

_LENGTH_BYTES = 4
_READ_BYTES = 1 << 18
_MAX_QUEUED_BYTES = 16 << 20
_MAX_QUEUED_UPLOADS = 1024
_GOODBYE_SECONDS = 0.5


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0


def framed(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES, "big") + data


class FrameReader:
    def __init__(self, stream: INetStream) -> None:
        self.stream = stream
        self._buffer = bytearray()

    async def read(self, limit: int) -> bytes:
        length = int.from_bytes(await self._take(_LENGTH_BYTES), "big")
        if length > limit:
            raise FormatError(f"a message of {length:,} bytes is over the limit of {limit:,}")
        return await self._take(length)

    async def _take(self, count: int) -> bytes:
        while len(self._buffer) < count:
            data = await self.stream.read(_READ_BYTES)
            if not data:
                raise EOFError
            self._buffer += data
        taken = bytes(memoryview(self._buffer)[:count])
        del self._buffer[:count]
        return taken


class Link:
    def __init__(self, peer: str, boot: bytes, control: FrameReader, bulk: FrameReader, traffic: Traffic) -> None:
        self.peer, self.boot = peer, boot
        self._control, self._bulk, self._traffic = control, bulk, traffic
        self._outgoing = bytearray()
        self._chunk_uploads: deque[Upload] = deque()
        self._other_uploads: deque[Upload] = deque()
        self._has_outgoing, self._has_uploads = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()
        self._life = trio.CancelScope()

    def send(self, message: Message) -> None:
        self._outgoing += framed(encode_message(message))
        self._has_outgoing.unpark_all()
        if len(self._outgoing) > _MAX_QUEUED_BYTES:
            self.abort()

    def upload(self, request: Upload) -> None:
        """Data is only read when the stream can take it. A request past the limit is dropped, and will be repeated."""
        queue = self._chunk_uploads if isinstance(request, ServeChunk) else self._other_uploads
        if len(queue) < _MAX_QUEUED_UPLOADS:
            queue.append(request)
            self._has_uploads.unpark_all()

    def close(self) -> None:
        """End once the queued control messages have had time to leave."""
        self._life.deadline = min(self._life.deadline, trio.current_time() + _GOODBYE_SECONDS)

    def abort(self) -> None:
        self._life.cancel()

    async def run(
        self, deliver: Callable[[Message], None], serve: Callable[[Upload], Awaitable[list[Message]]]
    ) -> None:
        with self._life:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read, self._control, MAX_CONTROL_BYTES, deliver)
                nursery.start_soon(self._read, self._bulk, MAX_BULK_BYTES, deliver)
                nursery.start_soon(self._write_control)
                nursery.start_soon(self._write_bulk, serve)

    async def _read(self, reader: FrameReader, limit: int, deliver: Callable[[Message], None]) -> None:
        while True:
            data = await reader.read(limit)
            self._traffic.received += _LENGTH_BYTES + len(data)
            if (message := decode_message(data)) is not None:
                deliver(message)

    async def _write_control(self) -> None:
        while True:
            if not self._outgoing:
                await self._has_outgoing.park()
            data, self._outgoing = bytes(self._outgoing), bytearray()
            await self._write(self._control, data)

    async def _write_bulk(self, serve: Callable[[Upload], Awaitable[list[Message]]]) -> None:
        while True:
            if not (self._chunk_uploads or self._other_uploads):
                await self._has_uploads.park()
            for message in await serve((self._chunk_uploads or self._other_uploads).popleft()):
                await self._write(self._bulk, framed(encode_message(message)))

    async def _write(self, reader: FrameReader, data: bytes) -> None:
        self._traffic.sent += len(data)
        await reader.stream.write(data)
