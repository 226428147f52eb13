"""One line of a diagnosis."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    """What one check found, and what the user can do about it. The fields are public, through `--json`."""

    state: Literal["ok", "note", "problem"]
    subject: Literal["home", "node", "invite", "peer", "mirror"]
    message: str
    advice: str | None = None
