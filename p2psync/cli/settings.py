"""Settings from the environment and from a TOML file, for those that no flag gives. docs/settings.md lists them."""

import difflib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from p2psync.cli.node_flags import NONE
from p2psync.cli.ui.output import complain
from p2psync.codec.choice import CodecSetting
from p2psync.errors import Error, UsageError
from p2psync.options.checks import check_metrics, check_name, check_rate, check_size
from p2psync.options.invite_files import split_addresses
from p2psync.options.node_settings import LogFormat, LogLevel
from p2psync.options.toml_files import Parser, flag, one_of, read_toml, suggestion, text, whole
from p2psync.protocol.addresses import parse_address, parse_dialable
from p2psync.units import parse_bytes, parse_rate

PREFIX = "P2PSYNC_"

_SECRETS = ("invite", "api_key", "mirror")
_FLAGS_ONLY = ("takeover", "until", "timeout")
_TRUTHS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def _addresses(parse: Callable[[str], object]) -> Parser:
    def parse_all(value: object) -> list[str]:
        given = [value] if isinstance(value, str) else value
        if not isinstance(given, list) or not all(isinstance(each, str) for each in given):
            raise ValueError('addresses in quotes, like ["192.0.2.1:4001"]')
        addresses = split_addresses(given) or [NONE]
        for address in addresses:
            if address != NONE:
                parse(address)
        return addresses

    return parse_all


def _checked(*checks: Callable[[str], object]) -> Parser:
    """The value stays as it was typed, like a flag's. It is checked now so that an error can say where it is from."""

    def parse(value: object) -> str:
        for check in checks if value != NONE else ():
            check(str(value))
        return str(value)

    return parse


def _path(value: object) -> Path:
    if not text(value) or "\0" in text(value):
        raise ValueError("a path")
    return Path(os.path.expanduser(text(value)))


def _globs(value: object) -> list[str]:
    """One text, as in a variable, has commas or spaces between them."""
    given = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(given, list) or not all(isinstance(each, str) for each in given):
        raise ValueError('globs in quotes, like ["*.gate.weight"]')
    return given


_rate = _checked(parse_rate, lambda rate: check_rate(rate, "it"))

SETTINGS: dict[str, Parser] = {
    "home": _path,
    "invite": text,
    "listen": _addresses(parse_address),
    "peer": _addresses(parse_dialable),
    "peers": _path,
    "announce": _addresses(parse_dialable),
    "max_upload": _rate,
    "max_download": _rate,
    "mirror": text,
    "keep_versions": lambda value: value if value == "default" else whole(1, 1_000_000)(value),
    "max_disk": _checked(parse_bytes, lambda size: check_size(size, "it")),
    "metrics": _checked(check_metrics),
    "name": _checked(check_name),
    "log_format": one_of(get_args(LogFormat)),
    "log_level": one_of(get_args(LogLevel)),
    "base": text,
    "out": _path,
    "watch": _path,
    "dtype": text,
    "keep_dtype": _globs,
    "codec": one_of(get_args(CodecSetting)),
    "key": _path,
    "rollouts": flag,
    "http": text,
    "api_key": text,
    "no_api_key": flag,
    "device": text,
}


def from_environment(name: str) -> Any:
    """None if the variable is not set, or is empty."""
    variable = PREFIX + name.upper()
    given = os.environ.get(variable, "").strip()
    if not given:
        return None
    value: object = given
    if SETTINGS[name] is flag:
        value = _TRUTHS.get(given.lower(), given)
    elif name == "keep_versions":
        with suppress(ValueError):
            value = int(given)
    return _parse(name, value, f"${variable}")


def warn_of_misspelt_variables() -> None:
    """Only near misses: Kubernetes, for one, sets variables that start with the name of a service."""
    known = [*SETTINGS, "config"]
    for variable in sorted(os.environ):
        name = variable.removeprefix(PREFIX).lower()
        if variable.startswith(PREFIX) and name not in known:
            for close in difflib.get_close_matches(name, known, 1, 0.8):
                complain(f"${variable} is not a setting, and is ignored. Did you mean ${PREFIX}{close.upper()}?")


def read_config(path: Path) -> dict[str, Any]:
    """Every key is checked, whichever command it is for, so that a mistake shows at once."""
    path = Path(os.path.expanduser(path))
    values = dict[str, Any]()
    keys = dict[str, str]()
    for key, value in read_toml(path, UsageError, 'max_upload = "50 Mbit/s"').items():
        name = key.replace("-", "_")
        if name == "peers" and isinstance(value, list):  # as in Python; the flag of that name takes a file
            name = "peer"
        if name in _FLAGS_ONLY:
            raise UsageError(f"{path} has the key {key!r}, which is an order for one run: give it as --{name}")
        if isinstance(value, dict):
            raise UsageError(f"{path} has a table {key!r}: settings stand at the top of the file, under no heading")
        if name not in SETTINGS:
            hint = suggestion(name, SETTINGS, cutoff=0.0)
            raise UsageError(f"{path} has the unknown key {key!r}. {hint}The keys are {', '.join(SETTINGS)}")
        if name in values:
            raise UsageError(f"{path} sets {name!r} twice, as {keys[name]!r} and as {key!r}")
        keys[name] = key
        values[name] = _beside(path.parent, name, _parse(name, value, f"{key!r} in {path}"))
    return values


def _parse(name: str, value: object, origin: str) -> Any:
    try:
        return SETTINGS[name](value)
    except Error as error:
        raise UsageError(f"{origin}: {error}") from error
    except ValueError as allowed:
        raise UsageError(f"{origin} must be {allowed}" + f"; {value!r} is not" * (name not in _SECRETS)) from None


def _beside(folder: Path, name: str, value: Any) -> Any:
    """A relative path starts at the file, since a service's working folder is anyone's guess."""
    if isinstance(value, Path):
        return value if name == "peers" and str(value) == NONE else folder / value
    if name not in ("invite", "base", "mirror"):
        return value
    path = folder / os.path.expanduser(value)
    if name == "mirror":
        is_path = "://" not in value and value != NONE
    elif name == "invite":
        is_path = not re.search("[A-Za-z2-7]{40}", value) or os.path.exists(path)
    else:
        is_path = os.path.exists(path) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", value)  # or it is a hub id
    return str(path) if is_path else value
