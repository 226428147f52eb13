"""Commands for patch files, with no swarm."""

from pathlib import Path
from typing import Annotated

import typer

from p2psync.cli.commands.flags import Json, Threads

app = typer.Typer()
Old = Annotated[str, typer.Argument(metavar="OLD", help="A checkpoint: a folder, a file or a hub id.")]
Patch = Annotated[Path, typer.Argument(metavar="PATCH", help="A file that diff wrote.")]


@app.command()
def diff(
    old: Old,
    new: Annotated[str, typer.Argument(metavar="NEW", help="A later checkpoint.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PATCH", help="The file to write.")],
    threads: Threads = None,
) -> None:
    """Write the patch from one checkpoint to another."""
    from p2psync.cli.handlers.diff import run_diff

    run_diff(old, new, output, threads)


@app.command()
def apply(
    old: Old,
    patch: Patch,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="NEW", help="A new folder or .safetensors file.")],
    threads: Threads = None,
) -> None:
    """Write the checkpoint that a patch leads to."""
    from p2psync.cli.handlers.apply import run_apply

    run_apply(old, patch, output, threads)


@app.command()
def inspect(patch: Patch, json: Json = False) -> None:
    """Check a patch file, and show what it changes."""
    from p2psync.cli.handlers.inspect import run_inspect

    run_inspect(patch, json)
