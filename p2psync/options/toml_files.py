"""TOML files as people type them. Each parser of a value raises a ValueError that says what it allows."""

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

from p2psync.errors import Error
from p2psync.system.text_files import read_text

Parser: TypeAlias = Callable[[object], Any]

# Text that is copied from a web page has no-break spaces, which TOML refuses. Within quotes they may be meant.
_QUOTED_OR_NO_BREAK_SPACE = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|\xa0""")


def read_toml(path: Path, error_kind: type[Error], example: str) -> dict[str, Any]:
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
    close = difflib.get_close_matches(word.lower(), list(known), 1, cutoff)
    return f"Did you mean {close[0]!r}? " if close else ""


def whole(least: int, most: int) -> Parser:
    def parse(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise ValueError(f"a whole number from {least:,} to {most:,}" + ", without quotes" * isinstance(value, str))
        return value

    return parse


def one_of(choices: Iterable[str]) -> Parser:
    allowed = list(choices)

    def parse(value: object) -> object:
        if value not in allowed:
            raise ValueError("one of " + ", ".join(f'"{name}"' for name in allowed))
        return value

    return parse


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text in quotes")
    return value


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false, without quotes")
    return value
