"""Recognising the quantised layers of a version, and working out the weights that they stand for."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from p2psync.codec.dtypes import CASTABLE, Array
from p2psync.codec.table import Entry, Table
from p2psync.tensors.huggingface.config_json import QUANTISATION, parse_config
from p2psync.tensors.quantising import formats
from p2psync.tensors.quantising.formats import QuantisedLayer

_SLAB_WEIGHTS = 1 << 20


def _e4m3_values() -> Array:
    codes = np.arange(128)
    exponents = codes >> 3
    magnitudes = np.ldexp((codes & 7) / 8 + (exponents > 0), np.maximum(exponents, 1) - 7)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


_E4M3 = _e4m3_values()
_INT4_PAIRS = (np.stack([np.arange(256) & 15, np.arange(256) >> 4], axis=1) - formats.INT4_OFFSET).astype(np.float32)


def quantised_layers(table: Table, config: bytes | None) -> dict[str, QuantisedLayer]:
    """Returns the layers that are in one of the three formats, by the name of their weight.

    One with any other tensor than a bias, such as zero points, is in another format, and is left out.
    """
    parsed = parse_config(config)
    settings = parsed.get(QUANTISATION) or _mapping(parsed.get("text_config")).get(QUANTISATION)
    if not isinstance(settings, dict) or settings.get("transform_config"):
        return {}
    members: dict[str, dict[str, Entry]] = {}
    for name in table.names():
        layer, _, suffix = name.rpartition(".")
        stored = table.tensor(name)
        if stored is not None and suffix != "bias":
            members.setdefault(layer, {})[suffix] = Entry(name, stored.dtype, stored.shape)
    found = (_layer_of(f"{layer}.weight", own, settings) for layer, own in members.items() if len(own) > 1)
    return {layer.name: layer for layer in found if layer is not None}


def _layer_of(name: str, own: dict[str, Entry], settings: Mapping[str, Any]) -> QuantisedLayer | None:
    values = own.get("weight") or own.get("weight_packed")
    scales = own.get("weight_scale") or own.get("weight_scale_inv")
    if values is None or scales is None or scales.dtype not in CASTABLE:
        return None
    if len(values.shape) != 2 or len(scales.shape) != 2 or not values.size or not scales.size:
        return None
    rows, columns = values.shape
    method = settings.get("quant_method")
    if method == "fp8" and settings.get("weight_block_size") == [formats.FP8_BLOCK] * 2:
        layer = formats.layer_in("fp8-block", values, 0)
    elif method == "compressed-tensors" and values.name == name:
        layer = formats.layer_in("fp8", values, 0)
    elif method == "compressed-tensors":
        columns *= formats.INT4_PER_WORD
        group = columns // scales.shape[1]
        if not _is_all_int4(settings, group):
            return None
        layer = formats.int4_layer(name, (rows, columns), group, scales.dtype)
    else:
        return None
    layer = layer._replace(scales=Entry(layer.scales.name, scales.dtype, layer.scales.shape))
    return layer if set(layer.entries) == set(own.values()) else None


def _is_all_int4(settings: Mapping[str, Any], group: int) -> bool:
    """Whether the config allows nothing else, since packed values do not show how wide they are."""
    schemes = [_mapping(_mapping(each).get("weights")) for each in _mapping(settings.get("config_groups")).values()]
    wanted = {"num_bits": 4, "type": "int", "symmetric": True, "group_size": group}
    return bool(schemes) and all(scheme.items() >= wanted.items() for scheme in schemes)


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def dequantised(layer: QuantisedLayer, read: Callable[[Entry], Array], dtype: str) -> Array:
    """Returns a layer's weights in `dtype`, as new flat uint8. Each is its value times its scale, rounded once.

    `read` gives all the bytes of one of the layer's tensors.
    """
    from p2psync.tensors.casting.conversion import converted  # torch takes seconds to import

    rows, columns = layer.shape
    codes = read(layer.values).reshape(rows, -1)
    scales = read(layer.scales)
    if layer.scales.dtype != "F32":
        scales = converted(scales, layer.scales.dtype, "F32")
    scales = scales.view(np.float32).reshape(layer.scales.shape)
    result = np.empty(Entry("", dtype, layer.shape).size, np.uint8).reshape(rows, -1)
    at_once = max(_SLAB_WEIGHTS // columns, 1)
    for start in range(0, rows, at_once):
        slab = np.arange(start, min(start + at_once, rows))
        weights = (_INT4_PAIRS if layer.is_packed else _E4M3).take(codes[slab], axis=0).reshape(len(slab), columns)
        with np.errstate(all="ignore"):
            weights *= scales[slab // layer.block[0]].repeat(layer.block[1], axis=1)[:, :columns]
        content = weights.reshape(-1).view(np.uint8)
        result[slab] = (content if dtype == "F32" else converted(content, "F32", dtype)).reshape(len(slab), -1)
    return result.reshape(-1)
