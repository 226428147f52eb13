"""Counting how many weights a version has, and how many its config needs. `--watch` and the SGLang engine ask.

Values are counted and not names, since Transformers renames, splits and fuses tensors as it saves them.
"""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from p2psync.codec.table import Table
from p2psync.tensors.huggingface.config_json import parse_config, states_quantisation


class WeightCount(NamedTuple):
    """The number of values that a version holds, and the number that its config needs."""

    held: int
    needed: int

    @property
    def missing(self) -> int:
        return max(self.needed - self.held, 0)


class _ExpectedWeights(NamedTuple):
    """What an empty model of one config says of the tensors in its checkpoints."""

    weights: int
    parameters: set[str]  # the names of those that count
    spare: set[str]  # tied, unsaved or buffers
    unused: list[str]  # patterns for what a checkpoint may have besides, such as layers that predict further tokens
    prefix: str  # which a checkpoint's names may lack

    def counts(self, name: str) -> bool:
        """Whether a checkpoint's tensor of this name counts toward `weights`."""
        spellings = {name, f"{self.prefix}.{name}"}
        if spellings & self.parameters:  # first, since GPT-2's pattern for its masks also matches a bias
            return True
        return not (spellings & self.spare or any(re.search(pattern, name) for pattern in self.unused))


def count_weights(table: Table, config: bytes) -> WeightCount | None:
    """Returns the counts, or None if Transformers has no class for the config, or quantisation may pack weights."""
    expected = _expected_weights(config)
    if expected is None:
        return None
    entries = (table.tensor(name) for name in table.names() if expected.counts(name))
    return WeightCount(sum(math.prod(entry.shape) for entry in entries if entry), expected.weights)


@lru_cache(4)
def _expected_weights(text: bytes) -> _ExpectedWeights | None:
    config = parse_config(text)
    if not (config.get("architectures") and config.get("model_type")) or states_quantisation(config):
        return None
    try:
        import torch

        from p2psync.tensors.huggingface import empty_model

        model_class = empty_model.named_class(config)
        if model_class is None:
            return None
        model = empty_model.build(model_class, config, torch.float32, is_exact=False)
    except Exception:  # Transformers may be absent, and a model's constructor raises all kinds
        return None
    unsaved = {*getattr(model, "all_tied_weights_keys", ()), *(model._keys_to_ignore_on_save or ())}
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters() if name not in unsaved}
    spare = unsaved | {name for name, _ in model.named_buffers()}
    unused = list(model._keys_to_ignore_on_load_unexpected or ())
    return _ExpectedWeights(sum(sizes.values()), set(sizes), spare, unused, model.base_model_prefix)
