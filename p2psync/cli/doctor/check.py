"""One line of a diagnosis."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    state: Literal["ok", "note", "problem"]
    subject: Literal["home", "node", "invite", "peer", "mirror"]
    message: str
    advice: str | None = None
