"""Rewriting the dtype in a cast model's config.json, since loaders would otherwise cast the weights straight back."""

import json
from typing import Any

from p2psync.codec.dtypes import CASTABLE
from p2psync.tensors.huggingface.config_json import parse_config

_KEYS = ("dtype", "torch_dtype")


def stating_dtype(config: bytes, dtype: str) -> bytes:
    """Returns the config with `dtype` in it and in its sub-configs. The bytes are unchanged if it says so already."""
    parsed = parse_config(config)
    restated = _restated(parsed, CASTABLE[dtype])
    if restated == parsed:
        return config
    return f"{json.dumps(restated, indent=2)}\n".encode()


def _restated(config: dict[str, Any], name: str) -> dict[str, Any]:
    restated = {key: _restated(value, name) if _is_sub_config(key, value) else value for key, value in config.items()}
    stated = [key for key in _KEYS if key in config]
    if not stated and "model_type" in config:
        stated = ["dtype"]
    return restated | dict.fromkeys(stated, name)


def _is_sub_config(key: str, value: object) -> bool:
    """Whether it describes a sub-model. A quantiser's settings do not: their dtypes are the quantised weights'."""
    if not isinstance(value, dict) or "quant" in key or "compression" in key:
        return False
    return "model_type" in value or key.endswith("_config")
