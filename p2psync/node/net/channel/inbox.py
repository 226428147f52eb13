"""The bytes that a stream has received and nobody has read."""

from collections import deque

# A view keeps its whole Noise message alive, so shorter pieces are copied together instead.
_MIN_VIEW_BYTES = 32 << 10


class StreamInbox:
    """One stream's queue of received bytes. It keeps large pieces as views, and merges small ones."""

    def __init__(self) -> None:
        self.size = 0
        self._pieces: deque[memoryview | bytearray] = deque()
        self._offset = 0  # into the first piece

    def add(self, piece: memoryview) -> None:
        self.size += len(piece)
        if len(piece) >= _MIN_VIEW_BYTES:
            self._pieces.append(piece)
            return
        last = self._pieces[-1] if self._pieces else None
        if isinstance(last, bytearray) and len(last) < _MIN_VIEW_BYTES:
            last += piece
        else:
            self._pieces.append(bytearray(piece))

    def take(self, count: int) -> bytes:
        """Removes and returns the first `count` bytes, where `count` is at most `size`."""
        self.size -= count
        parts = []
        while count:
            first = self._pieces[0]
            part = first[self._offset : self._offset + count]
            parts.append(part)
            count -= len(part)
            self._offset += len(part)
            if self._offset == len(first):
                self._pieces.popleft()
                self._offset = 0
        return b"".join(parts)
