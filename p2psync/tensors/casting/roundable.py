"""The one exception to bit-identical weights: which tensors a model or an engine may hold rounded.

A cast spares some tensors, such as a router that Transformers keeps in fp32. A receiver that itself holds one in the
swarm's narrower dtype takes it rounded, as it would on loading the checkpoint, and says so once.
"""

import math
from collections import Counter
from collections.abc import Collection

from p2psync.codec.dtypes import BITS, CASTABLE
from p2psync.codec.table import Entry, Table
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.huggingface.config_json import parse_config

_NARROW = ("BF16", "F16")


def roundable(table: Table, config: bytes | None) -> dict[str, str]:
    """Returns each name in `table` that may be taken rounded, with the only dtype allowed for it: "BF16" or "F16".

    `config` is the version's config.json. The names are those of the tensors that Transformers loads in a wider dtype
    than the swarm's, of the architecture's buffers, and of quantisation scales. Any other tensor must be held exactly.
    Round with torch's `Tensor.to`. The first call for a config may import Transformers and build an empty model.
    """
    narrow = _swarm_dtype(table, config)
    if narrow is None:
        return {}
    plan = CastPlan(narrow, (), config)
    plan.notice(table.entries)

    def is_spared(entry: Entry) -> bool:
        if plan.is_scale(entry.name):
            return True
        is_wider = BITS[entry.dtype] > BITS[narrow]
        return is_wider and (plan.is_buffer(entry.name) or plan.dtype_for(entry) != narrow)

    others = (entry for entry in table.tensors.values() if entry.dtype in CASTABLE and entry.dtype != narrow)
    named = (Entry(name, entry.dtype, entry.shape) for entry in others for name in table.names_of(entry.name))
    return {entry.name: narrow for entry in named if is_spared(entry)}


def describe_rounding(holder: str, names: Collection[str], dtype: str) -> str:
    """Returns the line to log, once. `holder` is like "the model" or "vLLM", and `dtype` is what `roundable` gave."""
    which = repr(min(names)) if len(names) == 1 else f"{min(names)!r} and {len(names) - 1} more"
    return (
        f"{holder} holds {which} in {CASTABLE[dtype]}, and the swarm has them more precisely:"
        " they are rounded, as on loading the checkpoint. Every other tensor is exact"
    )


def _swarm_dtype(table: Table, config: bytes | None) -> str | None:
    """Returns the 16-bit float that most values are in, or else the one that the config states."""
    counts = Counter[str]()
    for entry in table.tensors.values():
        if entry.dtype in CASTABLE:
            counts[entry.dtype] += math.prod(entry.shape)
    commonest = max(counts, key=counts.__getitem__, default=None)
    if commonest in _NARROW:
        return commonest
    parsed = parse_config(config)
    stated = parsed.get("dtype") or parsed.get("torch_dtype")
    return next((dtype for dtype in _NARROW if CASTABLE[dtype] == stated), None)
