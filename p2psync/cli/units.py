"""Quantities as people write them."""

from p2psync.errors import UsageError


def parse_share(text: str, what: str) -> float:
    """5% and 0.05 are the same."""
    try:
        share = float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        share = -1.0
    if not 0 <= share <= 1:
        raise UsageError(f"{what} must be a share from 0 to 1 or a percentage, like 0.05 or 5%; {text!r} is neither")
    return share
