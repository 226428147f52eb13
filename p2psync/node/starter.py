"""The client that started this process, and with which it ends."""

import os
import select
import signal
import sys
import threading

_CHECK_SECONDS = 0.5

_parent: int | None = None


def end_with_starter() -> None:
    global _parent
    _parent = os.getppid()
    threading.Thread(target=_watch, daemon=True).start()


def is_starter_gone(within: float = 0.0) -> bool:
    """stdin closes when the starter ends, unless a child that it forked outside Python still holds the pipe."""
    return _parent is not None and (os.getppid() != _parent or bool(select.select([sys.stdin], [], [], within)[0]))


def _watch() -> None:
    while not is_starter_gone(_CHECK_SECONDS):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
