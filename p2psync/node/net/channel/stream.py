"""One yamux stream, with its flow control."""

from abc import abstractmethod
from typing import Self

import trio
from libp2p.abc import IMuxedConn, IMuxedStream

from p2psync.node.net.channel import frames
from p2psync.node.net.channel.errors import ProtocolViolation, StreamClosed, StreamEnded, StreamReset
from p2psync.node.net.channel.inbox import StreamInbox
from p2psync.node.net.channel.outbox import StreamOutbox
from p2psync.node.net.channel.sender import FrameSender

WIDE_WINDOW_BYTES = 32 << 20  # 1 Gbit/s at 100 ms is 12.5 MB
WIDEN_AFTER_BYTES = 64 << 10  # more than the node reads from a peer before it has proved the secret
MAX_URGENT_BYTES = 16 << 20

_GRANTS_PER_WINDOW = 8
# A reader whose data is already there lets other tasks run after this many reads, or bytes.
_READS_PER_TURN = 128
_BYTES_PER_TURN = 2 << 20


class StreamOwner(IMuxedConn):
    """What a stream needs from the connection that carries it. `Connection` is the only implementation."""

    @abstractmethod
    def send_control(self, kind: int, flags: int, stream_id: int, length: int) -> None:
        """Queues a frame with no payload, ahead of all data."""

    @abstractmethod
    def release(self, stream: "Stream") -> None:
        """Forgets a stream that has ended in both directions, or was reset."""

    @abstractmethod
    def abort(self, reason: str) -> None:
        """Ends the connection and all its streams at once, and sends nothing more."""

    @abstractmethod
    def get_remote_address(self) -> tuple[str, int] | None: ...


