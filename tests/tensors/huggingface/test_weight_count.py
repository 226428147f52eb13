"""Counting a checkpoint's weights against its config, for `--watch` and for SGLang."""

import json

import pytest
import transformers

from p2psync.cli.watch.missing_weights import what_the_config_misses
from p2psync.tensors.huggingface.config_files import config_files
from p2psync.tensors.huggingface.weight_count import count_weights
from p2psync.tensors.views import table_of
from tests.support.models import tiny_model

pytestmark = pytest.mark.integrations


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_gpt2_is_whole_though_the_pattern_for_its_masks_matches_a_bias(prefix):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2))
    state = model.transformer.state_dict(prefix=prefix)
    state[f"{prefix}h.0.attn.bias"] = state[f"{prefix}wte.weight"].clone()
    config = config_files(model)["config.json"]
    assert count_weights(table_of(state), config) == (model.num_parameters(), model.num_parameters())
    del state[f"{prefix}h.1.attn.c_attn.bias"]
    assert count_weights(table_of(state), config).missing == 48


def test_a_tied_head_that_is_saved_too_hides_no_missing_tensor():
    model = tiny_model(tie_word_embeddings=True)
    state = model.state_dict()
    assert what_the_config_misses(table_of(state), config_files(model)) is None
    del state["model.layers.1.mlp.up_proj.weight"]
    assert "its config needs" in what_the_config_misses(table_of(state), config_files(model))


def test_packed_weights_are_not_counted_when_only_a_sub_config_says_so():
    model = tiny_model()
    config = json.loads(config_files(model)["config.json"])
    config["text_config"] = {"quantization_config": {"quant_method": "compressed-tensors"}}
    assert count_weights(table_of(model.state_dict()), json.dumps(config).encode()) is None
