"""PEFT models through real nodes, checked against PEFT's own merge and loader."""

import copy
import json
import os
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import p2psync
from p2psync.integrations.peft import merging, publish
from p2psync.integrations.trl import PublishCallback
from tests.support.models import nudge, save_tiny, tiny_model
from tests.support.processes import LOOPBACK, eventually
from tests.support.training import ROOT, copy_of, differing, plain_trainer, snippets_of

pytestmark = [pytest.mark.integrations, pytest.mark.filterwarnings("ignore::UserWarning")]

TOKENS = torch.tensor([[1, 40, 41, 42, 43]])
LORA = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}


class Swarm:
    """A publisher, and `join --out`."""

    def __init__(self, nodes):
        self.publisher = nodes.publisher()
        self.out = nodes.folder / "weights"
        self.base = save_tiny(nodes.folder / "base")
        nodes.start("join", "trainer/invite", "--home", "joined", "--listen", LOOPBACK, "--out", self.out)

    def folder(self):
        current = self.out / "current"
        eventually(lambda: current.resolve().name == f"version-{self.publisher.version}")
        return current.resolve()

    def merged(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder())

    def loaded_base(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.base)


@pytest.fixture(scope="module")
def shared(module_nodes):
    return Swarm(module_nodes)


@pytest.fixture
def swarm(shared):
    shared.publisher.dtype = None
    return shared


def trained(base, config=None, **options):
    return nudge(peft.get_peft_model(base, config or peft.LoraConfig(**LORA | options)), 1).eval()


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules="all-linear"),
        peft.LoraConfig(**LORA, use_dora=True),
        peft.LoraConfig(**LORA, modules_to_save=["lm_head", "norm"]),
        peft.LoraConfig(**LORA, trainable_token_indices=[40, 41]),
        peft.LoraConfig(target_modules=["embed_tokens"]),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
    ids=["lora", "dora", "modules_to_save", "tokens", "embeddings", "ia3"],
)
def test_merged_weights_are_pefts_own_and_the_trainer_keeps_its_bits(swarm, config):
    model = trained(tiny_model(dtype=torch.bfloat16), config)
    before = copy_of(model)
    logits = model(TOKENS).logits
    publish(swarm.publisher, model)
    assert not differing(copy_of(model), before) and torch.equal(model(TOKENS).logits, logits)
    arrived = load_file(swarm.folder() / "model.safetensors")
    assert not differing(arrived, copy_of(copy.deepcopy(model).merge_and_unload()))
    assert differing(arrived, copy_of(tiny_model(dtype=torch.bfloat16)))


@pytest.mark.parametrize("options", [{}, {"target_modules": ["lm_head"]}, {"modules_to_save": ["embed_tokens"]}])
def test_tied_embeddings_travel_once_unless_the_adapter_parts_them(swarm, options):
    model = trained(tiny_model(tie_word_embeddings=True), **options)
    publish(swarm.publisher, model)
    assert ("lm_head.weight" in load_file(swarm.folder() / "model.safetensors")) == bool(options)
    assert swarm.merged().config.tie_word_embeddings != bool(options) and model.config.tie_word_embeddings
    torch.testing.assert_close(swarm.merged()(TOKENS).logits, model(TOKENS).logits)


def test_parameters_are_cast_and_buffers_are_not(swarm):
    base = tiny_model()
    swarm.publisher.dtype = "bfloat16"
    base.register_buffer("router_bias", torch.rand(5))
    publish(swarm.publisher, trained(base))
    arrived = load_file(swarm.folder() / "model.safetensors")
    assert torch.equal(arrived.pop("router_bias"), base.router_bias)
    assert {tensor.dtype for tensor in arrived.values()} == {torch.bfloat16}


def test_only_a_few_merged_tensors_exist_at_once(swarm, monkeypatch):
    copies = []
    counts = []
    whole_copy = merging.whole_copy

    def counting(tensor):
        copies.append(weakref.ref(made := whole_copy(tensor)))
        counts.append(sum(reference() is not None for reference in copies))
        return made

    monkeypatch.setattr(merging, "whole_copy", counting)
    publish(swarm.publisher, trained(tiny_model(num_hidden_layers=4), target_modules="all-linear"))
    assert len(copies) == 3 * 7 * 4 and max(counts) <= 6  # a layer has its weight, A and B


