"""A version's config, for engines that read it only as they start."""

import json
from typing import Any

from p2psync.client.local.session import Lease
from p2psync.errors import EngineError

MODEL_CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"


def read_config(lease: Lease, name: str) -> dict[str, Any]:
    assert lease.weights is not None
    files, what = lease.weights.table.files, f"version {lease.position.version}"
    if name not in files:
        raise EngineError(f"{what} has no {name}: publish a Transformers model, or give the publisher files=")
    try:
        config = json.loads(lease.weights.read_whole(files[name]).tobytes())
    except (ValueError, RecursionError) as error:
        raise EngineError(f"the {name} of {what} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise EngineError(f"the {name} of {what} is not a JSON object")
    return config
