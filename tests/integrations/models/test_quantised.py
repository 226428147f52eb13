"""Quantised versions, read back by Transformers and compressed-tensors."""

import copy
import gc
import json
import re
import warnings
import weakref

import peft
import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from safetensors.torch import save_file

import p2psync
from p2psync.integrations.peft import publish as publish_peft
from p2psync.tensors import device
from tests.integrations.models.conftest import Pair, saved_tensors
from tests.support.models import nudge
from tests.support.processes import PATIENCE
from tests.support.weights import assert_same, clone
from tests.support.zoo import SETTINGS, loaded_like, logits_of, model_of

pytestmark = [pytest.mark.integrations, pytest.mark.filterwarnings("ignore:.*its last blocks are partial")]

FORMATS = ["fp8", "fp8-block", "int4"]
MOST_ERROR = {"fp8": 0.04, "fp8-block": 0.04, "int4": 0.15}  # of a layer's norm
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


def dequantised(state, name):
    """A layer's weights, by the formats' definitions alone."""
    if f"{name}_packed" in state:
        values = unpack_from_int32(state[f"{name}_packed"], 4, torch.Size(state[f"{name}_shape"].tolist()))
        scales = state[f"{name}_scale"]
        return values.float() * scales.float().repeat_interleave(values.shape[1] // scales.shape[1], 1)
    values = state[name].float()
    if f"{name}_scale" in state:
        return values * state[f"{name}_scale"]
    scales = state[f"{name}_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return values * scales[: values.shape[0], : values.shape[1]]


def quantised_names(state):
    return {name.removesuffix("_inv").removesuffix("_scale") for name in state if ".weight_scale" in name}


def plain_twin(model, state, folder):
    """The model with the weights that the version stands for, loaded from an ordinary checkpoint."""
    saved, _ = saved_tensors(model, folder)
    saved |= {name: dequantised(state, name).to(saved[name].dtype) for name in quantised_names(state)}
    save_file(saved, folder / "model.safetensors")
    return loaded_like(model, folder)


def settings_of(pair):
    return json.loads(pair.subscriber.files()["config.json"])["quantization_config"]


@pytest.mark.parametrize("quantize", FORMATS)
@pytest.mark.parametrize(
    "architecture",
    [
        "Qwen3ForCausalLM",
        "Qwen3MoeForCausalLM",
        "MixtralForCausalLM",
        "DeepseekV3ForCausalLM",
        "LlavaForConditionalGeneration",
    ],
)
def test_transformers_loads_it_and_apply_keeps_that_model_current(pair, tmp_path, architecture, quantize):
    trained = model_of(architecture)
    before = clone(trained.state_dict())
    state = pair.publish(trained, "bfloat16", quantize)
    assert_same(trained.state_dict(), before)
    trained.save_pretrained(tmp_path / "fp32")
    trained = type(trained).from_pretrained(tmp_path / "fp32", dtype=torch.bfloat16)
    saved, _ = saved_tensors(trained, tmp_path / "bf16")
    chosen = quantised_names(state)
    is_linear = [name for name in saved if "_proj" in name or ".experts." in name]
    assert chosen == {
        name for name in is_linear if name.endswith(".weight") and "vision" not in name and "multi" not in name
    }
    for name, tensor in saved.items():
        if name in chosen:
            assert 0 < (dequantised(state, name) - tensor).norm() < MOST_ERROR[quantize] * tensor.norm()
        else:
            assert_same({name: state[name]}, {name: tensor})

    loaded, report = type(trained).from_pretrained(pair.saved(tmp_path / "out"), output_loading_info=True)
    assert not any(report.values())
    plain = type(trained).from_pretrained(tmp_path / "bf16")
    for step in range(3):
        twin = plain_twin(trained, state, tmp_path / f"twin-{step}")
        pair.subscriber.apply(plain)
        assert_same(plain.state_dict(), twin.state_dict())
        fresh = loaded_like(trained, pair.saved(tmp_path / f"out-{step}"))
        if step != 1:  # compressed-tensors holds other tensors after its first forward pass
            assert torch.equal(logits_of(loaded), logits_of(fresh))
        if quantize != "fp8":  # for which it also quantises the activations
            assert torch.equal(logits_of(fresh), logits_of(twin))
        state = pair.publish(nudge(trained, step), "bfloat16", quantize)
        pair.subscriber.apply(loaded)


@pytest.mark.parametrize("architecture", [name for name in SETTINGS if name != "GPT2LMHeadModel"])
def test_every_architecture_loads_in_transformers_unless_publish_warns(pair, tmp_path, architecture):
    model = model_of(architecture, dtype=torch.bfloat16)
    for quantize in FORMATS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pair.publish(model, "bfloat16", quantize)
        if quantize != "fp8" and any("may fail" in str(each.message) for each in caught):
            continue
        plain = copy.deepcopy(model)
        pair.subscriber.apply(plain)
        loaded, report = type(model).from_pretrained(pair.saved(tmp_path / quantize), output_loading_info=True)
        assert not any(report.values())
        assert (logits_of(loaded) - logits_of(plain)).norm() < 0.3 * logits_of(plain).norm()
        if quantize == "fp8":  # for which it also quantises the activations, so the weights are compared too
            held = dict(loaded.named_parameters())
            for name, weight in plain.named_parameters():
                assert torch.equal(held[name].to(weight.dtype), weight), name


def test_a_config_that_is_not_the_weights_is_noticed(pair, tmp_path):
    model = model_of("MixtralForCausalLM")
    _, files = saved_tensors(model_of("LlamaForCausalLM"), tmp_path)
    with pytest.warns(UserWarning, match=r"mlp\.down_proj.*which these weights lack"):
        pair.publish(model.state_dict(), "bfloat16", "fp8", files=files)
    with pytest.raises(p2psync.UsageError, match="has a quantization_config, and these weights are not quantised"):
        pair.publish(model, "bfloat16", None, files=pair.subscriber.files())


def test_what_transformers_would_not_load_is_said(pair):
    with pytest.warns(UserWarning, match=r"layers\.0\.mlp\.experts.*may fail.*use quantize='fp8'"):
        pair.publish(model_of("MixtralForCausalLM"), "bfloat16", "int4", keep_dtype=["*.0.*.experts.2.w2.weight"])
    patterns = [name.removeprefix("re:") for name in settings_of(pair)["ignore"] if name.startswith("re:")]
    asked_by_vllm = [f"model.layers.{layer}.block_sparse_moe.experts.0.gate_proj" for layer in (0, 1)]
    assert [any(re.match(pattern, name) for pattern in patterns) for name in asked_by_vllm] == [True, False]
    experts = [each for name, each in pair.subscriber.state_dict().items() if re.search(r"\.0\.\w+\.experts.*w2", name)]
    assert [each.dtype for each in experts] == [torch.float32] * 4
    config = transformers.Llama4TextConfig(**SETTINGS["MixtralForCausalLM"], head_dim=16, intermediate_size_mlp=128)
    with pytest.raises(p2psync.UsageError, match="use quantize='fp8-block'"):
        pair.publish(transformers.Llama4ForCausalLM(config), "bfloat16", "int4")


def test_a_part_of_a_multimodal_model_keeps_the_names_that_it_was_loaded_from(pair, tmp_path):
    model_of("Qwen3_5ForConditionalGeneration").save_pretrained(tmp_path / "whole")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "text")
    assert_same(pair.publish(model, "bfloat16", "fp8"), pair.publish(tmp_path / "text", "bfloat16", "fp8"))


def test_a_model_of_the_users_own_class_is_not_kept_alive(pair):
    class Own(transformers.LlamaForCausalLM):
        pass

    model = Own(model_of("LlamaForCausalLM").config)
    pair.publish(model, "bfloat16", "fp8")
    reference = weakref.ref(model)
    del model
    pair.publish(model_of("LlamaForCausalLM"), "bfloat16", "fp8")
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("quantize", FORMATS)
@pytest.mark.parametrize("architecture", ["Qwen3MoeForCausalLM", "LaraMiniForCausalLM"])
def test_every_source_gives_the_same_bits(pair, tmp_path, monkeypatch, architecture, quantize):
    model = model_of(architecture, hidden_size=192, intermediate_size=320)
    saved, files = saved_tensors(model, tmp_path / "saved")
    expected = pair.publish(model, "bfloat16", quantize)
    settings = settings_of(pair)
    model.save_pretrained(tmp_path / "in-memory", save_original_format=False)
    strided = {name: each.T.contiguous().T if each.ndim == 2 else each for name, each in saved.items()}  # no kernel
    for weights in (tmp_path / "saved", tmp_path / "in-memory", model.state_dict(), iter(saved.items()), strided):
        assert_same(pair.publish(weights, "bfloat16", quantize, files=files), expected)
        assert settings_of(pair) == settings
    monkeypatch.setattr(device, "is_on_device", lambda tensor: True)
    monkeypatch.setattr(device, "SLAB_BYTES", 1 << 16)
    assert_same(pair.publish(model, "bfloat16", quantize), expected)


@pytest.mark.parametrize("quantize", FORMATS)
def test_a_merged_adapter_is_quantised_and_one_alone_is_refused(pair, quantize):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, base_model_name_or_path="tiny")
    model = peft.get_peft_model(model_of("Qwen3MoeForCausalLM"), config)
    pair.publish(model_of("LlamaForCausalLM"), "bfloat16", quantize)
    pair.subscriber.wait(publish_peft(pair.publisher, model), PATIENCE)
    merged = pair.subscriber.state_dict()
    assert_same(merged, pair.publish(model.merge_and_unload(), "bfloat16", quantize))
    with pytest.raises(p2psync.UsageError, match="adapter alone cannot be quantised"):
        pair.publish(
            {"base_model.lora_A.weight": torch.ones(4, 4)}, None, quantize, files={"adapter_config.json": b"{}"}
        )


