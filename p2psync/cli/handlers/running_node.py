"""Submitting to the node that already runs in a home: what becomes of the command's own settings and key."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from p2psync.cli.settings.node_flags import flag_of
from p2psync.cli.ui.output import complain
from p2psync.errors import NodeError, UsageError
from p2psync.ipc.connection import ask, ask_options, ask_status
from p2psync.ipc.requests import GetSigningKey
from p2psync.ipc.status import NodeStatus
from p2psync.options.checks import listens_on_ports, unmet_options
from p2psync.options.node_settings import NodeOptions
from p2psync.protocol.addresses import parse_address
from p2psync.protocol.records import public_key_of
from p2psync.store.home.home import Home
from p2psync.store.home.keys import read_key_file


def options_to_submit_with(home: Home, running: NodeStatus, asked: NodeOptions, typed: Collection[str]) -> NodeOptions:
    """Returns the running node's own options, after refusing any flag in `typed` that differs from them.

    A file or a variable says how to start a node, and only gets a warning. The node may have been started with a flag
    in its place, or before the file was edited, and that must not stand in the way of a rollback.
    """
    own = ask_options(home)
    flags = {"peers" if name == "peer" else name for name in typed}
    unmet = unmet_options(asked, own, flags)
    addresses = [*running.addresses, *(own.listen or [])]  # the first are the announced ones, if there are any
    if "listen" not in unmet and not listens_on_ports(addresses, asked):
        unmet.append("listen")
    refused = [flag_of(name) for name in unmet if name in flags]
    if refused:
        raise UsageError(
            f"a node already runs in {home}, and was started with another {', '.join(refused)}: "
            "leave that out to submit to it, or stop it and start it again with that"
        )
    if unmet:
        complain(
            f"the node in {home} runs with another {', '.join(unmet)} than the settings file or the environment "
            "has, and keeps that until it is started again"
        )
    if own.listen is None:
        return own
    # A client attaches only if the node's status shows its ports, and port 0 stands for any.
    return replace(own, listen=[str(parse_address(address)._replace(port=0)) for address in own.listen])


def check_signing_key(home: Home, key: Path) -> None:
    """Refuses a key that the running node does not sign with, wherever it was set: a signature cannot be undone."""
    signing_key = ask(home, GetSigningKey(), bytes)
    if not signing_key:
        raise home.in_use()
    private_key, _ = read_key_file(key.expanduser())
    if public_key_of(private_key) != signing_key:
        raise UsageError(
            f"a node already runs in {home}, and signs with another key than {key}: to submit to it, "
            "leave out --key, $P2PSYNC_KEY and the settings file's key; or stop it and start it again with that key"
        )


def check_same_node(home: Home, running: NodeStatus) -> None:
    """Call once the publisher is open. If the node had just stopped, it has started one that nobody has checked."""
    if ask_status(home).pid != running.pid:
        raise NodeError(f"the node in {home} has just stopped, and nothing was submitted: run the command again")
