"""Ends the node when its starter, the client process that started it, is gone."""

import os
import select
import signal
import sys
import threading

_CHECK_SECONDS = 0.5

_parent: int | None = None


def end_with_starter() -> None:
    """Starts a thread that sends this process SIGTERM once the starter is gone."""
    global _parent
    _parent = os.getppid()
    threading.Thread(target=_watch, daemon=True).start()


def is_starter_gone(within: float = 0.0) -> bool:
    """Waits up to `within` seconds for the starter to end, and returns whether it has.

    stdin closes when the starter ends, unless a child that it forked outside Python still holds the pipe. So this
    also checks for a new parent.
    """
    if _parent is None:
        return False
    if os.getppid() != _parent:
        return True
    readable, _, _ = select.select([sys.stdin], [], [], within)
    return bool(readable)


def _watch() -> None:
    while not is_starter_gone(_CHECK_SECONDS):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
