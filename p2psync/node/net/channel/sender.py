"""Decides the order in which a connection's frames leave."""

from contextlib import suppress

import trio

from p2psync.node.net.channel import frames
from p2psync.node.net.channel.cipher import MAX_PLAINTEXT_BYTES
from p2psync.node.net.channel.encrypted_socket import EncryptedSocket
from p2psync.node.net.channel.outbox import StreamOutbox
from p2psync.node.net.channel.send_buffer import MAX_BACKLOG_BYTES, SendBufferSizer

MAX_BATCH_BYTES = 512 << 10

_MAX_PAYLOAD_BYTES = MAX_PLAINTEXT_BYTES - frames.HEADER_BYTES  # one frame fills one Noise message
_TURN_BYTES = 512 << 10  # then other tasks run


class FrameSender:
    """The one writer of a connection: yamux's own frames, then urgent data, then bulk from each stream in turn.

    `Connection` owns it and calls `run`. A stream calls `schedule` when its outbox may have a frame.
    """

    def __init__(self, socket: EncryptedSocket) -> None:
        self._socket = socket
        self._buffer_sizer = SendBufferSizer()
        self._control = bytearray()
        self._waiting: dict[StreamOutbox, None] = {}  # a set that keeps the order of turns
        self._in_batch: set[StreamOutbox] = set()
        self._work = trio.lowlevel.ParkingLot()

    @property
    def control_bytes(self) -> int:
        return len(self._control)

    def send_control(self, kind: int, flags: int, stream_id: int, length: int) -> None:
        self._control += frames.header(kind, flags, stream_id, length)
        self._work.unpark_all()

    def schedule(self, outbox: StreamOutbox) -> None:
        """Gives the outbox a turn, if it has a frame to send."""
        if outbox not in self._waiting and outbox.has_frame:
            self._waiting[outbox] = None
            self._work.unpark_all()

    async def run(self) -> None:
        while True:
            if not (self._control or self._waiting):
                await self._work.park()
            elif self._socket.is_writable():
                await trio.lowlevel.checkpoint()
            else:
                await self._socket.wait_writable()
            turn_ends_at = self._socket.bytes_written + _TURN_BYTES
            while self._socket.bytes_written < turn_ends_at and self._queue_batch():
                while not self._socket.flush():
                    await self._socket.wait_writable()
                while self._in_batch:
                    self._in_batch.pop().mark_written()

    def say_goodbye(self) -> None:
        """Hands the kernel what is urgent and a last frame, as far as it takes them at once."""
        self._queue_urgent()
        self._socket.queue(frames.header(frames.GO_AWAY, 0, 0, 0))
        self._socket.limit_unsent(4 * MAX_BACKLOG_BYTES)
        with suppress(OSError):
            self._socket.flush()

    def _queue_batch(self) -> bool:
        """Encrypts the next frames into the socket's queue, and returns whether there were any."""
        queued = self._queue_urgent()
        if self._waiting:
            backlog = self._buffer_sizer.backlog_bytes(trio.current_time())
            self._socket.limit_unsent(backlog)
            # Bulk stays unencrypted, where it can be overtaken, until the kernel is about to run out.
            if self._socket.is_writable():
                queued |= self._queue_bulk(min(backlog, MAX_BATCH_BYTES))
        return queued

    def _queue_urgent(self) -> bool:
        batch = self._control
        self._control = bytearray()
        for outbox in list(self._waiting):
            while outbox.urgent_bytes and outbox.has_frame and len(batch) < MAX_BATCH_BYTES:
                batch += outbox.take_frame(_MAX_PAYLOAD_BYTES)
                self._in_batch.add(outbox)
            if not outbox.has_frame:
                del self._waiting[outbox]
        if batch:
            self._socket.queue(bytes(batch))
        return bool(batch)

    def _queue_bulk(self, budget: int) -> bool:
        left = budget
        while self._waiting and left > 0:
            outbox = next(iter(self._waiting))
            del self._waiting[outbox]
            # A chunk is a power of two and a short header, whose last bytes are not worth a write of their own.
            fits = outbox.sendable_bytes <= left + budget // 8
            frame = outbox.take_frame(_MAX_PAYLOAD_BYTES if fits else min(left, _MAX_PAYLOAD_BYTES))
            self._socket.queue(frame)
            self._in_batch.add(outbox)
            left -= len(frame)
            if outbox.has_frame:
                self._waiting[outbox] = None
        self._buffer_sizer.record(budget - left)
        return left < budget
