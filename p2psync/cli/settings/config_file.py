"""Reading the TOML file that `--config` names."""

import os
import re
from pathlib import Path
from typing import Any

from p2psync.cli.settings.values import SETTINGS, parse_setting
from p2psync.errors import UsageError
from p2psync.options.invite_files import may_be_invite_text
from p2psync.options.node_settings import NONE
from p2psync.options.toml_files import read_toml, suggestion

_FLAGS_ONLY = ("takeover", "until", "timeout")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def read_config(path: Path) -> dict[str, Any]:
    """Returns the file's settings by name. Those for other commands are checked too, so a mistake shows at once."""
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
        values[name] = _beside(path.parent, name, parse_setting(name, value, f"{key!r} in {path}"))
    return values


def _beside(folder: Path, name: str, value: Any) -> Any:
    """Makes a relative path start at the file, since a service's working folder is anyone's guess."""
    if isinstance(value, Path):
        return value if name == "peers" and str(value) == NONE else folder / value
    if name not in ("invite", "base", "mirror"):
        return value
    path = folder / os.path.expanduser(value)
    if name == "mirror":
        is_path = "://" not in value and value != NONE
    elif name == "invite":
        is_path = not may_be_invite_text(value) or os.path.exists(path)
    else:
        is_path = os.path.exists(path) or not _HUB_ID.fullmatch(value)
    return str(path) if is_path else value
