"""Forwarding what an engine's processes print, and reading it for the reason why they ended."""

import os
import re
import threading
import time
from collections import deque
from contextlib import suppress
from typing import IO

_KEPT_LINES = 2000
_LINE_BYTES = 1000
_RECENT_SECONDS = 60.0  # an older traceback is that of a request, and not why the engine ended
_DRAIN_SECONDS = 2.0

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# Engines put a process's name in round brackets before a line, and a time or a place in square ones.
_PREFIX = r"^(?:\([^)]*\) )?(?:[A-Z]* ?[0-9 :-]*\[[^\]]*\] )?"
# The last line of a traceback, and the indented line in which Pydantic goes on.
_EXCEPTION = re.compile(rf"{_PREFIX}(?:\w+\.)*(\w*(?:Error|Exception)(?:: .*)?)$(?:\n{_PREFIX} +(Value .*))?", re.M)
_POINTS_ELSEWHERE = re.compile(r"root cause|stack trace", re.IGNORECASE)
_BAD_ARGUMENT = re.compile(r"^\S.*?: error: (.*)$", re.M)  # as argparse words it


class EngineOutput:
    """Copies an engine's stdout and stderr to this process's, with a thread each, and keeps the last lines.

    `EngineProcess` owns it. The threads end when all of the engine's processes have.
    """

    def __init__(self, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        self._lines: list[deque[tuple[float, bytes]]] = []
        self._threads = []
        for pipe, descriptor in ((stdout, 1), (stderr, 2)):
            lines = deque[tuple[float, bytes]](maxlen=_KEPT_LINES)
            self._lines.append(lines)
            self._threads.append(threading.Thread(target=_forward, args=[pipe, descriptor, lines], daemon=True))
            self._threads[-1].start()

    def recent_text(self) -> str:
        """Returns the end of stdout, where engines log, and then that of stderr. The engine must have ended."""
        for thread in self._threads:
            thread.join(_DRAIN_SECONDS)
        lines = [line for each in self._lines for line in each.copy()]
        since = time.monotonic() - _RECENT_SECONDS
        return _COLOURS.sub("", b"\n".join(line for at, line in lines if at > since).decode(errors="replace"))


def find_bad_argument(text: str) -> str | None:
    """Returns argparse's last complaint in the text, if it has one."""
    found: list[str] = _BAD_ARGUMENT.findall(text)
    return found[-1] if found else None


def find_cause(text: str) -> str | None:
    """Returns the last exception that says more than that another process has failed."""
    causes = [": ".join(filter(None, parts)) for parts in _EXCEPTION.findall(text)]
    return next((cause for cause in reversed(causes) if not _POINTS_ELSEWHERE.search(cause)), None)


def _forward(pipe: IO[bytes], descriptor: int, lines: deque[tuple[float, bytes]]) -> None:
    unfinished = b""
    with pipe:
        while data := os.read(pipe.fileno(), 1 << 16):
            *finished, unfinished = (line[:_LINE_BYTES] for line in re.split(rb"[\r\n]", unfinished + data))
            lines.extend((time.monotonic(), line) for line in finished)
            with suppress(OSError):  # the engine must not stall because nobody reads this process's output
                while data:
                    data = data[os.write(descriptor, data) :]
