"""`join` and `relay`."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from p2psync.checkpoint.writer import OutFolder
from p2psync.cli.stopping import exit_on_signals, until_stopped
from p2psync.cli.ui.narration import Narrator, announce
from p2psync.cli.ui.output import Bar, bar, complain
from p2psync.client.local.session import Session
from p2psync.client.local.start_worker import join
from p2psync.codec.pool import available_threads
from p2psync.errors import HomeError, NotReadyError, UsageError, WaitTimeoutError
from p2psync.ipc.connection import deadline_for
from p2psync.ipc.reasons import why_behind
from p2psync.ipc.status import NodeStatus
from p2psync.options.invite_files import read_invite
from p2psync.options.node_settings import NodeOptions
from p2psync.protocol.invite import Invite
from p2psync.protocol.records import NOTHING
from p2psync.store.home.home import Home
from p2psync.store.home.keys import key_in


def run_join(
    invite: str | None,
    home: Path,
    base: str | None,
    out: Path | None,
    until: int | None,
    timeout: float | None,
    options: NodeOptions,
) -> None:
    is_endless = until is None  # or else a script may take success to mean that the version is there
    exit_on_signals(is_success=is_endless)
    decoded = invite_for(invite, home)
    folder = None if out is None else OutFolder(out)
    with (
        until_stopped(is_success=is_endless),
        closing(join(decoded.encode(), home, options, base, may_attach=False, timeout=timeout)) as session,
    ):
        announce(session.status())
        if not (decoded.addresses or options.peers or options.mirror):
            complain("the invite names no address, and no --peer was given; waiting to be dialled")
        with bar("Joining") as progress:
            _follow(session, folder, until, timeout, progress)


def run_relay(invite: str | None, home: Path, options: NodeOptions) -> None:
    exit_on_signals()
    decoded = invite_for(invite, home)
    if options.listen == []:
        raise UsageError("a relay is there to be dialled, so it cannot run with --listen none")
    with until_stopped(), closing(join(decoded.encode(), home, options, may_attach=False, is_relay=True)) as session:
        announce(session.status())
        with bar("Relaying") as progress:
            _follow(session, None, None, None, progress)


def invite_for(invite: str | None, home: Path) -> Invite:
    decoded = read_invite(invite)  # read once: it may be a pipe
    if key_in(Home(home)) is not None:
        raise HomeError(f"{home} is a trainer's home: give this node a home of its own")
    return decoded


def _follow(
    session: Session, folder: OutFolder | None, until: int | None, timeout: float | None, progress: Bar
) -> None:
    narrator = Narrator()
    written = NOTHING
    started = time.monotonic()

    def deadline() -> float | None:
        """Without `until`, a version to write is all that the timeout asks for."""
        if timeout is None or until is None:
            return None
        return deadline_for(max(started + timeout - time.monotonic(), 0))

    for status in _statuses(session, until or 1, timeout):
        if until is None:
            status.raise_if_useless()
        elif status.failure is not None and not status.holds(until):
            raise status.failure.as_error()
        _show_progress(status, progress)
        if folder is not None and (status.position or NOTHING) > written:
            progress.set(f"Writing {folder.current}")
            try:
                status = _write_out(session, folder, deadline)
            except NotReadyError:  # the node is mending damage, or its weights came from a key that has been replaced
                continue
            written = status.position or NOTHING
        narrator.tell(status, None if folder is None else folder.current)
        if until is not None and status.holds(until):
            return


def _statuses(session: Session, goal: int, timeout: float | None) -> Iterator[NodeStatus]:
    """Without end, once the node has held `goal` within the timeout."""
    for status in session.watch(timeout):
        yield status
        if status.holds(goal):
            yield from session.watch(None)
    raise WaitTimeoutError(f"version {goal} did not come within {timeout:g} s: {why_behind(status)}")


def _write_out(session: Session, folder: OutFolder, deadline: Callable[[], float | None]) -> NodeStatus:
    """Returns the status as of the version that was written."""
    with session.lease(deadline=deadline()) as lease:
        folder.switch_to(lease.position.version, session.checked(lease), available_threads())
        return session.status(deadline=deadline())


def _show_progress(status: NodeStatus, progress: Bar) -> None:
    if status.segments_missing:
        progress.set("Fetching the weights", status.segments - status.segments_missing, status.segments)
    elif status.patch_bytes_wanted:
        progress.set("Fetching a patch", status.patch_bytes_here, status.patch_bytes_wanted)
    else:
        progress.set(None if status.version else "Waiting for the first version")
