"""`join`: running a worker's node, and keeping a checkpoint current."""

from contextlib import closing
from pathlib import Path

from p2psync.checkpoint.out_folder import OutFolder
from p2psync.cli.handlers.follow_loop import follow, invite_for
from p2psync.cli.signals import exit_on_signals, until_stopped
from p2psync.cli.ui.narration import announce
from p2psync.cli.ui.output import bar, complain
from p2psync.client.local.start_worker import join
from p2psync.options.checks import check_only
from p2psync.options.node_settings import NONE, NodeOptions


def run_join(
    invite: str | None,
    home: Path,
    base: str | None,
    only: list[str] | None,
    out: Path | None,
    until: int | None,
    timeout: float | None,
    options: NodeOptions,
) -> None:
    is_endless = until is None  # or else a script may take success to mean that the version is there
    exit_on_signals(is_success=is_endless)
    globs = None if not only or only == [NONE] else check_only(only)
    decoded = invite_for(invite, home)
    folder = None if out is None else OutFolder(out)
    with (
        until_stopped(is_success=is_endless),
        closing(join(decoded.encode(), home, options, base, may_attach=False, timeout=timeout, only=globs)) as session,
    ):
        announce(session.status())
        if not (decoded.addresses or options.peers or options.mirror):
            complain("the invite names no address, and no --peer was given; waiting to be dialled")
        with bar("Joining") as progress:
            follow(session, folder, until, timeout, progress)
