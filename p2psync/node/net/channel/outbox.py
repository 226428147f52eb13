"""The bytes that a stream has yet to send, in the order in which it was given them."""

from collections import deque
from collections.abc import Callable

import trio

from p2psync.node.net.channel import frames


class StreamOutbox:
    """One stream's unsent bytes, and its send window.

    The stream adds bytes, and `FrameSender` takes them out as frames. A byte is first *added*, then *framed*, and then
    *written* to the kernel; each stage has a count since the stream began. Writers wait on `progress`.
    """

    def __init__(self, stream_id: int, on_finished: Callable[[], None]) -> None:
        self.window = frames.INITIAL_WINDOW_BYTES
        self.urgent_bytes = 0
        self.bytes_added = 0
        self.bytes_written = 0
        self.progress = trio.lowlevel.ParkingLot()
        self.is_finished = False
        self._stream_id = stream_id
        self._on_finished = on_finished
        self._bytes_framed = 0
        self._pieces: deque[bytearray | memoryview] = deque()  # urgent bytes are copied, bulk is borrowed
        self._owes_fin = False
        self._fin_framed = False

    @property
    def sendable_bytes(self) -> int:
        return min(self.bytes_added - self._bytes_framed, self.window)

    @property
    def has_frame(self) -> bool:
        return self.window > 0 if self._pieces else self._owes_fin

    def add_urgent(self, data: bytes) -> None:
        self.bytes_added += len(data)
        self.urgent_bytes += len(data)
        last = self._pieces[-1] if self._pieces else None
        if isinstance(last, bytearray):
            last += data
        elif data:
            self._pieces.append(bytearray(data))

    def add_bulk(self, pieces: tuple[bytes | memoryview, ...]) -> None:
        views = [memoryview(piece).cast("B") for piece in pieces if len(piece)]
        self.bytes_added += sum(map(len, views))
        self._pieces += views

    def add_fin(self) -> None:
        self._owes_fin = True

    def stop_borrowing(self) -> None:
        """Copies the queued bulk, so that a cancelled writer may reuse its buffers."""
        self._pieces = deque(
            memoryview(bytes(piece)) if isinstance(piece, memoryview) else piece for piece in self._pieces
        )

    def take_frame(self, limit: int) -> bytes:
        """Returns the next frame, with at most `limit` bytes of payload. `has_frame` must be true."""
        if not self._pieces:
            self._owes_fin = False
            self._fin_framed = True
            return frames.header(frames.WINDOW_UPDATE, frames.FIN, self._stream_id, 0)
        left = min(limit, self.sendable_bytes)
        self.window -= left
        self._bytes_framed += left
        parts: list[bytes | bytearray | memoryview] = [frames.header(frames.DATA, 0, self._stream_id, left)]
        while left:
            piece = self._pieces[0]
            if len(piece) <= left:
                part = self._pieces.popleft()
            elif isinstance(piece, bytearray):
                part = piece[:left]
                del piece[:left]
            else:
                part = piece[:left]
                self._pieces[0] = piece[left:]
            if isinstance(part, bytearray):
                self.urgent_bytes -= len(part)
            parts.append(part)
            left -= len(part)
        return b"".join(parts)

    def mark_written(self) -> None:
        """Notes that the kernel has taken every frame so far, and wakes the writers."""
        self.bytes_written = self._bytes_framed
        if self.progress:
            self.progress.unpark_all()
        if self._fin_framed:
            self.is_finished = True
            self._on_finished()

    def discard(self) -> None:
        self._pieces.clear()
        self._owes_fin = False
        self.urgent_bytes = 0
        self.progress.unpark_all()
