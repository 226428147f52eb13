"""Checks on this host: the home's files, and the node that runs in it."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress

from p2psync.cli.doctor.check import Check
from p2psync.cli.ui.output import size
from p2psync.cli.ui.status_page import count_peers
from p2psync.errors import Error, NotKeptError
from p2psync.ipc.connection import status_unless_hung
from p2psync.ipc.node_label import ID_TAIL, node_label
from p2psync.ipc.reasons import PASSING_REASONS, REACH_WORDS, why_behind
from p2psync.ipc.status import NodeStatus
from p2psync.protocol.records import Position
from p2psync.store.disk.audit import Audit
from p2psync.store.disk.kept_versions import open_kept
from p2psync.store.home.home import Home

_TROUBLE = re.compile(r' (WARNING|ERROR) |"level":"(warning|error)"')
_MAX_QUOTED = 400
_MAX_NEIGHBOURS_LISTED = 32


def check_home(home: Home, audit: Audit, status: NodeStatus | None) -> Iterator[Check]:
    is_fetching = status is not None and status.segments_missing > 0
    for finding in audit.findings:
        if is_fetching and finding.path == home / "snapshot":
            yield Check("note", "home", "its node is still fetching the weights")
        else:
            yield Check("problem", "home", finding.problem, finding.advice)
    if audit.position is not None:
        what = "version" if home.share().share is None else "its share of version"
        yield Check("ok", "home", f"{what} {audit.position.version} on disk matches its signed root")
        if home.owner_homes() and not audit.findings:
            yield from _check_owners_folders(home, audit.position)
    elif not audit.findings and (status is None or status.holds_weights):
        yield Check("note", "home", "it holds no version yet")
    if audit.kept:
        space = f"{size(audit.disk_bytes)}, with {size(shutil.disk_usage(home.path).free)} free"
        first = audit.kept[0].version
        kept = f"version {first}" if len(audit.kept) == 1 else f"versions {first} to {audit.kept[-1].version}"
        yield Check("ok", "home", f"it keeps {kept} in {space}")


def _check_owners_folders(home: Home, position: Position) -> Iterator[Check]:
    try:
        open_kept(home, position)
    except NotKeptError as error:
        yield Check("note", "home", str(error), "That is usual if the trainer's hosts share no disk")


def ask_node(home: Home) -> tuple[NodeStatus | None, list[Check]]:
    try:
        status = status_unless_hung(home)
    except (Error, OSError) as error:
        return None, [Check("problem", "node", str(error), f"{home / 'node.log'} may say more")]
    if status is None:
        return None, [Check("note", "node", "none is running", _last_warning(home))]
    return status, list(_check_status(status))


def _last_warning(home: Home) -> str | None:
    """Quotes the last warning or error of the node's last run."""
    with suppress(OSError):
        last_run = (home / "node.log").read_text("utf-8", "replace").rpartition("started as ")[2]
        if troubles := list(filter(_TROUBLE.search, last_run.splitlines())):
            return f"Its last warning was: {troubles[-1][:_MAX_QUOTED]}"
    return None


def _check_status(status: NodeStatus) -> Iterator[Check]:
    running = f"{'an' if status.role == 'owner' else 'a'} {status.role} runs as process {status.pid}"
    if status.problem is not None:
        yield Check("problem", "node", f"{running}: {status.problem}")
    elif not status.holds_weights:
        yield Check("ok", "node", f"{running}, without weights, and with {count_peers(status.peers)}")
    elif status.role != "trainer" and not status.holds(max(status.head, 1)):
        yield Check("note", "node", f"{running}: {why_behind(status)}")
    else:
        yield Check("ok", "node", f"{running}, at version {status.version}, with {count_peers(status.peers)}")
    yield from _check_connections(status)
    held_up = [node for node in (*status.nodes, *status.silent_nodes) if node.reason not in {None, *PASSING_REASONS}]
    if status.role == "trainer" and held_up:
        first = f"{node_label(held_up[0].name, held_up[0].id)}: {held_up[0].explanation}"
        more = f"; and {len(held_up) - 1} more" if len(held_up) > 1 else ""
        yield Check("note", "node", f"held up in the swarm: {first}{more}", "'p2psync status' lists them")


def _check_connections(status: NodeStatus) -> Iterator[Check]:
    if status.reach == "strict" and status.addresses:
        advice = "To let it exchange chunks with more nodes, forward a port to it, and give that as --announce"
        yield Check("note", "node", f"it is {REACH_WORDS[status.reach]}", advice)
    else:
        yield Check("ok", "node", f"it is {REACH_WORDS[status.reach]}")
    for peer in status.peers[:_MAX_NEIGHBOURS_LISTED]:
        where = "" if peer.address is None else f" at {peer.address}"
        site = ", and is in this node's site" if peer.same_site else ""
        yield Check(
            "ok", "peer", f"{peer.id[-ID_TAIL:]}{where} is a neighbour: {peer.connected_by or 'connected'}{site}"
        )
