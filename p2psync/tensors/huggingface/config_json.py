"""Reading the config.json of a model, with neither torch nor Transformers."""

import json
from collections.abc import Mapping
from typing import Any


def parse_config(config: bytes | None) -> dict[str, Any]:
    """Empty if there is none, or it is not a JSON object."""
    try:
        parsed = json.loads(config or b"{}")
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


CONFIG = "config.json"


def states_quantisation(config: Mapping[str, object]) -> bool:
    inner = (each for each in config.values() if isinstance(each, dict))
    return bool(config.get("quantization_config")) or any(map(states_quantisation, inner))
