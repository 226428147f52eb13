"""`relay`: running a node that keeps the weights on disk alone, or keeps none."""

from contextlib import closing
from pathlib import Path

from p2psync.cli.handlers.follow_loop import follow, invite_for
from p2psync.cli.signals import exit_on_signals, until_stopped
from p2psync.cli.ui.narration import announce
from p2psync.cli.ui.output import bar
from p2psync.client.local.start_worker import join
from p2psync.errors import UsageError
from p2psync.options.node_settings import NodeOptions


def run_relay(invite: str | None, home: Path, options: NodeOptions, holds_weights: bool) -> None:
    exit_on_signals()
    decoded = invite_for(invite, home)
    if options.listen == []:
        raise UsageError("a relay is there to be dialled, so it cannot run with --listen none")
    if options.mirror is not None and not holds_weights:
        raise UsageError("a relay with --no-weights has no use for a mirror: leave one out, or give --mirror none")
    with (
        until_stopped(),
        closing(
            join(decoded.encode(), home, options, may_attach=False, is_relay=True, holds_weights=holds_weights)
        ) as session,
    ):
        announce(session.status())
        with bar("Relaying" if holds_weights else "Introducing") as progress:
            follow(session, None, None, None, progress)
