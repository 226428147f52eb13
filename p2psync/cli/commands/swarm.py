"""Commands that make a swarm, or run a node in one."""

import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from p2psync.cli.commands.flags import DEFAULT_HOME, Dtype, HomeOption, KeepDtype
from p2psync.cli.configurable import configurable
from p2psync.cli.node_flags import with_node_flags
from p2psync.cli.stopping import exit_on_signals

if TYPE_CHECKING:
    from p2psync.options.node_settings import NodeOptions


app = typer.Typer()
InviteText = Annotated[
    str | None, typer.Argument(metavar="INVITE", help="A file, or the text. Default: $P2PSYNC_INVITE.")
]
InviteAddress = Annotated[
    list[str] | None, typer.Option(metavar="ADDR", help="An address for the invite to carry. Repeatable.")
]


class Codec(StrEnum):
    auto = "auto"
    small = "small"
    fast = "fast"


@app.command()
@configurable("home")
def init(home: HomeOption = DEFAULT_HOME, address: InviteAddress = None) -> None:
    """Make a swarm, and write its invite to DIR/invite."""
    from p2psync.cli.handlers.invite import make_swarm

    make_swarm(home, address or [])


@app.command()
@configurable("home")
def invite(home: HomeOption = DEFAULT_HOME, address: InviteAddress = None) -> None:
    """Print the swarm's invite, which is a secret."""
    from p2psync.cli.handlers.invite import print_invite

    print_invite(home, address or [])


@app.command()
# $P2PSYNC_INVITE is often set for the workers on a host, and must not make its trainer their guest.
@configurable(not_from_environment=["invite"])
@with_node_flags
def publish(
    checkpoints: Annotated[
        list[str] | None, typer.Argument(metavar="CHECKPOINT...", help="Folders, files or hub ids, in order.")
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    watch: Annotated[Path | None, typer.Option(metavar="DIR", help="Publish checkpoints as they appear here.")] = None,
    dtype: Dtype = None,
    keep_dtype: KeepDtype = None,
    codec: Annotated[Codec, typer.Option(help="Fewest bytes, least work, or the soonest there.")] = Codec.auto,
    invite: Annotated[
        str | None, typer.Option("--invite", metavar="INVITE", help="Publish to this swarm, and not to a new one.")
    ] = None,
    key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A root or trainer key. Default: the home's.")
    ] = None,
    takeover: Annotated[bool, typer.Option("--takeover", help="Replace the swarm's trainer.")] = False,
    *,
    options: "NodeOptions",
    typed: frozenset[str],
) -> None:
    """Publish checkpoints, and keep serving them.

    If a node already runs in the home, hand them to it and exit.
    """
    from p2psync.cli.handlers.publish import run_publish

    paths = checkpoints or []
    run_publish(paths, home, watch, dtype, keep_dtype or [], Codec(codec).value, options, invite, key, takeover, typed)


@app.command()
@configurable()
@with_node_flags
def join(
    invite: InviteText = None,
    home: HomeOption = DEFAULT_HOME,
    base: Annotated[str | None, typer.Option(metavar="MODEL", help="Skip downloading what matches this.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep a checkpoint at DIR/current.")] = None,
    until: Annotated[int | None, typer.Option(min=1, metavar="N", help="Exit at version N or later.")] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="S", help="Fail if version N, or any, takes longer.")
    ] = None,
    *,
    options: "NodeOptions",
) -> None:
    """Follow a swarm."""
    from p2psync.cli.handlers.join import run_join

    run_join(invite, home, base, out, until, timeout, options)


@app.command()
@configurable()
@with_node_flags
def serve(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="INVITE [-- COMMAND...]", help="A file, or the text. Default: $P2PSYNC_INVITE."),
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    base: Annotated[str | None, typer.Option(metavar="MODEL", help="Skip downloading what matches this.")] = None,
    invite: Annotated[str | None, typer.Option(hidden=True)] = None,  # for the setting, which `words` overrides
    rollouts: Annotated[bool, typer.Option("--rollouts/--no-rollouts", help="Generate when the trainer asks.")] = False,
    http: Annotated[
        str | None, typer.Option(metavar="ADDR", help="Of the built-in server, or 'none'. Default: 127.0.0.1:8000.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="P2PSYNC_API_KEY", help="That the engine asks for."),
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Let the engine listen beyond loopback with no key.")
    ] = False,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Default: a GPU if there is one.")] = None,
    *,
    options: "NodeOptions",
) -> None:
    """Follow a swarm, and keep an engine at its version.

    The engine is a built-in server, or the command after --, like: -- vllm serve {model}
    """
    exit_on_signals()
    from p2psync.cli.handlers.engine_choice import choose_engine
    from p2psync.cli.handlers.serve import run_serve, split_words

    typed, command = split_words(words or [], sys.argv)
    make_engine = partial(choose_engine, command, http, api_key, device, no_api_key)
    run_serve(invite if typed is None else typed, home, base, rollouts, make_engine, options)


@app.command()
@configurable()
@with_node_flags
def relay(
    invite: InviteText = None,
    home: HomeOption = DEFAULT_HOME,
    *,
    options: "NodeOptions",
) -> None:
    """Serve a swarm from disk, for nodes behind NAT to meet."""
    from p2psync.cli.handlers.join import run_relay

    run_relay(invite, home, options)
