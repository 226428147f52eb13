"""Bytes and text from a peer, before anything relies on them."""

from collections.abc import Sized
from typing import Any, TypeVar

import msgpack

from p2psync.errors import FormatError

MAX_ITEMS = 1024  # in one list
MAX_VALUES = 4096  # in all the lists and maps of one message

_MAX_TEXT = 300

S = TypeVar("S", bound=Sized)


def unpack_small(data: bytes, what: str) -> Any:
    """One byte of msgpack can stand for a list of sixty, and five for one of any length, so both are counted."""
    values = 0

    def count(container: S) -> S:
        nonlocal values
        values += len(container)
        if values > MAX_VALUES:
            raise FormatError(f"{what} has more than {MAX_VALUES:,} values")
        return container

    hook = count if len(data) > MAX_VALUES else None
    try:
        return msgpack.unpackb(data, max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS, list_hook=hook, object_hook=hook)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise FormatError(f"{what} is not valid msgpack, or is too long or too deep") from error


def as_line(quoting_a_peer: object) -> str:
    """Short, and with nothing that could steer a terminal or pass for another line of a log."""
    text = str(quoting_a_peer)
    return printable(text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "...")


def printable(text: str) -> str:
    """Names come from files and peers, and must not be able to steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
