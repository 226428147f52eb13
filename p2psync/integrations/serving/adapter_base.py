"""Finding and checking the base model of an adapter, which an engine loads from outside the swarm."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from p2psync.errors import EngineError
from p2psync.tensors.capturing.version_checks import check_adapter_config
from p2psync.tensors.errors import UnsignableError


def check_initialisation(config: Mapping[str, Any]) -> None:
    """Refuses an adapter whose initialisation altered its base. A trainer of release 0.1.0 may have signed one."""
    try:
        check_adapter_config(config)
    except UnsignableError as error:  # a UsageError, which would be blamed on the command
        raise EngineError(str(error)) from error


def name_of_base(config: Mapping[str, Any], given: str | None) -> str:
    """Returns the base's folder or hub name. `given` is the user's --base, which wins over the adapter's config."""
    name = given or config.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise EngineError("the adapter names no base model: give one with --base")
    revision = config.get("revision")
    if not given and revision not in (None, "main") and not Path(name).exists():
        raise EngineError(f"the adapter is for revision {revision!r} of its base: fetch that, and give --base")
    return name
