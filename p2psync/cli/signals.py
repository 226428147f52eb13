"""What Ctrl-C and SIGTERM do to a command, from its first moment to its last."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from p2psync.errors import Error

_SIGNALS = signal.SIGINT, signal.SIGTERM
_RETRY_SECONDS = 0.05

_held: list[int] = []


class Stopped(SystemExit):
    """Raised in the main thread by a signal, with the exit status that a shell gives that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def hold_signals() -> None:
    """Defers a signal until the command is known, and with it the exit status. A second signal does not wait."""

    def hold(number: int) -> None:
        if _held:
            os._exit(128 + number)
        _held.append(number)

    _handle_with(hold)


def exit_on_signals(is_success: bool = True) -> None:
    """Makes a signal end the process at once, for the time in which there is nothing to close.

    An exception might land in the import of torch, which then aborts.
    """
    _handle_with(lambda number: os._exit(0 if is_success else 128 + number))


def stop_on_signals() -> None:
    """Makes a signal unwind the stack like an error, so that every node is closed on the way out."""

    def stop(number: int) -> None:
        raise Stopped(number)

    def retry_if_lost(fault: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised within a finalizer."""
        if isinstance(fault.exc_value, Stopped):
            threading.Timer(_RETRY_SECONDS, os.kill, [os.getpid(), fault.exc_value.number]).start()
        else:
            sys.__unraisablehook__(fault)

    sys.unraisablehook = retry_if_lost
    _handle_with(stop)


@contextmanager
def until_stopped(is_success: bool = True) -> Iterator[None]:
    """Wraps all of a command's work. `is_success` is for work with no end of its own: a signal then gives status 0."""
    try:
        stop_on_signals()
        yield
    except BaseException as error:
        if not (is_success and _follows_a_stop(error)):
            raise
        if isinstance(error, Error):  # as when systemd has signalled the node too
            from p2psync.cli.ui.output import complain

            complain(str(error))
        raise SystemExit(0) from None
    finally:
        for number in _SIGNALS:  # Python's own exit takes a while
            signal.signal(number, signal.SIG_IGN)


def _follows_a_stop(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, Stopped) or _follows_a_stop(error.__context__))


def _handle_with(handler: Callable[[int], None]) -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda number, _: handler(number))
    if _held:
        handler(_held.pop())
