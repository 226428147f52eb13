"""The commands and their flags. Each imports its work when it runs, which keeps `--help` quick."""

import os
import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import p2psync
from p2psync.cli.configurable import configurable
from p2psync.cli.node_flags import Mirror, Peer, PeerFile, all_peers, unless_none, with_node_flags
from p2psync.cli.stopping import exit_on_signals, stop_on_signals

if TYPE_CHECKING:
    from p2psync.node.settings import NodeOptions

DEFAULT_HOME = Path("~/.p2psync")
DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(
    help="Send a trainer's new weights to its inference nodes as sparse, signed patches, bit for bit.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

HomeOption = Annotated[
    Path, typer.Option("--home", metavar="DIR", envvar="P2PSYNC_HOME", help="The node's keys and weights.")
]
InviteText = Annotated[
    str | None, typer.Argument(metavar="INVITE", help="A file, or the text. Default: $P2PSYNC_INVITE.")
]
InviteAddress = Annotated[
    list[str] | None, typer.Option(metavar="ADDR", help="An address for the invite to carry. Repeatable.")
]
RootKey = Annotated[Path | None, typer.Option(metavar="FILE", help="Default: root.key in the home.")]
KeyOut = Annotated[
    Path | None, typer.Option("--out", "-o", metavar="FILE", help="For a trainer elsewhere. Default: into the home.")
]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: one for each core.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Dtype = Annotated[str | None, typer.Option(metavar="TYPE", help="Cast floats to this, like bfloat16.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw it, as PNG, SVG or PDF.")]
Old = Annotated[str, typer.Argument(metavar="OLD", help="A checkpoint: a folder, a file or a hub id.")]
Patch = Annotated[Path, typer.Argument(metavar="PATCH", help="A file that diff wrote.")]


class Codec(StrEnum):
    auto = "auto"
    small = "small"
    fast = "fast"


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"p2psync {p2psync.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Runs before every command."""
    if context.invoked_subcommand not in ("publish", "join", "relay", "serve", "status"):  # which see to it themselves
        stop_on_signals()


@app.command()
def demo(
    model: Annotated[str, typer.Option(metavar="NAME", help="A hub id or a folder.")] = DEMO_MODEL,
    tiny: Annotated[bool, typer.Option("--tiny", help="Train a toy model, which needs no download.")] = False,
    loss: Annotated[str, typer.Option(metavar="SHARE", help="Drop or corrupt this share of chunks, like 5%.")] = "0",
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Training steps.")] = 6,
) -> None:
    """Run real GRPO steps, with a local swarm of three."""
    from p2psync.cli.demo.run import run_demo

    run_demo(None if tiny else model, loss, steps)


@app.command()
@configurable("home")
def init(home: HomeOption = DEFAULT_HOME, address: InviteAddress = None) -> None:
    """Make a swarm, and write its invite to DIR/invite."""
    from p2psync.cli.inviting import make_swarm

    make_swarm(home, address or [])


@app.command()
@configurable("home")
def invite(home: HomeOption = DEFAULT_HOME, address: InviteAddress = None) -> None:
    """Print the swarm's invite, which is a secret."""
    from p2psync.cli.inviting import print_invite

    print_invite(home, address or [])


key_app = typer.Typer(help="Manage trainer keys and the swarm's secret.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(key_app, name="key")


@key_app.command()
@configurable("home")
def delegate(home: HomeOption = DEFAULT_HOME, root_key: RootKey = None, out: KeyOut = None) -> None:
    """Make a trainer key, so that the root key can stay offline."""
    from p2psync.cli.keys import make_trainer_key

    make_trainer_key(home, root_key, out, None, replaces=False)


@key_app.command()
@configurable("home")
def replace(
    home: HomeOption = DEFAULT_HOME,
    root_key: RootKey = None,
    out: KeyOut = None,
    generation: Annotated[
        int | None, typer.Option(min=1, max=2**31, metavar="N", help="Default: after the newest that the home knows.")
    ] = None,
) -> None:
    """Make a trainer key that shuts out all earlier ones."""
    from p2psync.cli.keys import make_trainer_key

    make_trainer_key(home, root_key, out, generation, replaces=True)


@key_app.command()
@configurable("home")
def rotate_secret(home: HomeOption = DEFAULT_HOME) -> None:
    """Write a new invite. Nodes that are given it refuse the old one."""
    from p2psync.cli.keys import rotate_secret

    rotate_secret(home)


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
) -> None:
    """Publish checkpoints, and keep serving them.

    If a node already runs in the home, hand them to it and exit.
    """
    from p2psync.cli.publishing import run_publish

    run_publish(checkpoints or [], home, watch, dtype, Codec(codec).value, options, invite, key, takeover)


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
    from p2psync.cli.joining import run_join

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
        typer.Option(metavar="KEY", envvar="P2PSYNC_API_KEY", help="That the built-in server or vLLM asks for."),
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Default: a GPU if there is one.")] = None,
    *,
    options: "NodeOptions",
) -> None:
    """Follow a swarm, and keep an engine at its version.

    The engine is a built-in server, or the command after --, like: -- vllm serve {model}
    """
    exit_on_signals()
    from p2psync.cli.serving import choose_engine, run_serve, split_words

    typed, command = split_words(words or [], sys.argv)
    run_serve(
        invite if typed is None else typed, home, base, rollouts, choose_engine(command, http, api_key, device), options
    )


