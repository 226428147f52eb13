"""The check that an optional dependency is installed."""

import importlib.util

from p2psync.errors import MissingExtraError


def require(extra: str, *modules: str) -> None:
    """Raises `MissingExtraError`, which names the extra to install, unless all the modules can be imported."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise MissingExtraError(
            f"this needs {' and '.join(missing)}: install p2psync's '{extra}' extra, "
            f"as with pip install '.[{extra}]' in its folder"
        )
