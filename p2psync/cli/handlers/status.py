"""`status`: asking the node in a home, once or each second. `cli.ui.status_page` has the layout."""

import shlex
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from rich.live import Live
from rich.text import Text

from p2psync.cli.signals import until_stopped
from p2psync.cli.ui import output
from p2psync.cli.ui.status_page import page_of
from p2psync.errors import NodeError
from p2psync.ipc.connection import status_unless_hung
from p2psync.ipc.logs import json_line
from p2psync.ipc.status import NodeStatus
from p2psync.store.home.home import Home

_WATCH_SECONDS = 1.0
_LINES_IN_A_PIPE = 50


def show_status(path: Path, as_json: bool, watch: bool, lists_all: bool) -> None:
    with until_stopped(is_success=watch):
        home = Home(path)
        if not home.exists():
            raise NodeError(f"{home} is not a p2psync home")
        first = _ask(home)
        if not watch:
            _print(first, as_json, lists_all)
        elif output.console.is_terminal and not (as_json or lists_all):
            with Live(console=output.console, auto_refresh=False, screen=True) as live:
                for news in _watch(home, first):
                    if isinstance(news, NodeStatus):
                        live.update(Text("\n".join(page_of(news, *output.console.size))), refresh=True)
                    else:
                        live.update(Text(output.printable(f"{news}. Waiting for it.")), refresh=True)
        else:
            for news in _watch(home, first):
                if isinstance(news, NodeStatus):
                    _print(news, as_json, lists_all)
                else:
                    output.complain(f"{news}; waiting for it")


def _ask(home: Home) -> NodeStatus:
    if (status := status_unless_hung(home)) is None:
        doctor = f"p2psync doctor --home {shlex.quote(str(home))}"
        raise NodeError(f"no node is running in {home}; '{doctor}' checks the home and its peers")
    return status


def _watch(home: Home, first: NodeStatus) -> Iterator[NodeStatus | NodeError]:
    """Yields a status each second. An error comes once, however long the node is away."""
    yield first
    is_away = False
    while True:
        time.sleep(_WATCH_SECONDS)
        try:
            yield _ask(home)
            is_away = False
        except NodeError as error:
            if not is_away:
                yield error
            is_away = True


def _print(status: NodeStatus, as_json: bool, lists_all: bool) -> None:
    console = output.console
    if as_json:
        output.say(json_line(msgspec.to_builtins(status)))
        return
    # The shell's prompt needs two lines.
    width = console.width if console.is_terminal else None
    height = console.height - 2 if console.is_terminal else _LINES_IN_A_PIPE
    for line in page_of(status, width, None if lists_all else height):
        output.say(line)
