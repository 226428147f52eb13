"""A yamux connection: its streams, the frames that arrive for them, and the limits on a peer."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable

import trio
from libp2p.abc import ISecureConn
from libp2p.connection_types import ConnectionType
from libp2p.peer.id import ID
from libp2p.stream_muxer.exceptions import MuxedConnUnavailable
from multiaddr import Multiaddr

from p2psync.node.net.channel import frames, keepalive
from p2psync.node.net.channel.encrypted_socket import MAX_READ_BYTES
from p2psync.node.net.channel.errors import ProtocolViolation
from p2psync.node.net.channel.sender import FrameSender
from p2psync.node.net.channel.stream import WIDE_WINDOW_BYTES, Stream, StreamOwner
from p2psync.node.net.channel.upgrade import take_socket

logger = logging.getLogger(__name__)

MAX_STREAMS = 32  # opened by each end
MAX_NARROW_UNREAD_BYTES = 1 << 20  # over all the streams that lack the wide window
MAX_CONTROL_BYTES = 64 << 10  # of yamux's own frames, waiting to be written

_NARROW_READ_BYTES = 32 << 10  # keeps each turn short when a stranger sends a flood of tiny frames


class Connection(StreamOwner):
    """One yamux session with a peer, behind libp2p's interface for a multiplexed connection.

    It owns the socket, the sender and the streams. `LeanMuxer` makes it after the Noise handshake, and libp2p calls
    `start`. It is open until `abort` sets `end_reason`, which is final: every close and every failure ends there.
    It is also the `FrameHandler` for the frames that it reads.
    """

    def __init__(self, conn: ISecureConn, peer_id: ID) -> None:
        self.peer_id = peer_id
        self.secured_conn = conn
        self.event_started = trio.Event()
        self.end_reason: str | None = None
        self._remote_address = conn.get_remote_address()
        self._socket, self._early_plaintext = take_socket(conn)
        self._sender = FrameSender(self._socket)
        self._streams: dict[int, Stream] = {}
        self._next_id = 1 if conn.is_initiator else 2  # the initiator's streams are odd, and the responder's even
        self._unaccepted: deque[Stream] = deque()
        self._acceptor = trio.lowlevel.ParkingLot()
        self._frame_stream: Stream | None = None  # the stream of the frame that is being read
        self._frame_flags = 0
        self._scope = trio.CancelScope()
        self._ended = trio.Event()

    @property
    def is_initiator(self) -> bool:
        return self.secured_conn.is_initiator

    @property
    def is_established(self) -> bool:
        return self.event_started.is_set() and not self.is_closed

    @property
    def is_closed(self) -> bool:
        return self.end_reason is not None

    async def start(self) -> None:
        """Reads, writes and pings for as long as the connection lasts."""
        self.event_started.set()
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    for job in (self._receive, self._sender.run, self._keep_alive):
                        nursery.start_soon(self._contain, job)
        finally:
            await self.close()

    async def close(self) -> None:
        """Closes without waiting. Urgent data still leaves if the kernel takes it at once; queued bulk does not."""
        if not self.is_closed:
            self._sender.say_goodbye()
            self.abort("this node closed the connection")

    def abort(self, reason: str) -> None:
        if self.is_closed:
            return
        logger.debug("the connection to %s ended: %s", self.peer_id, reason)
        self.end_reason = reason
        self._scope.cancel()
        self._socket.close()
        for stream in self._streams.values():
            stream.on_lost(reason)
        self._streams.clear()
        self._unaccepted.clear()
        self._acceptor.unpark_all()
        self._ended.set()

    async def wait_closed(self) -> None:
        await self._ended.wait()

    async def open_stream(self) -> Stream:
        await trio.lowlevel.checkpoint()
        if self.is_closed or self._count_streams_like(self._next_id) >= MAX_STREAMS:
            raise MuxedConnUnavailable(self.end_reason or "too many open streams")
        stream = self._add_stream(self._next_id, frames.SYN)
        self._next_id += 2
        return stream

    async def accept_stream(self) -> Stream:
        await trio.lowlevel.checkpoint()
        while not self._unaccepted:
            if self.is_closed:
                raise MuxedConnUnavailable(self.end_reason)
            await self._acceptor.park()
        return self._unaccepted.popleft()

    def get_remote_address(self) -> tuple[str, int] | None:
        return self._remote_address

    def get_transport_addresses(self) -> list[Multiaddr]:
        return self.secured_conn.get_transport_addresses()

    def get_connection_type(self) -> ConnectionType:
        return self.secured_conn.get_connection_type()

    def send_control(self, kind: int, flags: int, stream_id: int, length: int) -> None:
        self._sender.send_control(kind, flags, stream_id, length)
        if self._sender.control_bytes > MAX_CONTROL_BYTES:
            self.abort("the peer asks for answers and does not read them")

    def release(self, stream: Stream) -> None:
        if self._streams.get(stream.stream_id) is stream:
            del self._streams[stream.stream_id]

    def begin_frame(self, kind: int, flags: int, stream_id: int, length: int) -> None:
        self._frame_stream = None
        self._frame_flags = flags
        if self.is_closed:
            return
        if kind == frames.GO_AWAY:
            self.abort("the peer closed the connection")
        elif kind == frames.PING:
            if flags & frames.SYN:
                self.send_control(frames.PING, frames.ACK, 0, length)
        else:
            if flags & frames.SYN:
                self._admit_stream(stream_id)
            stream = self._streams.get(stream_id)
            self._frame_stream = stream
            if stream is None:  # frames can still be under way to a stream that was reset
                if kind == frames.DATA and length > WIDE_WINDOW_BYTES:
                    raise ProtocolViolation("a window overrun")
            elif kind == frames.DATA:
                stream.on_data_header(length)
            else:
                stream.on_window_update(length)

    def take_payload(self, piece: memoryview) -> None:
        if self._frame_stream is not None:
            self._frame_stream.on_data(piece)

    def end_frame(self) -> None:
        if self._frame_stream is not None:
            if self._frame_flags & frames.RST:
                self._frame_stream.on_reset("the peer reset the stream")
            elif self._frame_flags & frames.FIN:
                self._frame_stream.on_fin()

    async def _contain(self, job: Callable[[], Awaitable[None]]) -> None:
        """Runs a task, and makes its failure end only this connection. In libp2p it would end the whole host."""
        try:
            await job()
        except ProtocolViolation as error:
            self.abort(f"the peer sent {error}")
        except (OSError, trio.ClosedResourceError) as error:
            self.abort(str(error))
        except Exception as error:
            logger.exception("dropped the connection to %s", self.peer_id)
            self.abort(repr(error))

    async def _receive(self) -> None:
        parser = frames.FrameParser(self)
        limit = _NARROW_READ_BYTES
        parser.feed(self._early_plaintext)
        while True:
            for plaintext in await self._socket.receive(limit):
                parser.feed(plaintext)
            narrow = [stream.unread_bytes for stream in self._streams.values() if not stream.is_wide]
            if sum(narrow) > MAX_NARROW_UNREAD_BYTES:
                raise ProtocolViolation("too much data that nothing reads")
            has_wide_stream = len(narrow) < len(self._streams)
            limit = MAX_READ_BYTES if has_wide_stream else _NARROW_READ_BYTES

    async def _keep_alive(self) -> None:
        await keepalive.wait_for_silence(self._socket, lambda: self.send_control(frames.PING, frames.SYN, 0, 0))
        self.abort("the peer went silent")

    def _admit_stream(self, stream_id: int) -> None:
        """Queues a stream that the peer has opened for `accept_stream`, or resets it if there are too many."""
        if stream_id % 2 == self._next_id % 2 or stream_id in self._streams:
            raise ProtocolViolation("a stream id that it may not use")
        if max(len(self._unaccepted), self._count_streams_like(stream_id)) >= MAX_STREAMS:
            self.send_control(frames.WINDOW_UPDATE, frames.RST, stream_id, 0)
        else:
            self._unaccepted.append(self._add_stream(stream_id, frames.ACK))
            self._acceptor.unpark_all()

    def _add_stream(self, stream_id: int, flag: int) -> Stream:
        stream = Stream(self, self._sender, stream_id)
        self._streams[stream_id] = stream
        self.send_control(frames.WINDOW_UPDATE, flag, stream_id, 0)
        return stream

    def _count_streams_like(self, stream_id: int) -> int:
        """Counts the streams from the end that opens `stream_id`."""
        return sum(other % 2 == stream_id % 2 for other in self._streams)
