"""Messages on a Unix socket: a length, then msgpack, with any file descriptors attached."""

import os
import socket
import struct
from collections.abc import Sequence

import msgspec

from p2psync.system.files import RawFile

LENGTH_PREFIX = struct.Struct("<I")
MAX_DESCRIPTORS = 32


def framed(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)  # many times faster than `pack`, which tells in a large swarm's status
    return LENGTH_PREFIX.pack(len(data)) + data


def attachment(files: Sequence[RawFile]) -> list[tuple[int, int, bytes]]:
    """Return the ancillary data with which `sendmsg` passes these files."""
    descriptors = struct.pack(f"{len(files)}i", *(file.descriptor for file in files))
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)] if files else []


class MessageReader:
    """Collects one framed message, and the files that came with it. Its caller does the reading."""

    ANCILLARY_BYTES = socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)

    def __init__(self) -> None:
        self.files: list[RawFile] = []
        self._data = bytearray()

    @property
    def needs(self) -> int:
        """How many bytes to read next, or 0 once the message is whole."""
        length = 0
        if len(self._data) >= LENGTH_PREFIX.size:
            (length,) = LENGTH_PREFIX.unpack_from(self._data)
        return min(LENGTH_PREFIX.size + length - len(self._data), 1 << 20)

    @property
    def body(self) -> bytes:
        return bytes(self._data[LENGTH_PREFIX.size :])

    def add(self, data: bytes, ancillary: list[tuple[int, int, bytes]]) -> None:
        """Take the result of one `recvmsg`. Raise `EOFError` if the other end has closed."""
        for _, _, descriptors in ancillary:
            for (descriptor,) in struct.iter_unpack("i", descriptors):
                os.set_inheritable(descriptor, False)
                self.files.append(RawFile(descriptor))
        if not data:
            raise EOFError
        self._data += data
