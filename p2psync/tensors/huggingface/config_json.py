"""Reading the config.json of a model, with neither torch nor Transformers."""

import json
from collections.abc import Mapping
from typing import Any

CONFIG = "config.json"


def parse_config(config: bytes | None) -> dict[str, Any]:
    """Returns the config's settings, or none if there is no config or it is not a JSON object."""
    try:
        parsed = json.loads(config or b"{}")
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def states_quantisation(config: Mapping[str, object]) -> bool:
    """Whether the config, or one of its sub-configs, has a quantiser's settings."""
    inner = (each for each in config.values() if isinstance(each, dict))
    return bool(config.get("quantization_config")) or any(map(states_quantisation, inner))