def test_the_snippets(swarm, monkeypatch):
    monkeypatch.chdir(swarm.out.parent)
    model = trained(swarm.loaded_base(), modules_to_save=["norm"])
    publishing, loading = snippets_of("peft.md")
    exec(publishing, {"publisher": swarm.publisher, "model": model})
    assert sorted(os.listdir(swarm.folder())) == ["adapter_config.json", "adapter_model.safetensors"]
    exec(loading, names := {"base": swarm.loaded_base()})
    assert torch.equal(names["model"](TOKENS).logits, model(TOKENS).logits)
    assert not torch.equal(swarm.loaded_base()(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("merge", [None, False])
def test_a_trainer_with_the_callback(swarm, tmp_path, merge):
    model = peft.get_peft_model(swarm.loaded_base(), peft.LoraConfig(**LORA))
    plain_trainer(tmp_path, [PublishCallback(swarm.publisher, merge=merge)], model).train()
    assert transformers.AutoTokenizer.from_pretrained(swarm.folder()).chat_template
    if merge is None:
        assert not differing(swarm.merged().state_dict(), copy_of(model.merge_and_unload(), torch.bfloat16))
    else:
        arrived = peft.get_peft_model_state_dict(peft.AutoPeftModelForCausalLM.from_pretrained(swarm.folder()))
        expected = peft.get_peft_model_state_dict(model)
        assert not differing(arrived, {name: tensor.bfloat16().float() for name, tensor in expected.items()})
        assert all(tensor.any() for tensor in arrived.values())


@pytest.mark.parametrize("merge", [True, False])
def test_an_adapter_that_transformers_added(swarm, merge):
    model = swarm.loaded_base()
    model.add_adapter(peft.LoraConfig(**LORA))
    publish(swarm.publisher, nudge(model, 1), merge=merge)
    arrived = swarm.merged() if merge else peft.PeftModel.from_pretrained(swarm.loaded_base(), swarm.folder())
    torch.testing.assert_close(arrived(TOKENS).logits, model(TOKENS).logits)


def with_packed_weights(base):
    model = trained(base)
    layer = base.model.layers[0].self_attn.q_proj.base_layer
    layer.weight = torch.nn.Parameter(torch.zeros(512, 1, dtype=torch.uint8), requires_grad=False)  # as in 4 bits
    return model


def with_a_quantised_config(base):
    model = trained(base)
    base.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    return model


def with_a_learnt_prompt(base):
    return trained(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.parametrize(
    ("build", "why"),
    [(with_packed_weights, "quantised"), (with_a_quantised_config, "quantised"), (with_a_learnt_prompt, "PROMPT")],
)
def test_what_cannot_be_merged_goes_as_an_adapter(swarm, build, why):
    model = build(swarm.loaded_base())
    version = swarm.publisher.version
    with pytest.raises(p2psync.Error, match=f"{why}.*merge=False"):
        publish(swarm.publisher, model, merge=True)
    assert publish(swarm.publisher, model) == version + 1
    config = json.loads((swarm.folder() / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(swarm.base)
    arrived = peft.PeftModel.from_pretrained(swarm.loaded_base(), swarm.folder())
    assert not differing(peft.get_peft_model_state_dict(arrived), peft.get_peft_model_state_dict(model))


def test_bad_input(swarm):
    with pytest.raises(p2psync.Error, match="has no PEFT adapter"):
        publish(swarm.publisher, tiny_model())
    with pytest.raises(p2psync.Error, match="must name its base"):
        publish(swarm.publisher, trained(tiny_model()), merge=False)


ON_TWO_RANKS = """
import sys, peft, pytest, torch, torch.distributed as dist, p2psync
from torch.distributed.fsdp import fully_shard
from p2psync.integrations.peft import publish
from p2psync.integrations.trl import WeightTransfer
from tests.support.models import nudge, tiny_model
from tests.support.training import copy_of, differing

def build():
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"])
    model = nudge(peft.get_peft_model(tiny_model(), config), 1)
    model.peft_config["default"].base_model_name_or_path = "."
    return model

dist.init_process_group("gloo")
model, mesh = build(), dist.init_device_mesh("cpu", (2,))
for module in [*model.get_base_model().model.layers, model]:
    fully_shard(module, mesh=mesh)
expected = {True: copy_of(build().merge_and_unload()), False: peft.get_peft_model_state_dict(build())}
with p2psync.Publisher("trainer", listen="127.0.0.1:0", linger=0) as publisher:
    for merge in expected:
        publisher.wait(publish(publisher, model, merge=merge), nodes=0, timeout=90)
        if dist.get_rank() == 0:
            with p2psync.Subscriber(publisher.invite, "trainer") as subscriber:
                print(merge, differing(subscriber.state_dict(), expected[merge]), flush=True)
    with pytest.raises(p2psync.Error, match="distributed=False"):
        WeightTransfer(publisher)
dist.destroy_process_group()
"""


def test_a_model_that_fsdp2_has_sharded(nodes):
    (nodes.folder / "ranks.py").write_text(ON_TWO_RANKS)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    environment = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    out, _ = nodes.run("ranks.py", program=torchrun, env=os.environ | environment)
    assert out.splitlines() == ["True []", "False []"]
