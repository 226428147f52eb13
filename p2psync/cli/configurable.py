"""Giving a command `--config`, and its settings from the first source that has them: flag, environment, file."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

Command: TypeAlias = Callable[..., None]

_Config = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", envvar="P2PSYNC_CONFIG", help="Settings in TOML, named like the flags."),
]


def configurable(*names: str, not_from_environment: Collection[str] = ()) -> Callable[[Command], Command]:
    """`names` are the command's settings. By default, all its parameters that have the name of one.

    A parameter `typed` is no flag. It gets the names of the settings that were given on the command line.
    """

    def decorate(command: Command) -> Command:
        parameters = inspect.signature(command).parameters

        @functools.wraps(command)
        def run(context: typer.Context, config: Path | None, **given: Any) -> None:
            from p2psync.cli.settings import SETTINGS, from_environment, read_config, warn_of_misspelt_variables

            warn_of_misspelt_variables()
            in_file = {} if config is None else read_config(config)
            typed = set()
            for name in names or [name for name in given if name in SETTINGS]:
                source = context.get_parameter_source(name)
                if source is not None and source.name == "DEFAULT":
                    value = None if name in not_from_environment else from_environment(name)
                    given[name] = in_file.get(name, given[name]) if value is None else value
                else:
                    typed.add(name)
            if "typed" in parameters:
                given["typed"] = frozenset(typed)
            command(**given)

        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter("config", keyword, default=None, annotation=_Config),
            inspect.Parameter("context", keyword, annotation=typer.Context),
        ]
        return declare(run, [*(it for it in parameters.values() if it.name != "typed"), *added])

    return decorate


def declare(command: Command, parameters: Sequence[inspect.Parameter]) -> Command:
    """Typer makes a command's flags from its signature."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
