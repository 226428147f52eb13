"""Cleaning up whichever way the process is asked to end."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


@contextmanager
def cleanup_stack() -> Iterator[ExitStack]:
    """SIGTERM and SIGHUP unwind it as Ctrl-C does, and none of the three can interrupt the unwinding."""
    cleanup = ExitStack()
    with _handling_signals(signal.default_int_handler):
        try:
            yield cleanup
        finally:
            with _handling_signals(signal.SIG_IGN):
                cleanup.close()


@contextmanager
def _handling_signals(handler: Callable[[int, FrameType | None], object] | signal.Handlers) -> Iterator[None]:
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])):
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
