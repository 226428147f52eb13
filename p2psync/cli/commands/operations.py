"""Commands for looking after a swarm that runs."""

from pathlib import Path
from typing import Annotated

import typer

from p2psync.cli.commands.flags import DEFAULT_HOME, HomeOption, Json, SigningKey, Threads, invite_argument
from p2psync.cli.settings.command import Config, SettingsCommand, typed_flags
from p2psync.cli.settings.node_flags import Mirror, Peer, PeerFile, all_peers, with_node_flags
from p2psync.options.node_settings import NONE, NodeOptions

app = typer.Typer()


@app.command(cls=SettingsCommand)
def status(
    home: HomeOption = DEFAULT_HOME,
    json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it.")] = False,
    all_: Annotated[bool, typer.Option("--all", help="List every node, and not only the worst that fit.")] = False,
    config: Config = None,
) -> None:
    """Show what the node in a home is doing."""
    from p2psync.cli.handlers.status import show_status

    show_status(home, json, watch, all_)


@app.command(cls=SettingsCommand)
def doctor(
    invite: Annotated[str | None, invite_argument("To dial with. Default: $P2PSYNC_INVITE, or the home's.")] = None,
    home: HomeOption = DEFAULT_HOME,
    peer: Peer = None,
    peers: PeerFile = None,
    mirror: Mirror = None,
    json: Json = False,
    threads: Threads = None,
    config: Config = None,
) -> None:
    """Check a home's weights, and which peers can be dialled."""
    from p2psync.cli.doctor.run import run_doctor

    if mirror == NONE:
        mirror = None
    if not run_doctor(invite, home, all_peers(peer, peers), mirror, json, threads):
        raise typer.Exit(1)


@app.command(cls=SettingsCommand)
def export(
    version: Annotated[str | None, typer.Argument(metavar="VERSION", help="Default: the newest.")] = None,
    home: HomeOption = DEFAULT_HOME,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT", help="A new folder or .safetensors file.")
    ] = None,
    list_: Annotated[bool, typer.Option("--list", help="List the versions that the home keeps.")] = False,
    json: Json = False,
    threads: Threads = None,
    config: Config = None,
) -> None:
    """Write a version that a home keeps as a checkpoint."""
    from p2psync.cli.handlers.export import run_export

    run_export(version, home, output, list_, json, threads)


@app.command(cls=SettingsCommand)
@with_node_flags
def rollback(
    version: Annotated[str, typer.Argument(metavar="VERSION", help="One that 'export --list' shows.")],
    home: HomeOption = DEFAULT_HOME,
    key: SigningKey = None,
    *,
    options: NodeOptions,
    context: typer.Context,
    config: Config = None,
) -> None:
    """Publish a kept version as the next one, and keep serving it.

    If a node already runs in the home, submit the version to it and exit.
    """
    from p2psync.cli.handlers.rollback import run_rollback

    run_rollback(version, home, key, options, typed_flags(context))
