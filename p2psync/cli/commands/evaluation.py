"""Commands for seeing whether p2psync would help."""

from pathlib import Path
from typing import Annotated

import typer

from p2psync.cli.commands.flags import (
    DTYPE_HELP,
    FILES_HELP,
    KEEP_DTYPE_HELP,
    QUANTIZE_HELP,
    Json,
    Plot,
    Quantize,
    Threads,
)

app = typer.Typer()
DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
def profile(
    checkpoints: Annotated[
        list[str], typer.Argument(metavar="CHECKPOINT...", help="Two or more in order, or a folder of numbered ones.")
    ],
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help=DTYPE_HELP)] = None,
    keep_dtype: Annotated[list[str] | None, typer.Option(metavar="GLOB", help=KEEP_DTYPE_HELP)] = None,
    quantize: Annotated[Quantize | None, typer.Option(help=QUANTIZE_HELP)] = None,
    files: Annotated[Path | None, typer.Option(metavar="DIR", help=FILES_HELP)] = None,
    step_s: Annotated[float, typer.Option(metavar="T", help="The time of a training step, in seconds.")] = 30.0,
    json: Json = False,
    plot: Plot = None,
    threads: Threads = None,
) -> None:
    """See how much patches would save on the checkpoints of your run."""
    from p2psync.cli.profile.run import run_profile

    run_profile(checkpoints, dtype, step_s, json, plot, threads, keep_dtype or [], quantize, files)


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
    from p2psync.cli.handlers.simulate import ScenarioFlag, list_scenarios, run_simulate

    if list_:
        list_scenarios()
        return
    flags = [
        ScenarioFlag("--nodes", "nodes", nodes),
        ScenarioFlag("--patch-mb", "patch", patch_mb, "MB"),
        ScenarioFlag("--model-gb", "model", model_gb, "GB"),
        ScenarioFlag("--uplink-mbit", "uplink", uplink_mbit, "Mbit/s"),
        ScenarioFlag("--downlink-mbit", "downlink", downlink_mbit, "Mbit/s"),
        ScenarioFlag("--rtt-ms", "rtt", rtt_ms, "ms"),
        ScenarioFlag("--loss", "loss", loss),
        ScenarioFlag("--step-s", "step", step_s, "s"),
        ScenarioFlag("--seed", "seed", seed),
    ]
    run_simulate(scenario, flags, compare, live, json, plot)
