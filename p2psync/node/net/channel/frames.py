"""The yamux frame format, and its parser. These frames are unrelated to the frames of a patch."""

import struct
from typing import Protocol

from p2psync.node.net.channel.errors import ProtocolViolation

# Kinds of frame
DATA = 0
WINDOW_UPDATE = 1
PING = 2
GO_AWAY = 3

# Flags
SYN = 1
ACK = 2
FIN = 4
RST = 8

INITIAL_WINDOW_BYTES = 256 << 10

_VERSION = 0
_HEADER = struct.Struct("!BBHII")
HEADER_BYTES = _HEADER.size


def header(kind: int, flags: int, stream_id: int, length: int) -> bytes:
    return _HEADER.pack(_VERSION, kind, flags, stream_id, length)


class FrameHandler(Protocol):
    """Gets each frame from a `FrameParser`: its header, then its payload in any number of pieces, then its end."""

    def begin_frame(self, kind: int, flags: int, stream_id: int, length: int) -> None: ...

    def take_payload(self, piece: memoryview) -> None: ...

    def end_frame(self) -> None: ...


class FrameParser:
    """Splits a connection's plaintext into frames. It passes a payload on as it comes, and so buffers only a header."""

    def __init__(self, handler: FrameHandler) -> None:
        self._handler = handler
        self._partial_header = b""
        self._payload_left = 0

    def feed(self, data: bytes) -> None:
        if self._partial_header:
            data = self._partial_header + data
            self._partial_header = b""
        handler = self._handler
        at = 0
        end = len(data)
        while at < end:
            if self._payload_left:
                piece = memoryview(data)[at : at + self._payload_left]
                at += len(piece)
                self._payload_left -= len(piece)
                handler.take_payload(piece)
            elif end - at < HEADER_BYTES:
                self._partial_header = data[at:]
                return
            else:
                version, kind, flags, stream_id, length = _HEADER.unpack_from(data, at)
                is_for_connection = kind in (PING, GO_AWAY)  # these have the stream id 0, and no other kind has
                if version != _VERSION or kind > GO_AWAY or (stream_id == 0) != is_for_connection:
                    raise ProtocolViolation("a malformed frame")
                at += HEADER_BYTES
                self._payload_left = length if kind == DATA else 0
                handler.begin_frame(kind, flags, stream_id, length)
            if not self._payload_left:
                handler.end_frame()
