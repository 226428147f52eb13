"""The bytes that a stream has yet to send, in the order in which it was given them."""

from collections import deque
from collections.abc import Callable

import trio

from p2psync.node.net.channel import frames


class Outbox:
    def __init__(self, stream_id: int, on_finished: Callable[[], None]) -> None:
        self.window = frames.INITIAL_WINDOW_BYTES
        self.urgent_bytes = 0
        self.added = self.written = 0  # since the stream began
        self.progress = trio.lowlevel.ParkingLot()
        self.is_finished = False
        self._stream_id = stream_id
        self._on_finished = on_finished
        self._framed = 0
        self._pieces: deque[bytearray | memoryview] = deque()  # urgent bytes are copied, bulk is borrowed
        self._owes_fin = False
        self._fin_framed = False

    @property
    def sendable_bytes(self) -> int:
        return min(self.added - self._framed, self.window)

    @property
    def has_frame(self) -> bool:
        return self.window > 0 if self._pieces else self._owes_fin

    def add_urgent(self, data: bytes) -> None:
        self.added += len(data)
        self.urgent_bytes += len(data)
        if self._pieces and isinstance(last := self._pieces[-1], bytearray):
            last += data
        elif data:
            self._pieces.append(bytearray(data))

    def add_bulk(self, pieces: tuple[bytes | memoryview, ...]) -> None:
        views = [memoryview(piece).cast("B") for piece in pieces if len(piece)]
        self.added += sum(map(len, views))
        self._pieces += views

    def add_fin(self) -> None:
        self._owes_fin = True

    def stop_borrowing(self) -> None:
        self._pieces = deque(
            memoryview(bytes(piece)) if isinstance(piece, memoryview) else piece for piece in self._pieces
        )

    def take_frame(self, limit: int) -> bytes:
        """Needs `has_frame`. `limit` is on the payload."""
        if not self._pieces:
            self._owes_fin = False
            self._fin_framed = True
            return frames.header(frames.WINDOW_UPDATE, frames.FIN, self._stream_id, 0)
        left = min(limit, self.sendable_bytes)
        self.window -= left
        self._framed += left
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
        """The kernel has taken every frame so far."""
        self.written = self._framed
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
