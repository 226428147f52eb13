"""Commands for looking after a swarm that runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from p2psync.cli.commands.flags import DEFAULT_HOME, HomeOption, Json, Threads
from p2psync.cli.configurable import configurable
from p2psync.cli.node_flags import Mirror, Peer, PeerFile, all_peers, unless_none, with_node_flags

if TYPE_CHECKING:
    from p2psync.options.node_settings import NodeOptions


app = typer.Typer()


@app.command()
@configurable("home")
def status(
    home: HomeOption = DEFAULT_HOME,
    json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it.")] = False,
    all_: Annotated[bool, typer.Option("--all", help="List every node, and not only the worst that fit.")] = False,
) -> None:
    """Show what the node in a home is doing."""
    from p2psync.cli.handlers.status import show_status

    show_status(home, json, watch, all_)


@app.command()
@configurable()
def doctor(
    invite: Annotated[
        str | None, typer.Argument(metavar="INVITE", help="To dial with. Default: $P2PSYNC_INVITE, or the home's.")
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    peer: Peer = None,
    peers: PeerFile = None,
    mirror: Mirror = None,
    json: Json = False,
    threads: Threads = None,
) -> None:
    """Check a home's weights, and which peers can be dialled."""
    from p2psync.cli.doctor.run import run_doctor

    if not run_doctor(invite, home, all_peers(peer, peers), unless_none(mirror), json, threads):
        raise typer.Exit(1)


@app.command()
@configurable("home")
def export(
    version: Annotated[str | None, typer.Argument(metavar="VERSION", help="Default: the newest.")] = None,
    home: HomeOption = DEFAULT_HOME,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT", help="A new folder or .safetensors file.")
    ] = None,
    list_: Annotated[bool, typer.Option("--list", help="List the versions that the home keeps.")] = False,
    json: Json = False,
    threads: Threads = None,
) -> None:
    """Write a version that a home keeps as a checkpoint."""
    from p2psync.cli.handlers.export import run_export

    run_export(version, home, output, list_, json, threads)


@app.command()
@configurable()
@with_node_flags
def rollback(
    version: Annotated[str, typer.Argument(metavar="VERSION", help="One that 'export --list' shows.")],
    home: HomeOption = DEFAULT_HOME,
    key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A root or trainer key. Default: the home's.")
    ] = None,
    *,
    options: "NodeOptions",
    typed: frozenset[str],
) -> None:
    """Publish a kept version as the next one, and keep serving it.

    If a node already runs in the home, hand the version to it and exit.
    """
    from p2psync.cli.handlers.rollback import run_rollback

    run_rollback(version, home, key, options, typed)
