"""Commands that make a swarm, or run a node in one."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from p2psync.cli.commands.flags import (
    DEFAULT_HOME,
    DTYPE_HELP,
    FILES_HELP,
    KEEP_DTYPE_HELP,
    QUANTIZE_HELP,
    HomeOption,
    Quantize,
    SigningKey,
    invite_argument,
)
from p2psync.cli.settings.command import Config, SettingsCommand, setting, typed_flags
from p2psync.cli.settings.node_flags import with_node_flags
from p2psync.cli.signals import exit_on_signals
from p2psync.options.node_settings import NodeOptions

app = typer.Typer()
InviteText = Annotated[str | None, invite_argument("A file, or the text. Default: $P2PSYNC_INVITE.")]
Base = Annotated[str | None, setting("base", "MODEL", "Skip downloading what matches this.")]
InviteAddress = Annotated[
    list[str] | None, typer.Option(metavar="ADDR", help="An address for the invite to carry. Repeatable.")
]
Codec = Literal["auto", "small", "fast"]  # as in `codec.choice`, which is too slow to import for --help


@app.command(cls=SettingsCommand)
def init(home: HomeOption = DEFAULT_HOME, address: InviteAddress = None, config: Config = None) -> None:
    """Make a swarm, and write its invite to DIR/invite."""
    from p2psync.cli.handlers.init import make_swarm

    make_swarm(home, address or [])


@app.command(cls=SettingsCommand)
def invite(home: HomeOption = DEFAULT_HOME, address: InviteAddress = None, config: Config = None) -> None:
    """Print the swarm's invite, which is a secret."""
    from p2psync.cli.handlers.invite import print_invite

    print_invite(home, address or [])


@app.command(cls=SettingsCommand)
@with_node_flags
def publish(
    checkpoints: Annotated[
        list[str] | None, typer.Argument(metavar="CHECKPOINT...", help="Folders, files or hub ids, in order.")
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    watch: Annotated[Path | None, setting("watch", "DIR", "Publish checkpoints as they appear here.")] = None,
    dtype: Annotated[str | None, setting("dtype", "TYPE", DTYPE_HELP)] = None,
    keep_dtype: Annotated[list[str] | None, setting("keep_dtype", "GLOB", KEEP_DTYPE_HELP)] = None,
    quantize: Annotated[Quantize | None, setting("quantize", None, QUANTIZE_HELP)] = None,
    files: Annotated[Path | None, setting("files", "DIR", FILES_HELP)] = None,
    codec: Annotated[
        Codec, setting("codec", None, "Fewest bytes, least work, or the soonest there.", show_default=True)
    ] = "auto",
    # No variable: $P2PSYNC_INVITE is often set for the workers on a host, and must not make its trainer their guest.
    invite: Annotated[
        str | None,
        typer.Option(
            "--invite", metavar="INVITE", help="Publish to this swarm, and not to a new one.", show_default=False
        ),
    ] = None,
    key: SigningKey = None,
    takeover: Annotated[bool, typer.Option("--takeover", help="Replace the swarm's trainer.")] = False,
    *,
    options: NodeOptions,
    context: typer.Context,
    config: Config = None,
) -> None:
    """Publish checkpoints, and keep serving them.

    If a node already runs in the home, submit them to it and exit.
    """
    from p2psync.cli.handlers.publish import VersionForm, run_publish

    form = VersionForm(dtype, keep_dtype or [], quantize, files, codec)
    run_publish(checkpoints or [], home, watch, form, options, invite, key, takeover, typed_flags(context))


@app.command(cls=SettingsCommand)
@with_node_flags
def join(
    invite: InviteText = None,
    home: HomeOption = DEFAULT_HOME,
    base: Base = None,
    only: Annotated[list[str] | None, setting("only", "GLOB", "Hold only the tensors that match. Repeatable.")] = None,
    out: Annotated[Path | None, setting("out", "DIR", "Keep a checkpoint at DIR/current.")] = None,
    until: Annotated[int | None, typer.Option(min=1, metavar="N", help="Exit at version N or later.")] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="S", help="Fail if version N, or any, takes longer.")
    ] = None,
    *,
    options: NodeOptions,
    config: Config = None,
) -> None:
    """Follow a swarm."""
    from p2psync.cli.handlers.join import run_join

    run_join(invite, home, base, only, out, until, timeout, options)


@app.command(cls=SettingsCommand)
@with_node_flags
def serve(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="INVITE [-- COMMAND...]", help="A file, or the text. Default: $P2PSYNC_INVITE."),
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    base: Base = None,
    invite: Annotated[str | None, setting("invite", None, "", hidden=True)] = None,  # `words` overrides it
    rollouts: Annotated[
        bool,
        setting("rollouts", None, "Generate when the trainer asks.", "--rollouts/--no-rollouts", show_default=True),
    ] = False,
    http: Annotated[
        str | None, setting("http", "ADDR", "Of the built-in server, or 'none'. Default: 127.0.0.1:8000.")
    ] = None,
    api_key: Annotated[str | None, setting("api_key", "KEY", "That the engine asks for.", show_envvar=True)] = None,
    no_api_key: Annotated[
        bool, setting("no_api_key", None, "Let the engine listen beyond loopback with no key.", "--no-api-key")
    ] = False,
    device: Annotated[str | None, setting("device", "NAME", "Default: a GPU if there is one.")] = None,
    *,
    options: NodeOptions,
    config: Config = None,
) -> None:
    """Follow a swarm, and keep an engine at its version.

    The engine is a built-in server, or the command after --, like: -- vllm serve {model}
    """
    exit_on_signals()
    from p2psync.cli.handlers.engine_choice import choose_engine
    from p2psync.cli.handlers.serve import run_serve, split_words

    typed_invite, command = split_words(words or [], sys.argv)
    make_engine = partial(choose_engine, command, http, api_key, device, no_api_key)
    run_serve(invite if typed_invite is None else typed_invite, home, base, rollouts, make_engine, options)


@app.command(cls=SettingsCommand)
def gateway(
    home: HomeOption = DEFAULT_HOME,
    http: Annotated[str | None, setting("http", "ADDR", "Default: 127.0.0.1:8000.")] = None,
    max_lag: Annotated[
        int, setting("max_lag", "N", "How many versions old the weights may be.", min=0, show_default=True)
    ] = 0,
    api_key: Annotated[str | None, setting("api_key", "KEY", "That clients must send.", show_envvar=True)] = None,
    config: Config = None,
) -> None:
    """Answer as one vLLM server beside the trainer, from all the swarm's engines."""
    exit_on_signals()
    from p2psync.cli.handlers.gateway import run_gateway

    run_gateway(home, http, max_lag, api_key)


@app.command(cls=SettingsCommand)
@with_node_flags
def relay(
    invite: InviteText = None,
    home: HomeOption = DEFAULT_HOME,
    no_weights: Annotated[
        bool, setting("no_weights", None, "Only introduce nodes, and hold no weights.", "--no-weights")
    ] = False,
    *,
    options: NodeOptions,
    config: Config = None,
) -> None:
    """Introduce nodes behind NAT to each other, and serve them the weights from disk."""
    from p2psync.cli.handlers.relay import run_relay

    run_relay(invite, home, options, holds_weights=not no_weights)
