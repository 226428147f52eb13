"""The `key` commands."""

from pathlib import Path
from typing import Annotated

import typer

from p2psync.cli.commands.flags import DEFAULT_HOME, HomeOption
from p2psync.cli.settings.command import Config, SettingsCommand

app = typer.Typer(help="Manage trainer keys and the swarm's secret.", no_args_is_help=True, rich_markup_mode=None)
RootKey = Annotated[Path | None, typer.Option(metavar="FILE", help="Default: root.key in the home.")]
KeyOut = Annotated[
    Path | None, typer.Option("--out", "-o", metavar="FILE", help="For a trainer elsewhere. Default: into the home.")
]


@app.command(cls=SettingsCommand)
def delegate(
    home: HomeOption = DEFAULT_HOME, root_key: RootKey = None, out: KeyOut = None, config: Config = None
) -> None:
    """Make a trainer key, so that the root key can stay offline."""
    from p2psync.cli.handlers.key import make_trainer_key

    make_trainer_key(home, root_key, out, None, replaces=False)


@app.command(cls=SettingsCommand)
def replace(
    home: HomeOption = DEFAULT_HOME,
    root_key: RootKey = None,
    out: KeyOut = None,
    generation: Annotated[
        int | None, typer.Option(min=1, max=2**31, metavar="N", help="Default: after the newest that the home knows.")
    ] = None,
    config: Config = None,
) -> None:
    """Make a trainer key that shuts out all earlier ones."""
    from p2psync.cli.handlers.key import make_trainer_key

    make_trainer_key(home, root_key, out, generation, replaces=True)


@app.command(cls=SettingsCommand)
def rotate_secret(home: HomeOption = DEFAULT_HOME, config: Config = None) -> None:
    """Write a new invite. Nodes that are given it refuse the old one."""
    from p2psync.cli.handlers.key import rotate_secret

    rotate_secret(home)
