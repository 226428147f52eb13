"""Which versions SGLang may be given, and what the loader does beyond writing them."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from p2psync.errors import EngineError
from p2psync.integrations.serving.engine import RestartNeeded
from p2psync.integrations.sglang import loader
from p2psync.integrations.sglang.version_checks import SglangVersion
from p2psync.tensors.huggingface.saved_names import saved_tensors
from tests.integrations.sglang.stand_in import TinyModel
from tests.integrations.sglang.test_without_sglang import (
    CONFIG,
    lend,  # noqa: F401
    publisher,  # noqa: F401
    shared,  # noqa: F401
)
from tests.support.models import tiny_model

# ruff: noqa: F811
pytestmark = pytest.mark.integrations

FILES = CONFIG | {"tokenizer.json": b"{}", "generation_config.json": b'{"eos_token_id": 2}'}


@pytest.mark.parametrize(
    ("tensor", "files", "cause"),
    [
        (torch.ones(2, 3).bfloat16(), {}, "tensor 'w'"),
        (torch.ones(2, 2).half(), {}, "tensor 'w'"),
        (None, {"config.json": b'{"vocab_size": 51}'}, "'vocab_size'"),
        (None, {"generation_config.json": b'{"eos_token_id": [2, 3]}'}, "'eos_token_id'"),
        (None, {"tokenizer.json": b'{"added_tokens": []}'}, "tokenizer.json"),
        (None, {"chat_template.jinja": b"{{ messages }}"}, "chat_template.jinja"),
    ],
)
def test_what_sglang_reads_only_as_it_starts_needs_a_restart(lend, tensor, files, cause):
    first = torch.zeros(2, 2).bfloat16()
    with lend({"w": first}, FILES) as lease:
        model = SglangVersion(lease)
    with lend({"w": first + 1}, FILES | {"config.json": b'{"vocab_size": 50, "use_cache": false}'}) as lease:
        model.check_takes(lease)
    later = {"w": first if tensor is None else tensor}
    with lend(later, FILES | files) as lease, pytest.raises(RestartNeeded, match=cause):
        model.check_takes(lease)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_version_that_lacks_any_tensor_is_refused(lend, tmp_path, is_tied):
    settings = {"num_experts": 3, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "tie_word_embeddings": is_tied}
    live = tiny_model(kind="qwen3_moe", dtype=torch.bfloat16, **settings)
    live.save_pretrained(tmp_path)
    files = {"config.json": (tmp_path / "config.json").read_bytes()}
    for state in (load_file(tmp_path / "model.safetensors"), live.state_dict()):
        with lend(state, files) as lease:
            assert SglangVersion(lease).dtype == "bfloat16"
        for lost in ("0.self_attn.k_proj", "model.norm", "1.mlp.experts."):
            rest = {name: each for name, each in state.items() if lost not in name}
            with lend(rest, files) as lease, pytest.raises(EngineError, match=r"lacks [\d,]+ of the weights"):
                SglangVersion(lease)


def test_only_what_transformers_keeps_in_fp32_may_be_rounded(lend, shared):
    config = tiny_model(kind="deepseek_v3", first_k_dense_replace=0, n_routed_experts=8, moe_intermediate_size=8)
    files = {"config.json": json.dumps(config.config.to_dict() | {"architectures": ["DeepseekV3ForCausalLM"]}).encode()}
    bias = "model.layers.0.mlp.gate.e_score_correction_bias"
    state = {name: each.bfloat16() for name, each in saved_tensors(config).items()} | {bias: torch.rand(8)}
    held = {name: torch.zeros_like(each, dtype=torch.bfloat16) for name, each in state.items()}
    engine = SimpleNamespace(
        named_parameters=held.items, load_weights=lambda pairs: [held[name].copy_(each) for name, each in pairs]
    )

    def load(state):
        with lend(state, files) as lease, shared.offering(lease, SglangVersion(lease).roundable) as loan:
            loader.load(engine, [])
            return loan.results(1, list[str])[0]

    assert load(state) == [bias]
    assert torch.equal(held[bias], state[bias].bfloat16())
    with pytest.raises(EngineError, match=r"'model\.norm\.weight' is F32"):
        load(state | {"model.norm.weight": torch.rand(32)})


def test_an_fp32_matrix_elsewhere_excuses_no_rounding(lend, shared):
    model = TinyModel()
    model.router = torch.nn.Linear(32, 4, bias=False)
    state = model.state_dict() | {"mlp.gate_proj.weight": torch.rand(32, 32)}
    with lend(state) as lease, shared.offering(lease, {}) as loan:
        loader.load(model, [])
        with pytest.raises(EngineError, match=r"gate_proj\.weight' is F32"):
            loan.results(1, list[str])


def test_no_mark_lands_in_a_scale(lend, shared):
    model = TinyModel()
    model.packed = torch.nn.ParameterDict({"weight": torch.nn.Parameter(torch.ones(2, 2, dtype=torch.int8), False)})
    made_by_the_engine = [torch.nn.Parameter(torch.ones(2, 2)) for _ in range(2)]
    model.mlp.up_proj.weight_scale_inv, model.packed["scale"] = made_by_the_engine
    with lend(TinyModel()) as lease, shared.offering(lease, {}) as loan:
        loader.load(model, [])
        loan.results(1, list[str])
    assert all(torch.equal(scale, torch.ones(2, 2)) for scale in made_by_the_engine)


def test_of_quantised_versions_only_block_fp8_is_taken(lend):
    state = {"w.weight": torch.ones(256, 256).to(torch.float8_e4m3fn), "w.weight_scale_inv": torch.ones(2, 2)}
    state["norm.weight"] = torch.ones(2).bfloat16()

    def files(**settings):
        return {"config.json": json.dumps({"quantization_config": settings}).encode()}

    with lend(state, files(quant_method="fp8", weight_block_size=[128, 128])) as lease:
        assert SglangVersion(lease).dtype == "bfloat16"
    for method in ("fp8", "compressed-tensors"):
        with lend(state, files(quant_method=method)) as lease, pytest.raises(EngineError, match="quantize='fp8-block'"):
            SglangVersion(lease)


def test_fp8_that_sglang_has_repacked_is_refused(lend, shared):
    model = TinyModel()
    model.mlp.up_proj.weight_scale_inv = torch.nn.Parameter(torch.ones(2, 2))
    model.mlp.up_proj.weight_scale_inv.format_ue8m0 = True
    with lend(TinyModel()) as lease, shared.offering(lease, {}) as loan:
        loader.load(model, [])
        with pytest.raises(EngineError, match="SGLANG_ENABLE_JIT_DEEPGEMM=0"):
            loan.results(1, list[str])


def test_an_fp8_layer_that_the_version_lacks_is_noticed(lend, shared):
    model = TinyModel()
    model.extra = torch.nn.Parameter(torch.ones(4, 4).to(torch.float8_e4m3fn), requires_grad=False)
    with lend(TinyModel()) as lease, shared.offering(lease, {}) as loan:
        loader.load(model, [])
        with pytest.raises(EngineError, match="no tensor for the model's 'extra'"):
            loan.results(1, list[str])


def test_a_load_drops_what_the_old_weights_made_of_images(lend, shared, monkeypatch):
    cache = {"image": torch.ones(1)}
    monkeypatch.setitem(sys.modules, loader.MEDIA_MODULE, SimpleNamespace(embedding_cache=cache))
    with lend(TinyModel()) as lease, shared.offering(lease, {}):
        loader.load(TinyModel(), [])
    assert not cache
