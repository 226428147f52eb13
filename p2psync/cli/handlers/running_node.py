"""What becomes of a command's node settings when a node already runs in its home, and keeps its own."""

from collections.abc import Collection

from p2psync.cli.settings.node_flags import flag_of
from p2psync.cli.ui.output import complain
from p2psync.errors import UsageError
from p2psync.ipc.connection import ask_options, status_if_running
from p2psync.options.checks import unmet_options
from p2psync.options.node_settings import NodeOptions
from p2psync.store.home.home import Home


def check_handover(home: Home, options: NodeOptions, typed: Collection[str]) -> None:
    """`typed` names the flags on the command line. One that the node lacks is refused.

    A file or a variable says how to start a node, and is no order to this command. The node may have been started
    with a flag in its place, or before the file was edited, and that must not stand in the way of a rollback.
    """
    if status_if_running(home) is None:
        return
    flags = {"peers" if name == "peer" else name for name in typed}
    unmet = unmet_options(options, ask_options(home), flags)
    if refused := [name for name in unmet if name in flags]:
        names = ", ".join(map(flag_of, refused))
        raise UsageError(
            f"a node already runs in {home}, and was started with another {names}: "
            "leave that out to hand over to it, or stop it and start it again with that"
        )
    if unmet:
        complain(
            f"the node in {home} runs with another {', '.join(unmet)} than the settings file or the environment "
            "has, and keeps that until it is started again"
        )
