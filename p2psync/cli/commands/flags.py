"""Flags that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_HOME = Path("~/.p2psync")

HomeOption = Annotated[
    Path, typer.Option("--home", metavar="DIR", envvar="P2PSYNC_HOME", help="The node's keys and weights.")
]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: one for each core.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Dtype = Annotated[str | None, typer.Option(metavar="TYPE", help="Cast floats to this, like bfloat16.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw it, as PNG, SVG or PDF.")]
KeepDtype = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Do not cast these names. Repeatable.")]
