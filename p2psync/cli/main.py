"""The command line as a whole: its groups of commands, and how it reports an error."""

import os
import sys
import warnings
from typing import Annotated

import typer

import p2psync
from p2psync.cli.commands import evaluation, keys, operations, patches, swarm
from p2psync.cli.signals import stop_on_signals

app = typer.Typer(
    help="Send a trainer's new weights to its inference nodes as sparse, signed patches, bit for bit.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for group in (evaluation, swarm, operations, patches):
    app.add_typer(group.app)
app.add_typer(keys.app, name="key")

_WITH_OWN_SIGNALS = ("publish", "join", "relay", "serve", "gateway", "status")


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
    if context.invoked_subcommand not in _WITH_OWN_SIGNALS:
        stop_on_signals()


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    from p2psync.cli.ui.output import complain

    complain(str(message))


def main() -> None:
    warnings.showwarning = _show_warning
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="p2psync")
    except (p2psync.Error, OSError) as error:
        from p2psync.cli.ui.output import fail

        if isinstance(error, OSError) and error.filename is not None:
            fail(f"{error.filename}: {error.strerror}", kind=type(error).__name__)
        else:
            fail(str(error), kind=type(error).__name__)
        sys.exit(1)
