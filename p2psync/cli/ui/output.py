"""Talking to the user: bars and tables on a terminal, plain lines anywhere else. Text never counts as markup."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from rich import box, progress
from rich.console import Console
from rich.table import Table

from p2psync.ipc import logs
from p2psync.options.node_settings import LogFormat, LogLevel
from p2psync.protocol.invite import without_invites
from p2psync.protocol.untrusted import printable as printable

console = Console(markup=False, highlight=False, emoji=False)

_FAILED = "failed"


class _Lines(logging.Handler):
    """Prints every line of a command. Warnings and errors go to stderr, and the rest to stdout."""

    log_format: LogFormat = "plain"

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < self.level:
            return
        entry = logs.entry_of(record)
        is_trouble = record.levelno >= logging.WARNING
        stream = sys.stderr if is_trouble else sys.stdout
        if self.log_format == "json":
            _write(logs.json_line(entry), stream)
            return
        if entry["event"] == _FAILED:
            label = "p2psync: error: "
        elif is_trouble:
            label = "p2psync: "
        else:
            label = ""
        for line in [label + logs.words_of(entry), *entry.get("traceback", "").splitlines()]:
            _write(line, stream)


_lines = _Lines()


def start_logging(log_format: LogFormat, level: LogLevel) -> None:
    """Prints what this process or its node logs like the command's own lines. For a command that runs a node."""
    _lines.log_format = log_format
    _lines.setLevel(logs.level_number(level))
    logging.root.handlers = [_lines]
    logging.getLogger("p2psync").setLevel(_lines.level)
    if log_format == "json":
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        sys.excepthook = lambda _, error, __: fail(repr(error), traceback=logs.traceback_of(error))


def say(line: str, event: str = logs.OTHER, /, **fields: object) -> None:
    _log(logging.INFO, line, event, fields)


def complain(line: str, event: str = logs.OTHER, /, **fields: object) -> None:
    _log(logging.WARNING, without_invites(line), event, fields)


def fail(line: str, /, **fields: object) -> None:
    """Prints the error with which a command ends."""
    _log(logging.ERROR, without_invites(line), _FAILED, fields)


def _log(level: int, line: str, event: str, fields: dict[str, object]) -> None:
    facts = {"levelno": level, "levelname": logging.getLevelName(level), "msg": line}
    _lines.handle(logging.makeLogRecord(facts | logs.event(event, **fields)))


def _write(line: str, stream: TextIO) -> None:
    """Escapes what the stream cannot encode: an accent in a path must not end a command whose locale is ASCII."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def size(count: float) -> str:
    for unit, scale in [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]:
        if count >= scale * 0.9995:
            return f"{count / scale:.3g} {unit}" if count < 999.5e9 else f"{count / scale:,.0f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def table_of(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    return table


def show(table: Table) -> None:
    """Prints a table. In a file or a pipe, a row is never wrapped."""
    if console.is_terminal:
        console.print(table)
        return
    plain = Console(markup=False, highlight=False, emoji=False, width=1000)
    for line in plain.render_lines(table, pad=False):
        say("".join(piece.text for piece in line).rstrip())


class Bar:
    """A progress bar, from `bar`. It shows nothing unless stdout is a terminal, and leaves nothing behind."""

    def __init__(self, display: progress.Progress, label: str, total: float | None) -> None:
        self._display = display
        self._task = display.add_task(printable(label), total=total)

    def advance(self, amount: float) -> None:
        self._display.advance(self._task, amount)

    def set_done(self, done: float) -> None:
        self._display.update(self._task, completed=done)

    def set(self, label: str | None, done: float = 0, total: float | None = None) -> None:
        """No label hides the bar."""
        self._display.tasks[0].total = total
        self._display.update(self._task, description=printable(label or ""), completed=done, visible=label is not None)


@contextmanager
def bar(label: str, total: float | None = None, is_hidden: bool = False) -> Iterator[Bar]:
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
    )
    is_hidden = is_hidden or not console.is_terminal or _lines.log_format == "json" or _lines.level > logging.INFO
    with progress.Progress(*columns, console=console, transient=True, disable=is_hidden) as display:
        yield Bar(display, label, total)
