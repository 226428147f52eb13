"""Versions whose names, shapes or side files show that they are not the trainer's model."""

import json

import pytest
import torch
from safetensors.torch import save_file

import p2psync
from p2psync.client.checkpoints import open_checkpoint
from p2psync.tensors.capturing.items import source_items
from p2psync.tensors.capturing.version_checks import checked_batches

ADAPTER = {"base_model.model.layer.lora_A.weight": 2}
WHOLE = {"config.json": {"model_type": "llama"}}
ALTERING_STARTS = ("pissa", "pissa_niter_4", "OLoRA", "corda", "astra", "loftq", "lora_ga")
OTHER_STARTS = (True, False, "gaussian", "eva", "orthogonal")

# The size of each tensor, the side files, and what the error says.
REFUSED = [
    ({"weight": 0, "bias": 0}, {}, "ZeRO-3"),
    ({"a.weight": 0, "b.weight": 0, "norm.weight": 2}, WHOLE, "ZeRO-3"),
    ({"layer._flat_param": 2}, {}, "FSDP1"),
    ({"base_model.model.norm.weight": 2}, WHOLE, r"peft\.publish"),
    ({"layer.base_layer.weight": 2}, WHOLE, r"peft\.publish"),
    ({"model.norm.weight": 2}, WHOLE | {"adapter_config.json": {}}, "no adapter"),
    (ADAPTER, {"adapter_config.json": {"kasa_config": {}}}, "altered its base"),
    *((ADAPTER, {"adapter_config.json": {"init_lora_weights": it}}, "altered its base") for it in ALTERING_STARTS),
]
TAKEN = [
    ({"a.weight": 0, "b.weight": 2, "state": 0, "other": 0}, WHOLE),
    (ADAPTER, {}),
    ({"prompt_embeddings": 2}, {"adapter_config.json": {}}),
    ({"layer.base_layer.weight": 2}, {"config.json": {"auto_map": {}}}),
    ({"w": 2}, {"config.json": []}),
    *(
        (ADAPTER, WHOLE | {"adapter_config.json": {"init_lora_weights": it, "kasa_config": None}})
        for it in OTHER_STARTS
    ),
]


def saved(folder, sizes, configs):
    name = "adapter_model" if "adapter_config.json" in configs else "model"
    save_file({name: torch.ones(size) for name, size in sizes.items()}, folder / f"{name}.safetensors")
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config))
    return folder


def passed_on(folder):
    batches = checked_batches([source_items(open_checkpoint(folder))])
    return {item.entry.name for batch in batches for item in batch}


@pytest.mark.parametrize(("sizes", "configs", "message"), REFUSED)
def test_what_is_not_the_model_is_refused(tmp_path, sizes, configs, message):
    with pytest.raises(p2psync.UsageError, match=message):
        passed_on(saved(tmp_path, sizes, configs))


@pytest.mark.parametrize(("sizes", "configs"), TAKEN)
def test_what_only_looks_like_it_is_passed_on(tmp_path, sizes, configs):
    assert passed_on(saved(tmp_path, sizes, configs)) == {*sizes, *configs}
