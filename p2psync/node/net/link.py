"""Sends and receives the swarm's messages on one connection to a neighbour. Each message follows its length."""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import trio

from p2psync.errors import FormatError
from p2psync.node.net.channel.stream import Stream
from p2psync.node.net.fault_injection import FaultInjector
from p2psync.node.net.uploads import UploadAnswer
from p2psync.protocol.messages import (
    MAX_BULK_BYTES,
    MAX_CONTROL_BYTES,
    MAX_MANIFEST_BYTES,
    GetManifest,
    ManifestData,
    Message,
    decode_message,
    encode_message,
)
from p2psync.swarm.actions import Forward, ServePiece, Upload
from p2psync.swarm.events import Endpoints, Sent
from p2psync.throttling import TokenBucket

_LENGTH_BYTES = 4
_MAX_QUEUED_ANSWERS = 16  # parts and manifests; the protocol itself bounds the pieces
_MAX_QUEUED_FORWARDS = 1024  # of 64 KiB
_GOODBYE_SECONDS = 0.5
_MAX_MANIFESTS_DUE = 16
# Messages of a later release. The core never sees them, so its limits do not count them.
_UNKNOWN_PER_SECOND = 500
_UNKNOWN_AT_ONCE = 5000


@dataclass
class TrafficCounter:
    """Bytes of messages over all of a node's links, before encryption."""

    sent: int = 0
    received: int = 0


@dataclass
class ExpectedManifests:
    """Counts the manifests asked of a peer, since only those may exceed the bulk stream's size limit.

    All links to the peer share one, because the answer may come on any of them.
    """

    due: int = 0
    reading: trio.Lock = field(default_factory=trio.Lock)  # one large message at a time


def framed(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES, "big") + data


async def read_frame(stream: Stream, limit: int) -> bytes:
    return await _read_body(stream, await _read_length(stream), limit)


async def _read_length(stream: Stream) -> int:
    return int.from_bytes(await stream.receive_exactly(_LENGTH_BYTES), "big")


async def _read_body(stream: Stream, length: int, limit: int) -> bytes:
    if length > limit:
        raise FormatError(f"a message of {length:,} bytes is over the limit of {limit:,}")
    return await stream.receive_exactly(length)


class Link:
    """One proven connection to a neighbour: a control stream, and a bulk stream for the data that was asked for.

    It owns the queue of uploads on this connection. `ConnectionManager` makes it and calls `run`.
    """

    def __init__(
        self, peer: str, boot: bytes, control: Stream, bulk: Stream, traffic: TrafficCounter, faults: FaultInjector
    ) -> None:
        self.peer = peer
        self.boot = boot
        self.endpoints: Endpoints | None = None
        self.heard_at = trio.current_time()  # on the control stream
        self.uploads: deque[Upload] = deque()  # the first is under way
        self.manifests = ExpectedManifests()
        self._unknown_limit = TokenBucket(_UNKNOWN_PER_SECOND, _UNKNOWN_AT_ONCE)
        self._control = control
        self._bulk = bulk
        self._traffic = traffic
        self._faults = faults
        self._has_uploads = trio.lowlevel.ParkingLot()
        # Messages that the fault injector delays: when each is due, its stream and its bytes.
        self._hold, self._held = trio.open_memory_channel[tuple[float, Stream, bytes]](math.inf)
        self._scope = trio.CancelScope()

    def send(self, message: Message) -> None:
        """Queues a message on the control stream, ahead of all bulk data."""
        if isinstance(message, GetManifest):
            self.manifests.due = min(self.manifests.due + 1, _MAX_MANIFESTS_DUE)
        data = framed(encode_message(message))
        self._traffic.sent += len(data)
        if self._faults.holds_back:
            self._hold.send_nowait((self._faults.due_at(len(data), trio.current_time()), self._control, data))
        else:
            self._control.send_urgent(data)

    def upload(self, request: Upload) -> None:
        """Queues an upload, whose data is only read when the stream can take it.

        A request past the queue's limit is dropped, and the peer will repeat it.
        """
        most = _MAX_QUEUED_FORWARDS if isinstance(request, Forward) else _MAX_QUEUED_ANSWERS
        if isinstance(request, ServePiece) or len(self.uploads) < most:
            self.uploads.append(request)
            self._has_uploads.unpark_all()

    def close(self) -> None:
        """Ends the link once the queued control messages have had time to leave."""
        self._scope.deadline = min(self._scope.deadline, trio.current_time() + _GOODBYE_SECONDS)

    def abort(self) -> None:
        self._scope.cancel()

    async def run(
        self,
        deliver: Callable[[Message], Awaitable[None]],
        serve: Callable[[Upload], Awaitable[UploadAnswer]],
        report: Callable[[Sent], None],
    ) -> None:
        """Reads both streams and sends the uploads until the link is closed. Raises if it breaks.

        `deliver` gets each message, `serve` reads an upload's data, and `report` hears of each piece that has left.
        While `deliver` waits, that stream is not read, and its window then stops the sender.
        """
        with self._scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read, self._control, MAX_CONTROL_BYTES, deliver)
                nursery.start_soon(self._read, self._bulk, MAX_BULK_BYTES, deliver)
                nursery.start_soon(self._upload, serve, report)
                nursery.start_soon(self._release_held)

    async def _read(self, stream: Stream, limit: int, deliver: Callable[[Message], Awaitable[None]]) -> None:
        while True:
            length = await _read_length(stream)
            if length > limit and stream is self._bulk and self.manifests.due:
                self.manifests.due -= 1
                async with self.manifests.reading:
                    await self._receive(await _read_body(stream, length, MAX_MANIFEST_BYTES), deliver)
            else:
                await self._receive(await _read_body(stream, length, limit), deliver)
            if stream is self._control:
                self.heard_at = trio.current_time()

    async def _receive(self, data: bytes, deliver: Callable[[Message], Awaitable[None]]) -> None:
        self._traffic.received += _LENGTH_BYTES + len(data)
        message = decode_message(data)
        is_large = len(data) > MAX_BULK_BYTES
        if isinstance(message, ManifestData):
            if not is_large:  # `_read` has already counted a large one
                self.manifests.due = max(self.manifests.due - 1, 0)
        elif is_large:
            raise FormatError(f"a message of {len(data):,} bytes is not a manifest")
        if message is not None:
            await deliver(message)
        elif not self._unknown_limit.take(trio.current_time()):
            raise FormatError("it sends a flood of messages of unknown kinds")

    async def _upload(self, serve: Callable[[Upload], Awaitable[UploadAnswer]], report: Callable[[Sent], None]) -> None:
        while True:
            if not self.uploads:
                await self._has_uploads.park()
            answer = await serve(self.uploads[0])
            for message in answer.messages:
                await self._send_bulk(encode_message(message))
            request = self.uploads.popleft()
            if isinstance(request, ServePiece):
                report(Sent(self.peer, request.key, request.index, answer.piece_bytes))

    async def _send_bulk(self, data: bytes) -> None:
        self._traffic.sent += _LENGTH_BYTES + len(data)
        if self._faults.holds_back:
            await self._hold.send((self._faults.due_at(len(data), trio.current_time()), self._bulk, framed(data)))
        else:
            await self._bulk.send_bulk(len(data).to_bytes(_LENGTH_BYTES, "big"), data)

    async def _release_held(self) -> None:
        async for due_at, stream, data in self._held:
            await trio.sleep_until(due_at)
            await stream.send_bulk(data)
