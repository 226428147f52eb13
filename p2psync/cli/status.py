"""`status`."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from rich.console import Group
from rich.live import Live
from rich.table import Table

from p2psync.cli import output
from p2psync.cli.narration import describe_patch
from p2psync.cli.stopping import until_stopped
from p2psync.client.local.connection import ask_status, status_if_running
from p2psync.errors import NodeError
from p2psync.node.ipc import Status
from p2psync.node.reasons import why_behind
from p2psync.store.home import Home

_WATCH_SECONDS = 1.0
_MAX_ROWS = 20


def show_status(path: Path, as_json: bool, watch: bool) -> None:
    home = Home(path)
    status = status_if_running(home)
    if status is None:
        raise NodeError(f"no node is running in {home}" if home.exists() else f"{home} is not a p2psync home")
    if not watch:
        _print(status, as_json)
        return
    with until_stopped():
        if output.console.is_terminal and not as_json:
            with Live(console=output.console, auto_refresh=False) as live:
                _repeat(home, lambda status: live.update(Group(*_tables(status)), refresh=True))
        else:
            _repeat(home, lambda status: _print(status, as_json))


def _repeat(home: Home, show: Callable[[Status], None]) -> None:
    while True:
        show(ask_status(home))
        time.sleep(_WATCH_SECONDS)


def _print(status: Status, as_json: bool) -> None:
    if as_json:
        # Not msgspec's encoder, which leaves a peer's 8-bit control characters as they are.
        print(json.dumps(json.loads(msgspec.json.encode(status)), separators=(",", ":")), flush=True)
    else:
        for table in _tables(status):
            output.show(table)


def _tables(status: Status) -> list[Table]:
    facts = Table.grid(padding=(0, 2))
    facts.add_column()
    facts.add_column(overflow="fold")
    is_behind = status.role != "trainer" and (status.version < status.head or not status.version)
    rows = [
        ("role", status.role),
        ("version", f"{status.version or 'none'} (head {status.head or 'none'})"),
        ("last patch", status.patch and describe_patch(status.patch)),
        *(("address", address) for address in status.addresses),
        ("peers", str(len(status.peers))),
        ("traffic", f"{output.size(status.bytes_sent)} sent, {output.size(status.bytes_received)} received"),
        ("problem", why_behind(status) if is_behind else status.problem),
    ]
    for name, value in rows:
        if value:
            facts.add_row(name, output.printable(value))
    versions = {node.id: node.version for node in status.nodes} | {peer.id: peer.version for peer in status.peers}
    addresses = {peer.id: peer.address or "dials out only" for peer in status.peers}
    slowest = sorted(versions, key=lambda node: (versions[node], node))[:_MAX_ROWS]
    nodes = [(node, versions[node] or "none", addresses.get(node, "not a neighbour")) for node in slowest]
    heading = "node" if len(slowest) == len(versions) else f"node (the {_MAX_ROWS} furthest behind, of {len(versions)})"
    return [facts, output.table_of([heading, "version", "address"], nodes)] if nodes else [facts]
