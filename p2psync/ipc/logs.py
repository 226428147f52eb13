"""Log lines, plain or JSON: those of `node.log`, and those that a node passes to the process that started it."""

import json
import logging
import logging.handlers
import os
import sys
import threading
import traceback
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias

from p2psync.options.node_settings import LogFormat, LogLevel
from p2psync.throttling import TokenBucket

LogEntry: TypeAlias = dict[str, Any]

OTHER = "other"  # the event of a line that names none
RECOVERED = "recovered"

_FILE_BYTES = 4 << 20
_LINES_AT_ONCE = 30  # from one place in the code
_LINES_PER_SECOND = 1 / 60
_PASSED_CHARACTERS = 4000  # of a traceback, from its end


def event(name: str, /, **fields: object) -> dict[str, object]:
    """Return the `extra` of a logging call, for a JSON line's event and fields. docs/monitoring.md lists them."""
    return {"p2psync": {"event": name, **fields}}


def level_number(level: str) -> int:
    return logging.getLevelNamesMapping()[level.upper()]


def entry_of(record: logging.LogRecord) -> LogEntry:
    entry: LogEntry = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "level": "error" if record.levelno >= logging.ERROR else record.levelname.lower(),
        "event": OTHER,
        "message": record.getMessage(),
    }
    if record.exc_info and record.exc_info[1] is not None:
        entry["traceback"] = traceback_of(record.exc_info[1])
    return entry | getattr(record, "p2psync", {})


def traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()


def json_line(value: object) -> str:
    """Return JSON that is all ASCII. msgspec's encoder would leave a peer's 8-bit control characters as they are."""
    return json.dumps(value, separators=(",", ":"))


def words_of(entry: LogEntry) -> str:
    """Return the text of an entry's plain line."""
    left_out = f" ({entry['suppressed']:,} more like it were left out)" if "suppressed" in entry else ""
    return f"{entry['message']}{left_out}"


class LogThrottle(logging.Filter):
    """Limits the rate of lines from each place in the code, since peers can cause most lines.

    The next line that passes says how many were left out before it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._buckets: dict[tuple[str, int], TokenBucket] = {}
        self._suppressed = Counter[tuple[str, int]]()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno <= logging.DEBUG:
            return True
        place = record.pathname, record.lineno
        bucket = self._buckets.setdefault(place, TokenBucket(_LINES_PER_SECOND, _LINES_AT_ONCE))
        if not bucket.take(record.created):
            self._suppressed[place] += 1
            return False
        if count := self._suppressed.pop(place, 0):
            record.p2psync = getattr(record, "p2psync", {}) | {"suppressed": count}
        return True


class NodeLog(logging.handlers.RotatingFileHandler):
    """Writes and rotates `node.log`, and copies warnings and errors to the process that started the node.

    The copies are lines of JSON on the pipe `starter`, which `client/local/node_log.py` reads.
    """

    def __init__(self, path: Path, log_format: LogFormat, starter: int) -> None:
        super().__init__(path, "a", _FILE_BYTES, 1, "utf-8", errors="backslashreplace")
        self._log_format = log_format
        self._starter = starter
        os.set_blocking(starter, False)  # a starter that does not read loses lines, and holds nothing up
        self.addFilter(LogThrottle())

    def format(self, record: logging.LogRecord) -> str:
        entry = entry_of(record)
        if self._log_format == "json":
            return json_line(entry)
        line = f"{entry['time']} {entry['level'].upper()} {words_of(entry)}"
        return f"{line}\n{entry['traceback']}" if "traceback" in entry else line

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        entry = entry_of(record)
        if record.levelno >= logging.WARNING or entry["event"] == RECOVERED:
            if "traceback" in entry:
                entry["traceback"] = entry["traceback"][-_PASSED_CHARACTERS:]
            with suppress(OSError):  # the first newline ends a line that a full pipe has cut short
                os.write(self._starter, f"\n{json_line(entry)}\n".encode())

    def handleError(self, record: logging.LogRecord) -> None:
        """Stay silent, since the disk is full and stderr is the same file. The starter still gets the line."""


def start_node_log(path: Path, log_format: LogFormat, level: LogLevel, starter: int) -> logging.Handler:
    """Send all of this process's logging to `path`, and its warnings and errors to the pipe `starter` too."""
    handler = NodeLog(path, log_format, starter)
    handler.setLevel(level_number(level))
    log_only_to(handler)
    logging.captureWarnings(True)
    threading.excepthook = lambda fault: _log_fault(fault.exc_value)
    sys.unraisablehook = lambda fault: _log_fault(fault.exc_value)
    return handler


def log_only_to(handler: logging.Handler) -> None:
    """Make this the only handler. Call it again after importing libp2p, which adds a root handler and sets levels."""
    logging.root.handlers = [handler]
    logging.root.setLevel(logging.WARNING)
    logging.getLogger("p2psync").setLevel(handler.level)
    if "LIBP2P_DEBUG" not in os.environ:
        logging.getLogger("libp2p").setLevel(logging.CRITICAL)  # it logs every closed connection as an error


def _log_fault(error: BaseException | None) -> None:
    logging.getLogger("p2psync.node").error("a background task failed: %r", error, exc_info=error)
