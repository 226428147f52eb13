"""Ctrl-C and SIGTERM unwind the stack like an error, so that every node is closed on the way out."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Stopped(SystemExit):
    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


def stop_on_signals() -> None:
    def stop(number: int, _: FrameType | None) -> None:
        raise Stopped(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


@contextmanager
def until_stopped() -> Iterator[None]:
    """For work that has no end of its own, where being told to stop is success."""
    try:
        yield
    except Stopped:
        return
