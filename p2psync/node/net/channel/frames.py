"""The yamux frame format."""

import struct
from typing import Protocol

from p2psync.node.net.channel.errors import Violation

DATA, WINDOW_UPDATE, PING, GO_AWAY = range(4)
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
    def begin_frame(self, kind: int, flags: int, stream_id: int, length: int) -> None: ...

    def take_payload(self, piece: memoryview) -> None: ...

    def end_frame(self) -> None: ...


class FrameParser:
    """Hands a payload on piece by piece, so that a long frame needs no buffer of its own."""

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
                if version != _VERSION or kind > GO_AWAY or (stream_id == 0) != (kind in (PING, GO_AWAY)):
                    raise Violation("a malformed frame")
                at += HEADER_BYTES
                self._payload_left = length if kind == DATA else 0
                handler.begin_frame(kind, flags, stream_id, length)
            if not self._payload_left:
                handler.end_frame()