class Stream(IMuxedStream):
    """An ordered stream of bytes in each direction, which owns the buffers of both.

    libp2p calls `read` and `write`. The node's own protocols call `receive_exactly`, `send_urgent` and `send_bulk`,
    which copy and wait less. The connection calls the `on_` methods as frames arrive. There is one reader at a time,
    and bytes leave in the order of the calls that sent them, whichever the method.

    Each direction ends with a FIN: `_closed_here` for sending, and `_closed_there` for receiving. A reset, or the loss
    of the connection, sets `_failure` and ends both.

    The receive window starts *narrow*, at yamux's initial size, so that a stranger can make the node buffer little.
    It becomes *wide* after `allow_wide_window`, once `WIDEN_AFTER_BYTES` have been read.
    """

    muxed_conn: StreamOwner

    def __init__(self, connection: StreamOwner, sender: FrameSender, stream_id: int) -> None:
        self.muxed_conn = connection
        self.stream_id = stream_id
        self.is_wide = False
        self._sender = sender
        self._inbox = StreamInbox()
        self._outbox = StreamOutbox(stream_id, self._release_if_finished)
        self._may_widen = False
        self._window = frames.INITIAL_WINDOW_BYTES  # what the peer may still send
        self._bytes_read = 0
        self._bytes_wanted = 0  # by the reader that is waiting
        self._turn_left = _BYTES_PER_TURN
        self._reader = trio.lowlevel.ParkingLot()
        self._closed_here = False
        self._closed_there = False
        self._failure: str | None = None

    @property
    def unread_bytes(self) -> int:
        return self._inbox.size

    def allow_wide_window(self) -> None:
        self._may_widen = True

    async def receive_exactly(self, count: int) -> bytes:
        """Reads `count` bytes, or none if cancelled. What came before the connection was lost can still be read."""
        if self._inbox.size < count or self._turn_left <= 0:
            await self._wait_for(count)
        return self._take(count)

    def send_urgent(self, data: bytes) -> None:
        """Queues a copy of `data` ahead of other streams' bulk. If the stream has ended, only its reader is told."""
        if self._failure is None and not self._closed_here:
            self._outbox.add_urgent(data)
            self._sender.schedule(self._outbox)
            if self._outbox.urgent_bytes > MAX_URGENT_BYTES:
                self.muxed_conn.abort("the peer does not read its messages")

    async def send_bulk(self, *pieces: bytes | memoryview) -> None:
        """Sends the pieces with no copy, and returns once the kernel has the last byte.

        If cancelled, it sends either nothing or, in time, everything.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        self._raise_if_failed()
        if self._closed_here:
            raise StreamClosed("the stream is closed for sending")
        outbox = self._outbox
        outbox.add_bulk(pieces)
        self._sender.schedule(outbox)
        end = outbox.bytes_added
        try:
            while outbox.bytes_written < end:
                self._raise_if_failed()
                await outbox.progress.park()
        except trio.Cancelled:
            outbox.stop_borrowing()
            raise

    async def read(self, n: int | None = None) -> bytes:
        if n != 0 and (not self._inbox.size or self._turn_left <= 0):
            await self._wait_for(1)
        return self._take(self._inbox.size if n is None or n < 0 else min(n, self._inbox.size))

    async def write(self, data: bytes) -> None:
        await self.send_bulk(data)

    async def close(self) -> None:
        """Ends the sending half, after whatever is queued."""
        if self._failure is None and not self._closed_here:
            self._closed_here = True
            self._outbox.add_fin()
            self._sender.schedule(self._outbox)

    async def reset(self) -> None:
        if self._failure is None:
            self.muxed_conn.send_control(frames.WINDOW_UPDATE, frames.RST, self.stream_id, 0)
            self.on_reset("this node reset the stream")

    def set_deadline(self, ttl: int) -> None:
        raise NotImplementedError("use a trio cancel scope")

    def get_remote_address(self) -> tuple[str, int] | None:
        return self.muxed_conn.get_remote_address()

    async def __aenter__(self) -> Self:
        return self

    def on_data_header(self, length: int) -> None:
        if length > self._window:
            raise ProtocolViolation("a window overrun")
        if length and self._closed_there:
            raise ProtocolViolation("data after the end of a stream")

    def on_data(self, piece: memoryview) -> None:
        if self._failure is not None:
            return
        self._window -= len(piece)
        self._inbox.add(piece)
        if self._inbox.size < self._bytes_wanted:
            self._grant_window()
        elif self._reader:
            self._reader.unpark_all()

    def on_window_update(self, count: int) -> None:
        self._outbox.window += count
        self._sender.schedule(self._outbox)

    def on_fin(self) -> None:
        self._closed_there = self._failure is None
        self._reader.unpark_all()
        self._release_if_finished()

    def on_reset(self, reason: str) -> None:
        self._inbox = StreamInbox()
        self._closed_there = False  # unread bytes are gone, so the reader must not see a clean end
        self.on_lost(reason)
        self.muxed_conn.release(self)

    def on_lost(self, reason: str) -> None:
        self._failure = reason
        self._outbox.discard()
        self._reader.unpark_all()

    async def _wait_for(self, count: int) -> None:
        if self._reader:
            raise trio.BusyResourceError("another task is reading this stream")
        if self._inbox.size >= count:
            await trio.lowlevel.checkpoint()
        self._turn_left = _BYTES_PER_TURN
        self._bytes_wanted = count
        try:
            while self._inbox.size < count:
                if self._closed_there:
                    raise StreamEnded("the peer closed the stream")
                self._raise_if_failed()
                self._grant_window()
                await self._reader.park()
        finally:
            self._bytes_wanted = 0

    def _take(self, count: int) -> bytes:
        data = self._inbox.take(count)
        self._bytes_read += count
        self._turn_left -= count + _BYTES_PER_TURN // _READS_PER_TURN
        if count >= WIDEN_AFTER_BYTES or not self.is_wide or self._turn_left <= 0:
            self._grant_window()
        return data

    def _grant_window(self) -> None:
        """Lets the peer send more, once that is worth a frame.

        Bytes that a waiting reader has asked for count as read, so it can ask for more than a window.
        """
        claimed = min(self._inbox.size, self._bytes_wanted)
        if self._may_widen and self._bytes_read + claimed >= WIDEN_AFTER_BYTES:
            self.is_wide = True
        full = WIDE_WINDOW_BYTES if self.is_wide else frames.INITIAL_WINDOW_BYTES
        grant = full - self._window - (self._inbox.size - claimed)
        if grant >= full // _GRANTS_PER_WINDOW and self._failure is None and not self._closed_there:
            self._window += grant
            self.muxed_conn.send_control(frames.WINDOW_UPDATE, 0, self.stream_id, grant)

    def _release_if_finished(self) -> None:
        if self._closed_there and self._outbox.is_finished:
            self.muxed_conn.release(self)

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise StreamReset(self._failure)
