"""Guards for what a peer sends: bounded unpacking of its bytes, and escaping of its text."""

from collections.abc import Sized
from typing import Any, TypeVar

import msgpack

from p2psync.errors import FormatError

MAX_ITEMS = 1024  # in one list
MAX_VALUES = 4096  # in all the lists and maps of one message

_MAX_TEXT = 300

S = TypeVar("S", bound=Sized)


def unpack_small(data: bytes, what: str) -> Any:
    """Unpack msgpack with a bound on the memory that it takes, or raise `FormatError` about `what`.

    One byte can stand for a list that takes sixty, and five for a list of any length, so values are counted as well as
    each list's length.
    """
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
    """Shorten and escape text, so that it can neither steer a terminal nor pass for another line of a log."""
    text = str(quoting_a_peer)
    if len(text) > _MAX_TEXT:
        text = text[:_MAX_TEXT] + "..."
    return printable(text)


def printable(text: str) -> str:
    """Escape what is not printable. Names come from files and peers, and must not be able to steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
