"""What a command needs to take settings: its class, its `--config` flag, and the declaration of one setting."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand


def setting(name: str, metavar: str | None, help: str, *flags: str, **details: Any) -> Any:
    """Declares a flag that a variable or the settings file may stand in for."""
    # With --config, Typer would show the file's value as the default, and that may be a secret.
    defaults: dict[str, Any] = {"show_default": False, "show_envvar": False}
    return typer.Option(*flags, metavar=metavar, help=help, envvar=f"P2PSYNC_{name.upper()}", **defaults | details)


def _prepare_sources(context: typer.Context, path: Path | None) -> Path | None:
    """Tidies the variables, and makes the file's values the command's defaults. Runs before any setting is read."""
    from p2psync.cli.settings.config_file import read_config
    from p2psync.cli.settings.variables import strip_variables, warn_of_misspelt_variables

    strip_variables()
    warn_of_misspelt_variables()
    if path is None:
        return None
    # `status --watch` and `key delegate --out` have a setting's name and are none. `publish --invite` has no variable.
    names = {flag.name for flag in context.command.params if flag.envvar} | {"invite"}
    context.default_map = {name: value for name, value in read_config(path).items() if name in names}
    return path


Config = Annotated[
    Path | None,
    setting(
        "config",
        "FILE",
        "Settings in TOML, named like the flags.",
        show_envvar=True,
        is_eager=True,
        callback=_prepare_sources,
    ),
]


class SettingsCommand(TyperCommand):
    """A command that takes settings. It checks those that came from variables, so that an error names the variable.

    A bad variable is a `UsageError`, like a bad settings file: the command line itself is not at fault.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            rest = super().parse_args(ctx, args)
        except typer.BadParameter as error:
            if error.param is not None and _source_of(ctx, error.param.name) == "ENVIRONMENT":
                from p2psync.cli.settings.variables import refuse_variable

                refuse_variable(error.param.name, error.message)
            raise
        from p2psync.cli.settings.variables import check_variable

        for name, value in ctx.params.items():
            if name != "config" and _source_of(ctx, name) == "ENVIRONMENT":
                ctx.params[name] = check_variable(name, value)
        return rest


def typed_flags(context: typer.Context) -> frozenset[str]:
    """The names of the parameters that were given on the command line."""
    return frozenset(name for name in context.params if _source_of(context, name) == "COMMANDLINE")


def _source_of(context: typer.Context, name: str) -> str | None:
    """By name, since Typer does not export the enum."""
    source = context.get_parameter_source(name)
    return None if source is None else source.name
