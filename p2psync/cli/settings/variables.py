"""Tidying and checking the `P2PSYNC_` variables, which Typer reads."""

import difflib
import os
from typing import Any, NoReturn

from p2psync.cli.settings.values import SETTINGS, parse_setting
from p2psync.cli.ui.output import complain
from p2psync.errors import UsageError

_PREFIX = "P2PSYNC_"
_TAKEN_AS_GIVEN = ("home", "api_key")  # with a space less, these would be another home and another key


def strip_variables() -> None:
    """Removes the line ends that secrets and Windows files leave around a value. A blank one then counts as unset."""
    for name in SETTINGS.keys() - _TAKEN_AS_GIVEN:
        variable = _PREFIX + name.upper()
        if variable in os.environ:
            os.environ[variable] = os.environ[variable].strip()


def check_variable(name: str, value: object) -> Any:
    """Checks the value that Typer made of a setting's variable, and returns it as a flag would give it."""
    if name in _TAKEN_AS_GIVEN:
        return value
    if isinstance(value, list | tuple):  # Typer splits at spaces only
        value = " ".join(value)
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    return parse_setting(name, value, f"${_PREFIX}{name.upper()}")


def refuse_variable(name: str, typer_message: str) -> NoReturn:
    """Raises for a variable that Typer has refused. The setting's own check says better what is allowed."""
    variable = _PREFIX + name.upper()
    if name in SETTINGS and name != "keep_versions":  # whose flag has a parser of ours, and whose check takes no text
        parse_setting(name, os.environ[variable], f"${variable}")
    raise UsageError(f"${variable}: {typer_message}") from None


def warn_of_misspelt_variables() -> None:
    """Only near misses: Kubernetes, for one, sets variables that start with the name of a service."""
    known = [*SETTINGS, "config"]
    for variable in sorted(os.environ):
        name = variable.removeprefix(_PREFIX).lower()
        if variable.startswith(_PREFIX) and name not in known:
            for close in difflib.get_close_matches(name, known, 1, 0.8):
                complain(f"${variable} is not a setting, and is ignored. Did you mean ${_PREFIX}{close.upper()}?")
