"""Talking to the user: bars and tables on a terminal, plain lines anywhere else. Text never counts as markup."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from rich import box, progress
from rich.console import Console
from rich.table import Table

console = Console(markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """Names come from files and peers, and must not be able to steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(line: str) -> None:
    _write(line, sys.stdout)


def complain(line: str) -> None:
    _write(f"p2psync: {line}", sys.stderr)


def _write(line: str, stream: TextIO) -> None:
    """An accent in a path must not end a command whose locale is ASCII."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def size(count: float) -> str:
    for unit, scale in [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]:
        if count >= scale * 0.9995:
            return f"{count / scale:.3g} {unit}" if count < 999.5e9 else f"{count / scale:,.0f} {unit}"
    return f"{count:.0f} B"


def table_of(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    return table


def show(table: Table) -> None:
    """In a file or a pipe, a row is never wrapped."""
    if console.is_terminal:
        console.print(table)
        return
    plain = Console(markup=False, highlight=False, emoji=False, width=1000)
    for line in plain.render_lines(table, pad=False):
        say("".join(piece.text for piece in line).rstrip())


class Bar:
    """Shows nothing unless stdout is a terminal, and leaves nothing behind."""

    def __init__(self, display: progress.Progress, label: str, total: float | None) -> None:
        self._display, self._task = display, display.add_task(printable(label), total=total)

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
    is_hidden = is_hidden or not console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=is_hidden) as display:
        yield Bar(display, label, total)