@pytest.mark.parametrize(("width", "group"), [(256, 128), (576, 64), (160, 32)])
def test_int4_takes_the_widest_group_that_fits(pair, width, group):
    state = pair.publish(model_of("LlamaForCausalLM", hidden_size=width), "bfloat16", "int4")
    assert settings_of(pair)["config_groups"]["group_0"]["weights"]["group_size"] == group
    assert state[f"{Q_PROJ}_scale"].shape == (width, width // group)


@pytest.mark.parametrize("quantize", FORMATS)
def test_an_unfit_shape_is_left_whole_and_listed(pair, tmp_path, quantize):
    model = model_of("LlamaForCausalLM", dtype=torch.bfloat16, intermediate_size=72)
    with pytest.warns(UserWarning, match=r"leaves 'model\.layers\.0\.mlp\..* whole, as it is"):
        state = pair.publish(model, None, quantize)
    assert state["model.layers.0.mlp.down_proj.weight"].dtype == torch.bfloat16
    settings = settings_of(pair)
    assert "model.layers.0.mlp.down_proj" in (settings.get("ignore") or settings["modules_to_not_convert"])
    _, report = type(model).from_pretrained(pair.saved(tmp_path / "out"), output_loading_info=True)
    assert not any(report.values())


def test_keep_dtype_spares_a_layer_with_those_that_engines_join_it_to(pair):
    model = model_of("MixtralForCausalLM", dtype=torch.bfloat16)
    state = pair.publish(model, None, "fp8", keep_dtype=["*.0.self_attn.k_proj.*", "*.1.*.experts.2.w2.weight"])
    chosen = quantised_names(state)
    assert {name for name in chosen if "self_attn" in name and "layers.0" in name} == {Q_PROJ.replace("q_", "o_")}
    assert {name.split(".")[2] for name in chosen if "experts" in name} == {"0"}


def test_experts_that_are_stored_as_one_tensor_are_left_whole(nodes):
    pair = Pair(nodes)  # a publisher gives each warning once
    model = model_of("GptOssForCausalLM", dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="experts.* whole, as its checkpoints do not hold it as linear layers"):
        state = pair.publish(model, None, "fp8")
    assert all("self_attn" in name for name in quantised_names(state))
    assert "model.layers.0.mlp.experts" in settings_of(pair)["ignore"]


def test_block_scales_are_those_that_vllm_would_pick_for_the_result(pair):
    state = pair.publish(model_of("LlamaForCausalLM", hidden_size=256, intermediate_size=1024), "bfloat16", "fp8-block")
    for name in quantised_names(state):
        blocks = dequantised(state, name).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        largest = blocks.abs().amax((1, 3)).clamp(min=1e-4)
        assert torch.equal(state[f"{name}_scale_inv"], (largest / 448).log2().ceil().exp2())


def test_partial_blocks_that_transformers_would_misplace_are_read_right(pair, tmp_path):
    model = model_of("LlamaForCausalLM", dtype=torch.bfloat16, hidden_size=224)  # two blocks, and not of 112
    model.get_parameter(Q_PROJ).data[:128, :128] *= 16
    with pytest.warns(UserWarning, match="its last blocks are partial"):
        state = pair.publish(model, None, "fp8-block")
    loaded = type(model).from_pretrained(pair.saved(tmp_path / "out"))
    assert torch.equal(loaded.get_parameter(Q_PROJ).float(), dequantised(state, Q_PROJ))


@pytest.mark.parametrize("quantize", FORMATS)
def test_zeros_stay_zeros_and_a_block_that_is_not_finite_becomes_nan(pair, quantize):
    model = model_of("LlamaForCausalLM", dtype=torch.bfloat16, hidden_size=384)
    weight = model.get_parameter(Q_PROJ).data
    weight[:128] = 0
    weight[130, 5] = torch.nan
    weight[300, 200] = -torch.inf
    with pytest.warns(RuntimeWarning, match=r"new NaN .*q_proj\.weight_scale"):
        read = dequantised(pair.publish(model, None, quantize), Q_PROJ)
    is_nan = torch.zeros(384, 384, dtype=torch.bool)
    rows, columns = {"fp8": (1, 384), "fp8-block": (128, 128), "int4": (1, 128)}[quantize]
    for row, column in [(130, 5), (300, 200)]:
        is_nan[row - row % rows :, column - column % columns :][:rows, :columns] = True
    assert torch.equal(read.isnan(), is_nan) and not read[:128].any() and not read.isinf().any()


def test_what_cannot_be_quantised_is_refused_with_the_cure(pair, tmp_path):
    pair.publish(model_of("LlamaForCausalLM"), "bfloat16", "fp8-block")
    folder = pair.saved(tmp_path / "out")
    version = pair.publisher.version
    for weights, fault in [
        ({"a.weight": torch.ones(32, 32)}, "config.json"),
        (folder, "quantised already"),
        (model_of("GPT2LMHeadModel"), "no torch.nn.Linear"),
        (model_of("LlamaForCausalLM", hidden_size=40, intermediate_size=40), "multiples of 16"),
    ]:
        with pytest.raises(p2psync.UsageError, match=fault):
            pair.publish(weights, None, "fp8")
    with pytest.raises(p2psync.UsageError, match="quantize must be one of fp8, fp8-block, int4"):
        pair.publisher.quantize = "int8"
    assert pair.publisher.version == version
