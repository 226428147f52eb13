"""Checks of the counts and timeouts that callers give to a client's methods."""

from p2psync.errors import UsageError


def check_count(name: str, value: object) -> int:
    """Takes numpy's and torch's integers too."""
    index = getattr(value, "__index__", None)
    try:
        number = -1 if index is None or isinstance(value, bool) else int(index())
    except TypeError:
        number = -1
    if not 0 <= number < 1 << 63:
        raise UsageError(f"{name} must be a whole number from 0 up, not {value!r}")
    return number


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise UsageError(f"a timeout must be None or a number of seconds from 0 up, not {timeout!r}")
