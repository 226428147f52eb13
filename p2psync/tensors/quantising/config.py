"""The `quantization_config` of a quantised version, as Transformers, vLLM and SGLang read it."""

import json
from functools import lru_cache
from typing import Any

from p2psync.tensors.huggingface.config_json import QUANTISATION, parse_config
from p2psync.tensors.quantising.formats import FP8_BLOCK, QuantizeName


@lru_cache(4)
def stating_quantisation(config: bytes, format_name: QuantizeName, group: int, ignored: tuple[str, ...]) -> bytes:
    """Returns the config with a format's settings. `ignored` are the layers that are left whole."""
    if format_name == "fp8-block":
        settings = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
            "modules_to_not_convert": list(ignored),
        }
    else:
        settings = _for_compressed_tensors(format_name, group, ignored)
    return f"{json.dumps(parse_config(config) | {QUANTISATION: settings}, indent=2)}\n".encode()


def _for_compressed_tensors(format_name: QuantizeName, group: int, ignored: tuple[str, ...]) -> dict[str, Any]:
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    preset, layout = ("FP8_DYNAMIC", "float-quantized") if format_name == "fp8" else ("W4A16", "pack-quantized")
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format = layout
    if format_name == "int4":
        scheme.weights.group_size = group
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, quantization_status="compressed", ignore=list(ignored)
    )
    # An engine may have an older release of the library, which refuses settings that it does not know.
    settings: dict[str, Any] = config.model_dump(mode="json", exclude_none=True)
    return settings
