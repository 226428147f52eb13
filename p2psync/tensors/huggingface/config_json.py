"""Reading the config.json of a model, with neither torch nor Transformers."""

import json
from collections.abc import Mapping
from typing import Any

from p2psync.codec.table import Source, read_range

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
QUANTISATION = "quantization_config"


def config_of(source: Source) -> bytes | None:
    entry = source.table.files.get(CONFIG)
    return None if entry is None else read_range(source, entry).tobytes()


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
    return bool(config.get(QUANTISATION)) or any(map(states_quantisation, inner))
