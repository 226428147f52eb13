"""An encrypted TCP socket. Reads and writes never wait, so no cancellation can fall in the middle of one."""

import fcntl
import os
import select
import socket
import sys
import termios
from collections import deque
from contextlib import suppress

import trio

from p2psync.node.net.channel.cipher import MAX_MESSAGE_BYTES, NoiseCipher, missing_bytes

MAX_READ_BYTES = 512 << 10

# Bytes are decrypted before any other task runs, so all the connections of an event loop can share one buffer.
_read_buffer = trio.lowlevel.RunVar[memoryview | None]("read buffer", default=None)


class EncryptedSocket:
    """A TCP socket and its two Noise ciphers. It owns the bytes that are encrypted and not yet written.

    `Connection` receives from it, and `FrameSender` writes to it with `queue` and `flush`.
    """

    def __init__(self, tcp: trio.SocketStream, outgoing: NoiseCipher, incoming: NoiseCipher) -> None:
        self._bytes_read = 0
        self.bytes_written = 0
        self._socket = tcp.socket
        self._outgoing = outgoing
        self._incoming = incoming
        self._partial_message = b""
        self._unwritten: deque[bytes | memoryview] = deque()
        self._unsent_limit = 0
        self._wake_bytes = 1
        self._writability = select.poll()
        self._writability.register(self._socket, select.POLLOUT)
        self._set_option(socket.TCP_NODELAY, 1)

    async def receive(self, limit: int) -> list[bytes]:
        """Reads up to `limit` bytes, and returns the plaintext of each message that they complete, perhaps none."""
        await trio.lowlevel.wait_readable(self._descriptor())
        buffer = _read_buffer.get()
        if buffer is None:
            buffer = memoryview(bytearray(MAX_MESSAGE_BYTES + MAX_READ_BYTES))
            _read_buffer.set(buffer)
        kept = len(self._partial_message)
        try:
            count = os.readv(self._descriptor(), [buffer[kept : kept + limit]])
        except BlockingIOError:
            return []
        if not count:
            raise ConnectionError("the peer hung up")
        self._bytes_read += count
        buffer[:kept] = self._partial_message
        plaintexts, self._partial_message = self._incoming.decrypt(buffer[: kept + count])
        self._wake_after(missing_bytes(self._partial_message))
        return plaintexts

    def count_arrived(self) -> int:
        """Counts all bytes received so far, with those that the kernel keeps back until their message is whole."""
        waiting = fcntl.ioctl(self._descriptor(), termios.FIONREAD, bytes(4))
        return self._bytes_read + int.from_bytes(waiting, sys.byteorder)

    def queue(self, plaintext: bytes) -> None:
        """Encrypts the bytes for `flush` to write. That fixes the order: nothing can overtake them any more."""
        self._unwritten += self._outgoing.encrypt(plaintext)

    def flush(self) -> bool:
        """Writes with at most one system call, and returns whether the kernel has taken everything queued."""
        unwritten = self._unwritten
        if not unwritten:
            return True
        try:
            count = os.writev(self._descriptor(), unwritten)
        except BlockingIOError:
            return False
        self.bytes_written += count
        while unwritten and count >= len(unwritten[0]):
            count -= len(unwritten.popleft())
        if count:
            unwritten[0] = memoryview(unwritten[0])[count:]
        return not unwritten

    def limit_unsent(self, count: int) -> None:
        """Makes the socket writable only while it holds fewer than `count` bytes that TCP has yet to send."""
        if count != self._unsent_limit and hasattr(socket, "TCP_NOTSENT_LOWAT"):
            self._unsent_limit = count
            self._set_option(socket.TCP_NOTSENT_LOWAT, count)

    def is_writable(self) -> bool:
        return bool(self._writability.poll(0))

    async def wait_writable(self) -> None:
        await trio.lowlevel.wait_writable(self._descriptor())

    def close(self) -> None:
        self._unwritten.clear()
        self._socket.close()

    def _wake_after(self, count: int) -> None:
        """Makes the socket readable only at `count` bytes. On a slow link, each packet would otherwise be a wake-up."""
        if count != self._wake_bytes:
            self._wake_bytes = count
            with suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)

    def _descriptor(self) -> int:
        descriptor = self._socket.fileno()
        if descriptor < 0:
            raise ConnectionError("the socket is closed")
        return descriptor

    def _set_option(self, option: int, value: int) -> None:
        with suppress(OSError):  # a sandbox may lack the option; a broken socket shows at the next read
            self._socket.setsockopt(socket.IPPROTO_TCP, option, value)
