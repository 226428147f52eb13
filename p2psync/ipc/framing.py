"""Messages on a Unix socket: a length, then msgpack, with any file descriptors attached."""

import os
import socket
import stat
import struct
from collections.abc import Sequence
from pathlib import Path

import msgspec
from blake3 import blake3

from p2psync import errors
from p2psync.store.home.home import Home
from p2psync.system.files import RawFile

LENGTH_PREFIX = struct.Struct("<I")
MAX_DESCRIPTORS = 32

_MAX_SOCKET_PATH = 100  # macOS allows 104 bytes, Linux 108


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


def socket_path(home: Home) -> Path:
    """In a folder that only this user can enter: inside the home, unless that path is too long for a socket."""
    path = home / "run" / "node.sock"
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        # Not $TMPDIR: every process of this user must arrive at the same place.
        path = Path(f"/tmp/p2psync-{os.getuid()}", blake3(os.fsencode(home.path)).hexdigest(12))
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        found = path.parent.lstat()
    except OSError as error:
        raise errors.HomeError(f"{path.parent} cannot be used: {error.strerror}") from error
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise errors.HomeError(f"{path.parent} is not a folder of this user's")
    if found.st_mode & 0o077:
        path.parent.chmod(0o700)
    return path
