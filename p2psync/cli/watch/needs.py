"""Whether a checkpoint has all the weights that its config describes."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache

from p2psync.client.live.architecture import parse_config
from p2psync.codec.table import Table

_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_LAYER_NUMBER = re.compile(r"(?:^|\.)([0-9]{1,6})\.")


def what_the_config_misses(table: Table, side_files: Mapping[str, bytes]) -> str | None:
    """None if nothing is known to be missing."""
    if "config.json" not in side_files or "adapter_config.json" in side_files:
        return None
    needed = _weights_needed(side_files["config.json"])
    if needed is None:
        return _missing_layers(table, side_files["config.json"])
    # Weights are counted and not tensors, which Transformers renames, splits and fuses as it saves them.
    held = sum(math.prod(entry.shape) for name in table.names() if (entry := table.tensor(name)))
    return f"it has {held:,} weights, and its config needs {needed:,}" if held < needed else None


@lru_cache(4)
def _weights_needed(text: bytes) -> int | None:
    """By an empty model of Transformers' own class. None if it has none, or if quantisation may pack the weights."""
    config = parse_config(text)
    if not (config.get("architectures") and config.get("model_type")) or "quantization_config" in config:
        return None
    try:
        import torch

        from p2psync.client.live import skeleton

        if (kind := skeleton.named_class(config)) is None:
            return None
        model = skeleton.build(kind, config, torch.float32, is_exact=False)
    except Exception:  # Transformers may be absent, and a model's constructor raises all kinds
        return None
    unsaved = {*getattr(model, "all_tied_weights_keys", ()), *(model._keys_to_ignore_on_save or ())}
    return sum(parameter.numel() for name, parameter in model.named_parameters() if name not in unsaved)


def _missing_layers(table: Table, text: bytes) -> str | None:
    config = parse_config(text)
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    needed = next((config[key] for key in _LAYER_COUNTS if isinstance(config.get(key), int)), 0)
    layers = {found[1] for name in table.names() if (found := _LAYER_NUMBER.search(name))}
    return f"it has {len(layers)} of the {needed} layers that its config needs" if len(layers) < needed else None
