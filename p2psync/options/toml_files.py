"""Reading a settings file or a scenario in TOML, and checking the types of its values."""

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from p2psync.errors import Error
from p2psync.system.text_files import read_text

# Returns a value as its user needs it, or raises a ValueError that says what is allowed.
Parser: TypeAlias = Callable[[Any], Any]

# Text that is copied from a web page has no-break spaces, which TOML refuses. Within quotes they may be meant.
_QUOTED_OR_NO_BREAK_SPACE = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|\xa0""")


def read_toml(path: Path, error_kind: type[Error], example: str) -> dict[str, Any]:
    """`example` is a valid line, which an error of syntax shows."""
    content = _QUOTED_OR_NO_BREAK_SPACE.sub(lambda match: match[1] or " ", read_text(path, error_kind))
    if not content.strip():
        raise error_kind(f"{path} is empty")
    try:
        return tomllib.loads(content)
    except tomllib.TOMLDecodeError as error:
        hint = f"Text, or a value with a unit, needs straight quotes, like {example}"
        raise error_kind(f"{path} is not valid TOML: {error}. {hint}") from error
    except RecursionError:
        raise error_kind(f"{path} is nested too deeply") from None


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that names the closest known word, or nothing if none is close."""
    close = difflib.get_close_matches(word.lower(), list(known), 1, cutoff)
    return f"Did you mean {close[0]!r}? " if close else ""


def of_type(kind: object, allowed: str) -> Parser:
    """A parser for a type that msgspec knows. `allowed` describes the type to a user."""

    def parse(value: object) -> Any:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise ValueError(allowed) from None

    return parse


def whole(least: int, most: int) -> Parser:
    kind = Annotated[int, msgspec.Meta(ge=least, le=most)]

    def parse(value: object) -> Any:
        hint = ", without quotes" if isinstance(value, str) else ""
        return of_type(kind, f"a whole number from {least:,} to {most:,}{hint}")(value)

    return parse


def one_of(choices: tuple[str, ...]) -> Parser:
    return of_type(Literal[choices], "one of " + ", ".join(f'"{name}"' for name in choices))


text = of_type(str, "text in quotes")
flag = of_type(bool, "true or false, without quotes")
