"""Checks of the counts and timeouts that callers give to a client's methods."""

from contextlib import suppress

from p2psync.errors import UsageError


def check_count(name: str, value: object) -> int:
    """Return `value` as an int, or raise unless it is a whole number from 0 up. numpy's and torch's integers pass."""
    number = -1
    if hasattr(value, "__index__") and not isinstance(value, bool):
        with suppress(TypeError):
            number = int(value.__index__())
    if not 0 <= number < 1 << 63:
        raise UsageError(f"{name} must be a whole number from 0 up, not {value!r}")
    return number


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise UsageError(f"a timeout must be None or a number of seconds from 0 up, not {timeout!r}")
