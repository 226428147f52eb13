"""A version has a checkpoint's names and layouts, and live models take it, whatever Transformers makes of those."""

import copy
import warnings

import peft
import pytest
import torch
from safetensors.torch import save_file

import p2psync
from p2psync.integrations.peft import publish as publish_peft
from p2psync.tensors import device
from p2psync.tensors.writing.batch_writer import BatchWriter
from tests.integrations.models.conftest import saved_tensors
from tests.support.models import nudge
from tests.support.processes import PATIENCE
from tests.support.weights import assert_same, clone
from tests.support.zoo import SETTINGS, loaded_like, logits_of, model_of

pytestmark = pytest.mark.integrations

# Cut, joined in equal parts, joined in unequal ones, permuted, and renamed.
REARRANGED = [
    "Qwen3MoeForCausalLM",
    "HrmTextForCausalLM",
    "LaraMiniForCausalLM",
    "Kimi_K25ForConditionalGeneration",
    "Gemma3ForConditionalGeneration",
]


def without_tied_head(state, saved):
    extra = state.keys() - saved.keys()
    assert all(name.endswith("lm_head.weight") for name in extra) and len(extra) <= 1
    return {name: tensor for name, tensor in state.items() if name in saved}


@pytest.mark.parametrize("architecture", SETTINGS)
def test_all_four_routes_give_the_trainers_logits(pair, tmp_path, architecture):
    trained = model_of(architecture, dtype=torch.bfloat16)
    trained.save_pretrained(tmp_path / "base")
    trained = loaded_like(trained, tmp_path / "base")  # which holds some tensors in fp32, as a real trainer would
    served = loaded_like(trained, tmp_path / "base")
    nudge(served, 9)
    for step, is_folder in enumerate([False, True]):
        expected = logits_of(nudge(trained, step))
        assert not torch.equal(logits_of(served), expected)
        saved, _ = saved_tensors(trained, tmp_path / f"step-{step}")
        state = pair.publish(tmp_path / f"step-{step}" if is_folder else trained)
        assert_same(without_tied_head(state, saved), saved)
        pair.subscriber.apply(served)
        assert torch.equal(logits_of(served), expected)
        assert torch.equal(logits_of(loaded_like(trained, pair.saved(tmp_path / f"out-{step}"))), expected)


@pytest.mark.parametrize("architecture", REARRANGED)
@pytest.mark.parametrize("is_on_device", [False, True])
def test_later_versions_are_written_sparsely_in_place(pair, monkeypatch, architecture, is_on_device):
    if is_on_device:
        monkeypatch.setattr(device, "is_on_device", lambda tensor: True)
    trained = model_of(architecture)
    served = model_of(architecture, seed=1)
    addresses = [tensor.data_ptr() for tensor in served.parameters()]
    pair.publish(trained)
    pair.subscriber.apply(served)
    pair.publish(nudge(trained, 1))

    writes = []
    write = BatchWriter._write
    monkeypatch.setattr(BatchWriter, "_write", lambda self, *given: writes.append(self) or write(self, *given))
    versions = {name: tensor._version for name, tensor in served.named_parameters()}
    pair.subscriber.apply(served)
    assert len(writes) == len(set(writes)), "a second write is a copy of tensors that the changes left wrong"
    assert_same(served.state_dict(), trained.state_dict())
    assert [tensor.data_ptr() for tensor in served.parameters()] == addresses
    assert all(each._version > versions[name] for name, each in served.named_parameters() if each.numel() > 500)


@pytest.mark.parametrize("architecture", REARRANGED)
def test_a_mapping_or_a_stream_under_either_names_is_published_and_applied_alike(pair, tmp_path, architecture):
    trained = model_of(architecture)
    saved, files = saved_tensors(trained, tmp_path)

    def reusing_memory(state):
        for name, tensor in state.items():
            yield name, (lent := tensor.clone())
            lent.zero_()

    for state in (trained.state_dict(), saved):
        for weights in (state, reusing_memory(state)):
            assert_same(without_tied_head(pair.publish(weights, files=files), saved), saved)
        other = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        pair.publish(trained)
        pair.subscriber.apply(other)
        assert_same(other, state)


