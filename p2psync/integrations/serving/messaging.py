"""Sending and receiving one message, with open files attached, on a blocking Unix socket."""

import socket
from collections.abc import Sequence
from typing import TypeVar

from p2psync.codec.packing import unpack
from p2psync.ipc.framing import MessageReader, attachment, framed
from p2psync.system.files import RawFile

T = TypeVar("T")


def send(connection: socket.socket, message: object, files: Sequence[RawFile] = ()) -> None:
    data = memoryview(framed(message))
    sent = connection.sendmsg([data], attachment(files))
    if sent < len(data):
        connection.sendall(data[sent:])


def receive(connection: socket.socket, schema: type[T]) -> tuple[T, list[RawFile]]:
    """Returns the next message and its files. Raises `EOFError` if the other end closes first."""
    reader = MessageReader()
    while reader.needs:
        reader.add(*connection.recvmsg(reader.needs, MessageReader.ANCILLARY_BYTES)[:2])
    return unpack(reader.body, schema, "a message between p2psync and its engine"), reader.files
