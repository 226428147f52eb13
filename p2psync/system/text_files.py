"""Reading a small text file that a user typed or saved, such as an invite, a peer list or a settings file."""

import re
from pathlib import Path

import webencodings

from p2psync.errors import Error

_MAX_BYTES = 1 << 20


def read_text(path: Path, error_kind: type[Error]) -> str:
    """Returns the file's text, or raises an `error_kind` that names the file and does not quote it."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise error_kind(f"{path} cannot be read: {error.strerror}") from error
    if len(data) > _MAX_BYTES:
        raise error_kind(f"{path} is over 1 MiB, too large for a file of this kind")
    try:
        return decode_text(data)
    except ValueError as error:
        raise error_kind(f"{path}, {error}") from None


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, or UTF-16 that has a byte-order mark, and ends each line with a line feed.

    Anything else raises a `ValueError`. In a few short lines, a detector takes one 8-bit encoding for another, and so
    would alter a path without a word.
    """
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line}: the text is not valid {error.encoding.upper()}, and may be Latin-1 or Windows-1252: "
            "save the file as UTF-8"
        ) from None
    return re.sub("\r\n?", "\n", text)


def without_comments(text: str) -> str:
    """Drops all from a # to the end of its line, and keeps the lines' numbers."""
    return "\n".join(line.partition("#")[0] for line in text.splitlines())