@pytest.mark.parametrize("architecture", REARRANGED)
def test_a_version_with_the_names_in_memory_still_applies_and_loads(pair, tmp_path, architecture):
    """As release 0.1.0 published a live model."""
    trained = model_of(architecture)
    saved, _ = saved_tensors(trained, tmp_path / "old")
    save_file(clone(trained.state_dict()), tmp_path / "old/model.safetensors")
    assert pair.publish(tmp_path / "old").keys() == trained.state_dict().keys()
    served = model_of(architecture, seed=1)
    pair.subscriber.apply(served)
    assert_same(served.state_dict(), trained.state_dict())
    other = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    pair.subscriber.apply(other)
    assert_same(other, saved)
    loaded = loaded_like(trained, pair.saved(tmp_path / "out"))
    assert torch.equal(logits_of(loaded), logits_of(trained))


def test_a_mapping_with_no_config_keeps_its_names(pair):
    state = model_of("MixtralForCausalLM").state_dict()
    assert_same(pair.publish(state), state)


def test_experts_that_a_checkpoint_holds_transposed_are_turned_back(pair, tmp_path):
    """As the published checkpoints of Qwen3-VL-MoE do."""
    architecture = "Qwen3VLMoeForConditionalGeneration"
    settings = copy.deepcopy(SETTINGS[architecture])
    settings["text_config"]["moe_intermediate_size"] = 48  # so that no matrix is square
    trained = model_of(architecture, **settings)
    served = model_of(architecture, seed=1, **settings)
    saved, _ = saved_tensors(trained, tmp_path)
    turned = {name: each.transpose(1, 2).contiguous() for name, each in saved.items() if ".experts." in name}
    save_file(saved | turned, tmp_path / "model.safetensors")
    pair.publish(tmp_path)
    pair.subscriber.apply(served)
    assert_same(served.state_dict(), trained.state_dict())


def test_a_base_spares_the_download_of_the_experts(nodes):
    model = model_of("Qwen3MoeForCausalLM", moe_intermediate_size=256)
    model.save_pretrained(nodes.folder / "base")
    publisher = nodes.publisher()
    publisher.publish(model)
    for name, base in [("folder", nodes.folder / "base"), ("live", model)]:
        subscriber = nodes.subscriber(publisher.invite, name, listen=[], base=base)
        subscriber.wait(1, PATIENCE)
        assert subscriber.status()["bytes_received"] < sum(each.nbytes for each in model.parameters()) / 10


def test_tensors_that_the_class_ignores_are_passed_over_and_no_others(pair, tmp_path):
    trained = model_of("Qwen3_5ForConditionalGeneration")
    served = model_of("Qwen3_5ForConditionalGeneration", seed=1)
    saved, _ = saved_tensors(trained, tmp_path)
    save_file(saved | {"other.fc.weight": torch.ones(4, 4)}, tmp_path / "model.safetensors")
    pair.publish(tmp_path)
    with pytest.raises(p2psync.MismatchError, match=r"'other\.fc\.weight' is missing"):
        pair.subscriber.apply(served)
    save_file(saved | {"mtp.fc.weight": torch.ones(4, 4)}, tmp_path / "model.safetensors")
    pair.publish(tmp_path)
    pair.subscriber.apply(served)
    assert_same(served.state_dict(), trained.state_dict())


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"num_experts": 8}, r"has the shape \[8, .*not \[12, "),
        ({"moe_intermediate_size": 16}, "has the shape"),
        ({"num_hidden_layers": 3}, r"'model\.layers\.2\..* not expected"),
        ({"num_hidden_layers": 1}, r"'model\.layers\.1\..* missing"),
    ],
)
def test_another_mixture_is_refused_untouched(pair, settings, fault):
    pair.publish(model_of("Qwen3MoeForCausalLM"))
    served = model_of("Qwen3MoeForCausalLM", seed=1, **settings)
    before = clone(served.state_dict())
    with pytest.raises(p2psync.MismatchError, match=fault):
        pair.subscriber.apply(served)
    assert_same(served.state_dict(), before)


def test_a_router_in_bf16_is_held_in_the_fp32_that_transformers_loads_it_in(pair, tmp_path):
    trained = model_of("Ernie4_5_MoeForCausalLM").bfloat16()
    pair.publish(trained)
    served = loaded_like(trained, pair.saved(tmp_path / "out"))
    assert {each.dtype for each in served.parameters()} == {torch.bfloat16, torch.float32}
    pair.publish(nudge(trained, 1))
    pair.subscriber.apply(served)
    assert_same(served.bfloat16().state_dict(), trained.state_dict())


