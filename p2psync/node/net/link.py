"""One connection to a neighbour: a stream for control messages, and one for bulk data."""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import trio

from p2psync.errors import FormatError
from p2psync.node.net.channel.stream import Stream
from p2psync.node.net.fault_injection import FaultInjector
from p2psync.node.net.uploads import Answer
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
from p2psync.swarm.events import Sent
from p2psync.throttling import TokenBucket

_LENGTH_BYTES = 4
_MAX_QUEUED_ANSWERS = 16  # parts and manifests; the protocol itself bounds the pieces
_MAX_QUEUED_FORWARDS = 1024  # of 64 KiB
_GOODBYE_SECONDS = 0.5
_MAX_MANIFESTS_DUE = 16
_UNKNOWN_PER_SECOND, _UNKNOWN_AT_ONCE = 500, 5000  # messages of a later release, which the protocol never sees


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0


@dataclass
class Manifests:
    """What all links to one peer share: an answer may come on any of them."""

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
    def __init__(
        self, peer: str, boot: bytes, control: Stream, bulk: Stream, traffic: Traffic, faults: FaultInjector
    ) -> None:
        self.peer = peer
        self.boot = boot
        self.heard_at = trio.current_time()  # on the control stream
        self.uploads: deque[Upload] = deque()  # the first is under way
        self.manifests = Manifests()
        self._unknown = TokenBucket(_UNKNOWN_PER_SECOND, _UNKNOWN_AT_ONCE)
        self._control = control
        self._bulk = bulk
        self._traffic = traffic
        self._faults = faults
        self._has_uploads = trio.lowlevel.ParkingLot()
        self._hold, self._held = trio.open_memory_channel[tuple[float, Stream, bytes]](math.inf)
        self._life = trio.CancelScope()

    def send(self, message: Message) -> None:
        if isinstance(message, GetManifest):
            self.manifests.due = min(self.manifests.due + 1, _MAX_MANIFESTS_DUE)
        data = framed(encode_message(message))
        self._traffic.sent += len(data)
        if self._faults.holds_back:
            self._hold.send_nowait((self._faults.due_at(len(data), trio.current_time()), self._control, data))
        else:
            self._control.send_urgent(data)

    def upload(self, request: Upload) -> None:
        """Data is only read when the stream can take it. A request past the limit is dropped, and will be repeated."""
        most = _MAX_QUEUED_FORWARDS if isinstance(request, Forward) else _MAX_QUEUED_ANSWERS
        if isinstance(request, ServePiece) or len(self.uploads) < most:
            self.uploads.append(request)
            self._has_uploads.unpark_all()

    def close(self) -> None:
        """End once the queued control messages have had time to leave."""
        self._life.deadline = min(self._life.deadline, trio.current_time() + _GOODBYE_SECONDS)

    def abort(self) -> None:
        self._life.cancel()

    async def run(
        self,
        deliver: Callable[[Message], None],
        serve: Callable[[Upload], Awaitable[Answer]],
        report: Callable[[Sent], None],
    ) -> None:
        with self._life:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read, self._control, MAX_CONTROL_BYTES, deliver)
                nursery.start_soon(self._read, self._bulk, MAX_BULK_BYTES, deliver)
                nursery.start_soon(self._upload, serve, report)
                nursery.start_soon(self._release_held)

    async def _read(self, stream: Stream, limit: int, deliver: Callable[[Message], None]) -> None:
        while True:
            length = await _read_length(stream)
            if length > limit and stream is self._bulk and self.manifests.due:
                self.manifests.due -= 1
                async with self.manifests.reading:
                    self._take(await _read_body(stream, length, MAX_MANIFEST_BYTES), deliver)
            else:
                self._take(await _read_body(stream, length, limit), deliver)
            if stream is self._control:
                self.heard_at = trio.current_time()

    def _take(self, data: bytes, deliver: Callable[[Message], None]) -> None:
        self._traffic.received += _LENGTH_BYTES + len(data)
        message = decode_message(data)
        is_large = len(data) > MAX_BULK_BYTES
        if isinstance(message, ManifestData):
            self.manifests.due = max(self.manifests.due - (not is_large), 0)
        elif is_large:
            raise FormatError(f"a message of {len(data):,} bytes is not a manifest")
        if message is not None:
            deliver(message)
        elif not self._unknown.take(trio.current_time()):
            raise FormatError("it sends a flood of messages of unknown kinds")

    async def _upload(self, serve: Callable[[Upload], Awaitable[Answer]], report: Callable[[Sent], None]) -> None:
        while True:
            if not self.uploads:
                await self._has_uploads.park()
            answer = await serve(self.uploads[0])
            for message in answer.messages:
                await self._send_bulk(encode_message(message))
            if isinstance(request := self.uploads.popleft(), ServePiece):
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
