"""The order of names with numbers in them, like checkpoints and layers."""

import re


def natural_order(name: str) -> list[tuple[str, int]]:
    """checkpoint-9 comes before checkpoint-10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]
