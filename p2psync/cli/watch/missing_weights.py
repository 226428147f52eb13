"""Whether a checkpoint has all the weights that its config describes."""

import re
from collections.abc import Mapping

from p2psync.codec.table import Table
from p2psync.tensors.huggingface.config_json import parse_config
from p2psync.tensors.huggingface.weight_count import count_weights

_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_LAYER_NUMBER = re.compile(r"(?:^|\.)([0-9]{1,6})\.")


def what_the_config_misses(table: Table, side_files: Mapping[str, bytes]) -> str | None:
    """Says what the checkpoint lacks, or returns None if nothing is known to be missing."""
    if "config.json" not in side_files or "adapter_config.json" in side_files:
        return None
    count = count_weights(table, side_files["config.json"])
    if count is None:
        return _missing_layers(table, side_files["config.json"])
    return f"it has {count.held:,} weights, and its config needs {count.needed:,}" if count.missing else None


def _missing_layers(table: Table, text: bytes) -> str | None:
    config = parse_config(text)
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    needed = next((config[key] for key in _LAYER_COUNTS if isinstance(config.get(key), int)), 0)
    layers = {found[1] for name in table.names() if (found := _LAYER_NUMBER.search(name))}
    return f"it has {len(layers)} of the {needed} layers that its config needs" if len(layers) < needed else None
