"""Refusing a version whose names, shapes or side files show that it would load as another model than the trainer's.

This needs no torch, so it holds for a checkpoint as for live weights. `model_checks.py` has what only a Module shows.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from p2psync.codec.dtypes import as_bytes
from p2psync.codec.table import Entry
from p2psync.tensors.capturing.items import CaptureItem, HostItem, TieItem, entries_of
from p2psync.tensors.casting import scales
from p2psync.tensors.errors import UnsignableError
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG, CONFIG, parse_config, states_quantisation
from p2psync.tensors.partitioned import check_gathered

PEFT_CURE = "use p2psync.integrations.peft.publish(publisher, model)"

# The values of LoRA's `init_lora_weights` that take the adapter's first weights out of the base. Some have a suffix.
_STARTS_THAT_ALTER_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_PEFT_PREFIX = "base_model.model."
_ADAPTER_LAYER = re.compile(r"\.(base_layer|lora_A|lora_B)\.")
_IN_AN_ADAPTER = re.compile(r"base_model\.|prompt_|lora_|ia3_")  # PEFT saves nearly every name with the first


def checked_batches(batches: Iterable[Iterable[CaptureItem]]) -> Iterator[Iterable[CaptureItem]]:
    """Passes one version's items on to capture. After the last, raises if the version must not be signed."""
    tensors: list[Entry] = []
    configs: dict[str, dict[str, Any]] = {}

    def noted(item: CaptureItem) -> CaptureItem:
        if isinstance(item, TieItem):
            return item
        if not (isinstance(item, HostItem) and item.entry.is_file):
            tensors.extend(entries_of(item))
        else:
            configs.update(configs_among([item]))
        return item

    for batch in batches:
        # A list stays one, since its entries tell the version's size before any item is read.
        yield list(map(noted, batch)) if isinstance(batch, list) else map(noted, batch)
    check_version(tensors, configs)


def configs_among(files: Iterable[HostItem]) -> dict[str, dict[str, Any]]:
    return {it.entry.name: _settings_in(it) for it in files if it.entry.name in (CONFIG, ADAPTER_CONFIG)}


def check_version(tensors: Collection[Entry], configs: Mapping[str, Mapping[str, Any]]) -> None:
    """Raises if a version with these tensors and these parsed configs must not be signed."""
    check_gathered(tensors)
    if ADAPTER_CONFIG in configs:
        check_adapter_config(configs[ADAPTER_CONFIG])
        _check_is_an_adapter(tensors)
    elif CONFIG in configs:
        _check_no_adapter_names(tensors, configs[CONFIG])
        _check_is_quantised_as_stated(tensors, configs[CONFIG])


def check_adapter_config(config: Mapping[str, Any]) -> None:
    """Raises if an adapter cannot travel alone. Workers load it onto the base that it names, as that is stored."""
    start = str(config.get("init_lora_weights"))
    if start.lower().startswith(_STARTS_THAT_ALTER_THE_BASE):
        raise UnsignableError(
            f"the adapter's start (init_lora_weights={start!r}) altered its base, so it would be wrong on the workers' "
            "base. Publish merged weights, as p2psync.integrations.peft.publish does by default. Or save the altered "
            "base, name it in base_model_name_or_path, and set init_lora_weights=True"
        )
    if config.get("kasa_config") is not None:
        raise UnsignableError(
            "the adapter's start (KaSA) altered its base, so it would be wrong on the workers' base. "
            "Publish merged weights, as p2psync.integrations.peft.publish does by default"
        )


def _check_is_an_adapter(tensors: Collection[Entry]) -> None:
    """Raises for a whole model with an adapter's config: loaders would take its base, and pass over these tensors."""
    if not any(_IN_AN_ADAPTER.search(entry.name) for entry in tensors):
        raise UnsignableError(
            f"these weights are no adapter, so with an {ADAPTER_CONFIG} workers would load its base instead: "
            f"leave {ADAPTER_CONFIG} out of files"
        )


def _check_no_adapter_names(tensors: Iterable[Entry], config: Mapping[str, Any]) -> None:
    has_own_code = "auto_map" in config  # which may build adapter layers by itself
    for entry in tensors:
        if entry.name.startswith(_PEFT_PREFIX) or (_ADAPTER_LAYER.search(entry.name) and not has_own_code):
            raise UnsignableError(
                f"{entry.name!r} is a name of PEFT's, so with a whole model's config.json this version would load as "
                f"a random model: {PEFT_CURE}, or leave config.json out"
            )


def _check_is_quantised_as_stated(tensors: Iterable[Entry], config: Mapping[str, Any]) -> None:
    """Raises for plain weights with a quantised model's config: loaders would make up their scales."""
    if states_quantisation(config) and not any(
        scales.is_quantised(each) or scales.is_scale(each.name) for each in tensors
    ):
        raise UnsignableError(
            f"{CONFIG} has a quantization_config, and these weights are not quantised, so they would load as another "
            "model: send the unquantised model's config, or set quantize (--quantize)"
        )


def _settings_in(item: HostItem) -> dict[str, Any]:
    """Parses a config. One that is no JSON object counts as empty: it travels as it is, and engines refuse it."""
    content = bytearray(item.entry.size)
    item.read_into(as_bytes(content))
    return parse_config(bytes(content))
