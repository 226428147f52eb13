"""What `join` and `relay` do while their node runs: narrating each version, writing `--out`, and timing out."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from p2psync.checkpoint.out_folder import OutFolder
from p2psync.cli.ui.narration import Narrator
from p2psync.cli.ui.output import Bar
from p2psync.client.local.session import Session
from p2psync.codec.pool import available_threads
from p2psync.errors import HomeError, NotReadyError, WaitTimeoutError
from p2psync.ipc.connection import deadline_for
from p2psync.ipc.reasons import why_behind
from p2psync.ipc.status import NodeStatus
from p2psync.options.invite_files import read_invite
from p2psync.protocol.invite import Invite
from p2psync.protocol.records import NOTHING
from p2psync.store.home.home import Home
from p2psync.store.home.keys import key_in


def invite_for(invite: str | None, home: Path) -> Invite:
    """Reads the invite of a worker or a relay, which may not run in a trainer's home."""
    decoded = read_invite(invite)  # read once: it may be a pipe
    if key_in(Home(home)) is not None:
        raise HomeError(f"{home} is a trainer's home: give this node a home of its own")
    return decoded


def follow(session: Session, folder: OutFolder | None, until: int | None, timeout: float | None, progress: Bar) -> None:
    """Narrates each version and writes it to `folder`. Returns once the node holds version `until`, if one is given."""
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
        session.check_globs(status)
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
    """Yields the node's statuses. The timeout applies only until the node has held `goal`."""
    for status in session.watch(timeout):
        yield status
        if status.holds(goal):
            yield from session.watch(None)
    raise WaitTimeoutError(f"version {goal} did not come within {timeout:g} s: {why_behind(status)}")


def _write_out(session: Session, folder: OutFolder, deadline: Callable[[], float | None]) -> NodeStatus:
    """Writes the held version, and returns the status as of the version that was written."""
    with session.lease(deadline=deadline()) as lease:
        folder.switch_to(lease.position.version, session.checked(lease), available_threads())
        return session.status(deadline=deadline())


def _show_progress(status: NodeStatus, progress: Bar) -> None:
    if status.segments_missing:
        progress.set("Fetching the weights", status.segments - status.segments_missing, status.segments)
    elif status.patch_bytes_wanted:
        progress.set("Fetching a patch", status.patch_bytes_here, status.patch_bytes_wanted)
    else:
        progress.set(None if status.version or not status.holds_weights else "Waiting for the first version")