@pytest.mark.parametrize("glob", ["*.mlp.experts.gate_up_proj", "*.block_sparse_moe.experts.*.w[13].weight"])
def test_keep_dtype_matches_either_name(pair, tmp_path, glob):
    model = model_of("MixtralForCausalLM")
    saved, _ = saved_tensors(model, tmp_path)
    for weights in (model, tmp_path):
        with warnings.catch_warnings(action="error"):
            state = pair.publish(weights, "bfloat16", keep_dtype=[glob])
        kept = {name for name, tensor in state.items() if tensor.dtype == torch.float32}
        assert kept == {name for name in saved if ".w1." in name or ".w3." in name}


def test_a_glob_that_matches_nothing_is_warned_of_once(pair):
    model = model_of("MixtralForCausalLM")
    with pytest.warns(UserWarning, match="'router' in keep_dtype .* matches no tensor") as caught:
        pair.publish(model, "bfloat16", keep_dtype=["router", "*.gate.*"])
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        pair.publish(model, "bfloat16", keep_dtype=["router"])


def adapted(seed, architecture="Qwen3MoeForCausalLM", **settings):
    options = {"r": 4, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False} | settings
    base = model_of(architecture)
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, peft.LoraConfig(**options)).eval()
    model.peft_config["default"].base_model_name_or_path = "tiny"
    return model


@pytest.mark.parametrize("architecture", ["Qwen3MoeForCausalLM", "HrmTextForCausalLM"])
def test_merged_weights_have_the_checkpoints_names(pair, tmp_path, architecture):
    model = adapted(1, architecture)
    pair.publish({"reset": torch.zeros(1)})
    pair.subscriber.wait(publish_peft(pair.publisher, model), PATIENCE)
    assert_same(pair.subscriber.state_dict(), saved_tensors(model.merge_and_unload(), tmp_path)[0])


@pytest.mark.filterwarnings("ignore:Could not find a config file")
@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}, {"use_dora": True}])
def test_an_adapter_applies_to_a_peft_model(pair, monkeypatch, settings):
    monkeypatch.setattr(peft.utils.save_and_load, "check_file_exists_on_hf_hub", lambda *_: False)
    trained = adapted(1, **settings)
    served = adapted(2, **settings)
    pair.publish({"reset": torch.zeros(1)})
    for step in range(2):
        pair.subscriber.wait(publish_peft(pair.publisher, nudge(trained, step), merge=False), PATIENCE)
        pair.subscriber.apply(served)
        assert torch.equal(logits_of(served), logits_of(trained))

    pair.publisher.dtype = "bfloat16"  # PEFT holds an adapter in fp32, even on a bf16 base
    pair.subscriber.wait(publish_peft(pair.publisher, trained, merge=False), PATIENCE)
    pair.subscriber.apply(served)
    for name, tensor in served.named_parameters():
        if tensor.requires_grad:
            assert torch.equal(tensor, trained.get_parameter(name).bfloat16().float())


def test_an_adapter_that_would_compute_otherwise_is_refused(pair, monkeypatch):
    monkeypatch.setattr(peft.utils.save_and_load, "check_file_exists_on_hf_hub", lambda *_: False)
    pair.publish({"reset": torch.zeros(1)})
    pair.subscriber.wait(publish_peft(pair.publisher, adapted(1), merge=False), PATIENCE)
    for served, fault in [
        (adapted(2, lora_alpha=32), "lora_alpha=8, and the model's has 32"),
        (adapted(2, target_modules=["q_proj"]), "o_proj.* missing"),
        (adapted(2, target_modules=["q_proj", "o_proj", "v_proj"]), "v_proj.* not expected"),
        (model_of("Qwen3MoeForCausalLM"), "is a PEFT adapter: apply it to a PeftModel"),
    ]:
        with pytest.raises(p2psync.MismatchError, match=fault):
            pair.subscriber.apply(served)

    served = adapted(2)
    pair.subscriber.apply(served)
    served.merge_adapter()  # in place, so its tensors still lie where they did
    with pytest.raises(p2psync.MismatchError, match="unmerge_adapter"):
        pair.subscriber.apply(served)


def test_a_patch_between_folders_applies_to_a_live_model(tmp_path):
    model = model_of("MixtralForCausalLM")
    served = copy.deepcopy(model)
    old, _ = saved_tensors(model, tmp_path / "old")
    new, _ = saved_tensors(nudge(model, 1), tmp_path / "new")
    p2psync.apply(served, p2psync.diff(old, new))
    assert_same(served.state_dict(), model.state_dict())
