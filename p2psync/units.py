"""Quantities as people write them. Each parser raises a ValueError that says what it allows."""

import math
import re
from collections.abc import Callable
from typing import TypeVar

from p2psync.errors import UsageError

T = TypeVar("T")

_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2.0**10, "mi": 2.0**20, "gi": 2.0**30}
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "min": 60.0, "h": 3600.0}
_QUANTITY = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*(\S*)")
_DATA_UNIT = re.compile(r"((?i:[kmg]i|[kmgt]|))(B|b|(?i:bits?|bytes?))(/s|ps|)")


def parse_share(value: object) -> float:
    """5% and 0.05 are the same."""
    number, unit = _split(value)
    share = {"": number, "%": number / 100}.get(unit, math.nan)
    if not 0 <= share <= 1:
        raise ValueError("a share from 0 to 1, or a percentage up to 100%, like 0.05 or 5%")
    return share


def parse_seconds(value: object) -> float:
    number, unit = _split(value)
    seconds = 0.0 if (number, unit) == (0, "") else number * _SECONDS.get(unit.lower(), math.nan)
    if not seconds >= 0:
        raise ValueError("a time from 0 up, in ms, s, min or h, like 80 ms")
    return seconds


def parse_bytes(value: object) -> float:
    """`Mb` is refused: it should mean megabits, and is often meant as megabytes."""
    number, unit = _split(value)
    match = _DATA_UNIT.fullmatch(unit)
    if not match or match[3] or not _is_bytes(match[2]) or not number > 0:
        raise ValueError("a size above 0, in B, kB, MB, GB, TB, KiB, MiB or GiB, like 140 MB")
    return number * _PREFIXES[match[1].lower()]


def parse_rate(value: object) -> float:
    """In bytes a second."""
    number, unit = _split(value)
    match = _DATA_UNIT.fullmatch(unit)
    if not match or not number > 0 or (not match[3] and not match[2].lower().startswith("bit")):
        raise ValueError("a rate above 0, in kbit/s, Mbit/s, Gbit/s, kB/s, MB/s or GB/s, like 50 Mbit/s")
    return number * _PREFIXES[match[1].lower()] / (1 if _is_bytes(match[2]) else 8)


def parse_named(parse: Callable[[object], T], value: object, name: str) -> T:
    try:
        return parse(value)
    except ValueError as allowed:
        raise UsageError(f"{name} must be {allowed}; {value!r} is not") from None


def _is_bytes(unit: str) -> bool:
    return unit == "B" or unit.lower().startswith("byte")


def _split(value: object) -> tuple[float, str]:
    """NaN for anything that is not a finite number with perhaps a unit."""
    match = _QUANTITY.fullmatch(str(value).strip())
    return (float(match[1]), match[2]) if match and math.isfinite(float(match[1])) else (math.nan, "")
