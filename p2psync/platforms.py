"""Refuses to run on Windows, which lacks the POSIX locks and the passing of descriptors that a node needs."""

import sys

from p2psync.errors import Error

WINDOWS_ADVICE = (
    "p2psync does not run on Windows itself. Install it inside WSL 2: https://learn.microsoft.com/windows/wsl/install"
)


def is_windows() -> bool:
    return sys.platform == "win32"


def refuse_windows() -> None:
    if is_windows():
        raise Error(WINDOWS_ADVICE)
