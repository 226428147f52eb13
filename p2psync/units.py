"""Parses shares, times, sizes and rates as people write them. Each parser's ValueError says what it allows."""

import math
import re
from collections.abc import Callable
from typing import TypeVar

from p2psync.errors import UsageError

T = TypeVar("T")

_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2.0**10, "mi": 2.0**20, "gi": 2.0**30}
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "min": 60.0, "h": 3600.0}
_QUANTITY = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*(\S*)")
_DATA_UNIT = re.compile(r"((?i:[kmg]i|[kmgt]|))(B|b|(?i:bits?|bytes?))(/s|ps|)")  # prefix, bits or bytes, per second


def parse_share(value: object) -> float:
    """Returns a share from 0 to 1. `5%` and `0.05` are the same."""
    number, unit = _split(value)
    share = {"": number, "%": number / 100}.get(unit, math.nan)
    if not 0 <= share <= 1:
        raise ValueError("a share from 0 to 1, or a percentage up to 100%, like 0.05 or 5%")
    return share


def parse_seconds(value: object) -> float:
    number, unit = _split(value)
    if number == 0 and not unit:
        return 0.0
    seconds = number * _SECONDS.get(unit.lower(), math.nan)
    if not seconds >= 0:
        raise ValueError("a time from 0 up, in ms, s, min or h, like 80 ms")
    return seconds


def parse_bytes(value: object) -> float:
    """Returns a size in bytes. `Mb` is refused: it should mean megabits, and is often meant as megabytes."""
    number, unit = _split(value)
    match = _DATA_UNIT.fullmatch(unit)
    if not match or match[3] or not _is_bytes(match[2]) or not number > 0:
        raise ValueError("a size above 0, in B, kB, MB, GB, TB, KiB, MiB or GiB, like 140 MB")
    return number * _PREFIXES[match[1].lower()]


def parse_rate(value: object) -> float:
    """Returns a rate in bytes a second."""
    number, unit = _split(value)
    match = _DATA_UNIT.fullmatch(unit)
    if not match or not number > 0 or (not match[3] and not match[2].lower().startswith("bit")):
        raise ValueError("a rate above 0, in kbit/s, Mbit/s, Gbit/s, kB/s, MB/s or GB/s, like 50 Mbit/s")
    return number * _PREFIXES[match[1].lower()] / (1 if _is_bytes(match[2]) else 8)


def parse_named(parse: Callable[[object], T], value: object, name: str) -> T:
    """Calls one of the parsers, and turns its ValueError into a `UsageError` that names the option."""
    try:
        return parse(value)
    except ValueError as allowed:
        raise UsageError(f"{name} must be {allowed}; {value!r} is not") from None


def _is_bytes(unit: str) -> bool:
    return unit == "B" or unit.lower().startswith("byte")


def _split(value: object) -> tuple[float, str]:
    """Returns the number and its unit, which may be empty. The number is NaN for anything but a finite quantity."""
    match = _QUANTITY.fullmatch(str(value).strip())
    if not match or not math.isfinite(float(match[1])):
        return math.nan, ""
    return float(match[1]), match[2]
