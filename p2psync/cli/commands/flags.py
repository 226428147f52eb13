"""Flags that several commands take."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from p2psync.cli.settings.command import setting

DEFAULT_HOME = Path("~/.p2psync")
DTYPE_HELP = "Cast floats to this, like bfloat16."
KEEP_DTYPE_HELP = "Do not cast or quantise these. Repeatable."
QUANTIZE_HELP = "Quantise linear layers and experts."
FILES_HELP = "A config and tokenizer for those that lack them."

Quantize = Literal["fp8", "fp8-block", "int4"]  # as in `quantising.formats`, which is too slow to import for --help
HomeOption = Annotated[
    Path, setting("home", "DIR", "The node's keys and weights.", "--home", show_default=True, show_envvar=True)
]
SigningKey = Annotated[Path | None, setting("key", "FILE", "A root or trainer key. Default: the home's.")]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: one for each core.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw it, as PNG, SVG or PDF.")]


def invite_argument(help: str) -> Any:
    return typer.Argument(metavar="INVITE", help=help, envvar="P2PSYNC_INVITE", show_default=False, show_envvar=False)