@app.command()
@configurable()
@with_node_flags
def relay(
    invite: InviteText = None,
    home: HomeOption = DEFAULT_HOME,
    *,
    options: "NodeOptions",
) -> None:
    """Serve a swarm from disk, as a meeting point for nodes behind NAT."""
    from p2psync.cli.joining import run_relay

    run_relay(invite, home, options)


@app.command()
@configurable("home")
def status(
    home: HomeOption = DEFAULT_HOME,
    json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it.")] = False,
    all_: Annotated[bool, typer.Option("--all", help="List every node, and not only the worst that fit.")] = False,
) -> None:
    """Show what the node in a home is doing."""
    from p2psync.cli.status import show_status

    show_status(home, json, watch, all_)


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
    from p2psync.cli.exporting import run_export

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
) -> None:
    """Publish a kept version as the next one, and keep serving it.

    If a node already runs in the home, hand the version to it and exit.
    """
    from p2psync.cli.rolling_back import run_rollback

    run_rollback(version, home, key, options)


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
    """Check a home against its signed root, and see which peers can be dialled."""
    from p2psync.cli.doctor.run import run_doctor

    if not run_doctor(invite, home, all_peers(peer, peers), unless_none(mirror), json, threads):
        raise typer.Exit(1)


@app.command()
def diff(
    old: Old,
    new: Annotated[str, typer.Argument(metavar="NEW", help="A later checkpoint.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PATCH", help="The file to write.")],
    threads: Threads = None,
) -> None:
    """Write the patch from one checkpoint to another."""
    from p2psync.cli.offline import run_diff

    run_diff(old, new, output, threads)


@app.command()
def apply(
    old: Old,
    patch: Patch,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="NEW", help="A new folder or .safetensors file.")],
    threads: Threads = None,
) -> None:
    """Write the checkpoint that a patch leads to."""
    from p2psync.cli.offline import run_apply

    run_apply(old, patch, output, threads)


@app.command()
def inspect(patch: Patch, json: Json = False) -> None:
    """Check a patch file, and show what it changes."""
    from p2psync.cli.inspecting import run_inspect

    run_inspect(patch, json)


@app.command()
def profile(
    checkpoints: Annotated[
        list[str], typer.Argument(metavar="CHECKPOINT...", help="Two or more in order, or a folder of numbered ones.")
    ],
    dtype: Dtype = None,
    step_s: Annotated[float, typer.Option(metavar="T", help="The time of a training step, in seconds.")] = 30.0,
    json: Json = False,
    plot: Plot = None,
    threads: Threads = None,
) -> None:
    """See how much patches would save on the checkpoints of your run."""
    from p2psync.cli.profile.run import run_profile

    run_profile(checkpoints, dtype, step_s, json, plot, threads)


@app.command()
def simulate(
    scenario: Annotated[
        str | None, typer.Argument(metavar="SCENARIO", help="A TOML file, or a name from --list.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(metavar="N", help="Receivers. Default: 20.")] = None,
    patch_mb: Annotated[float | None, typer.Option(metavar="M", help="In 10^6 bytes. Default: 140.")] = None,
    model_gb: Annotated[float | None, typer.Option(metavar="G", help="Default: 100 times the patch.")] = None,
    uplink_mbit: Annotated[float | None, typer.Option(metavar="U", help="Of every node. Default: 50.")] = None,
    downlink_mbit: Annotated[float | None, typer.Option(metavar="D", help="Default: 1000.")] = None,
    rtt_ms: Annotated[float | None, typer.Option(metavar="R", help="Round trips. Default: 80.")] = None,
    loss: Annotated[str | None, typer.Option(metavar="P", help="Packets lost, like 0.05 or 5%.")] = None,
    step_s: Annotated[float | None, typer.Option(metavar="T", help="The time of a training step.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="S", help="The same seed gives the same run.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Add one server, and a relay tree.")] = False,
    live: Annotated[bool, typer.Option("--live", help="Run real nodes on loopback.")] = False,
    json: Json = False,
    plot: Plot = None,
    list_: Annotated[bool, typer.Option("--list", help="List the scenarios that are shipped.")] = False,
) -> None:
    """See how fast a patch would spread on a network. Flags override the scenario."""
    from p2psync.cli.simulating import Flag, list_scenarios, run_simulate

    if list_:
        list_scenarios()
        return
    flags = [
        Flag("--nodes", "nodes", nodes),
        Flag("--patch-mb", "patch", patch_mb, "MB"),
        Flag("--model-gb", "model", model_gb, "GB"),
        Flag("--uplink-mbit", "uplink", uplink_mbit, "Mbit/s"),
        Flag("--downlink-mbit", "downlink", downlink_mbit, "Mbit/s"),
        Flag("--rtt-ms", "rtt", rtt_ms, "ms"),
        Flag("--loss", "loss", loss),
        Flag("--step-s", "step", step_s, "s"),
        Flag("--seed", "seed", seed),
    ]
    run_simulate(scenario, flags, compare, live, json, plot)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    from p2psync.cli.output import complain

    complain(str(message))


def main() -> None:
    warnings.showwarning = _show_warning
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="p2psync")
    except (p2psync.Error, OSError) as error:
        from p2psync.cli.output import fail

        if isinstance(error, OSError) and error.filename is not None:
            fail(f"{error.filename}: {error.strerror}", kind=type(error).__name__)
        else:
            fail(str(error), kind=type(error).__name__)
        sys.exit(1)
