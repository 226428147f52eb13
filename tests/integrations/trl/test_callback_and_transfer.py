"""The callback in real trainers, and the weight transfer in TRL's own sync code."""

import json
import os
import signal
from collections import defaultdict

import peft
import pytest
import torch
import transformers
import trl
from accelerate import Accelerator
from packaging.version import Version
from safetensors.torch import load_file

import p2psync
from p2psync.integrations.trl import PublishCallback, WeightTransfer
from p2psync.integrations.trl import callback as callback_module
from tests.support.models import nudge, tiny_model, tiny_tokenizer
from tests.support.processes import LOOPBACK, PATIENCE
from tests.support.training import ROOT, copy_of, differing, grpo_parts, plain_trainer, snippets_of
from tests.support.zoo import model_of

pytestmark = pytest.mark.integrations


class Swarm:
    """A publisher that notes the step of each version, and one node that follows it."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.publisher = nodes.publisher()
        self.steps = []
        self.subscriber = nodes.subscriber(self.publisher.invite)
        publish = self.publisher.publish

        def noting(weights, step=None):
            self.steps.append(step)
            return publish(weights, step)

        self.publisher.publish = noting
        self.publisher.wait(publish({"w": torch.ones(1)}), 1, PATIENCE)

    def state(self):
        self.subscriber.wait(self.publisher.version, PATIENCE)
        return self.subscriber.state_dict()

    def checkpoint(self, out):
        options = "--home", out / "home", "--listen", LOOPBACK, "--until", self.publisher.version
        self.nodes.run("join", self.nodes.folder / "trainer" / "invite", "--out", out, *options)
        return out / "current"


@pytest.fixture(scope="module")
def shared(module_nodes):
    return Swarm(module_nodes)


@pytest.fixture
def swarm(shared):
    shared.publisher.dtype = None
    shared.publisher.files = {}
    shared.steps.clear()
    return shared


class AfterEachStep(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_train_begin(self, args, state, control, **_):
        self.action(state.global_step)

    on_step_end = on_train_begin


def test_auto_adds_steps_up_while_the_swarm_is_behind(swarm, tmp_path, monkeypatch):
    monkeypatch.setattr(callback_module, "MOST_STEPS_IN_A_PATCH", 4)
    node = swarm.subscriber.status()["pid"]

    def stall(step):
        if step == 6:
            os.kill(node, signal.SIGCONT)
        if step == 0 or step >= 6:
            swarm.publisher.wait(nodes=1, timeout=PATIENCE)
        if step == 0:
            os.kill(node, signal.SIGSTOP)

    trainer = plain_trainer(tmp_path, [PublishCallback(swarm.publisher, "auto"), AfterEachStep(stall)], max_steps=9)
    try:
        trainer.train()
    finally:
        os.kill(node, signal.SIGCONT)
    assert swarm.steps == [0, 1, 5, 7, 8, 9]
    assert [logs["p2psync/lag_max"] for logs in trainer.state.log_history[:9]] == [0, 1, 1, 1, 1, 2, 0, 0, 0]
    assert not differing(swarm.state(), copy_of(trainer.model, torch.bfloat16))


def test_grpo_publishes_each_step_in_bf16(swarm, tmp_path):
    parts = grpo_parts(tmp_path, max_steps=3)
    seen = []
    look = AfterEachStep(lambda step: seen.append((swarm.state(), copy_of(parts["model"], torch.bfloat16))))
    trl.GRPOTrainer(**parts, callbacks=[PublishCallback(swarm.publisher), look]).train()
    assert swarm.steps == [0, 1, 2, 3]
    assert not any(differing(arrived, trained) for arrived, trained in seen)
    assert differing(seen[0][0], seen[-1][0])


def test_metrics_reach_the_history_and_the_reporters(swarm, tmp_path, monkeypatch):
    reported = []
    patches = []

    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            reported.append(dict(logs))

    def settle(step):
        swarm.publisher.wait(nodes=1, timeout=PATIENCE)
        patches.append(swarm.publisher.status()["patch"])

    monkeypatch.setitem(transformers.integrations.INTEGRATION_TO_CALLBACK, "tensorboard", Reporter)
    callbacks = [PublishCallback(swarm.publisher), AfterEachStep(settle)]
    trainer = plain_trainer(tmp_path, callbacks, report_to="tensorboard")
    trainer.train()
    for logs in (reported, trainer.state.log_history):
        for name in ("version", "patch_bytes", "changed"):
            assert [each[f"p2psync/{name}"] for each in logs[:3]] == [patch[name] for patch in patches[:3]]
        assert all("loss" in each and each["p2psync/nodes"] == 1 and "p2psync/lag_mean" in each for each in logs[:3])


def test_every_few_steps_and_the_last_and_then_a_resume(swarm, tmp_path):
    settings = {"max_steps": 5, "save_strategy": "steps", "save_steps": 3}
    plain_trainer(tmp_path, [PublishCallback(swarm.publisher, every=2)], **settings).train()
    assert swarm.steps == [0, 2, 4, 5]

    checkpoint = tmp_path / "output" / "checkpoint-3"
    last = swarm.state()
    seen = []
    callbacks = [PublishCallback(swarm.publisher, every=2), AfterEachStep(lambda step: seen.append(swarm.state()))]
    plain_trainer(tmp_path, callbacks, tiny_model(seed=1), **settings).train(resume_from_checkpoint=str(checkpoint))
    assert swarm.steps[4:] == [3, 4, 5]
    saved = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    assert not differing(seen[0], copy_of(saved, torch.bfloat16))
    assert not differing(swarm.state(), last)


def test_the_best_model_is_the_last_version(swarm, tmp_path):
    each_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = plain_trainer(tmp_path, [PublishCallback(swarm.publisher)], **each_step, **best)
    trainer.train()
    assert trainer.state.best_global_step == 1
    assert not differing(swarm.state(), copy_of(trainer.model, torch.bfloat16))


@pytest.mark.filterwarnings("ignore:Most fp32 weights changed")
@pytest.mark.parametrize(
    ("publishers", "options", "expected"),
    [
        ("float16", {}, torch.float16),
        (None, {"dtype": "fp16"}, torch.float16),
        ("bf16", {"dtype": None}, torch.float32),
    ],
)
def test_another_dtype(swarm, tmp_path, publishers, options, expected):
    swarm.publisher.dtype = publishers
    trainer = plain_trainer(tmp_path, [PublishCallback(swarm.publisher, **options)], max_steps=1)
    trainer.train()
    assert not differing(swarm.state(), copy_of(trainer.model, expected))


@pytest.mark.parametrize("every", [0, -1, 1.5, True, "often", None])
def test_a_wrong_interval_is_refused(swarm, every):
    with pytest.raises(p2psync.Error, match="every must be"):
        PublishCallback(swarm.publisher, every)


WITHOUT_TRL = """
import pathlib, sys
sys.modules["transformers"] = sys.modules["trl"] = sys.modules["peft"] = None
import p2psync
try:
    import p2psync.integrations.trl
except p2psync.Error as error:
    print(error)
del sys.modules["transformers"]
from p2psync.integrations.trl import PublishCallback
from tests.support.training import plain_trainer
with p2psync.Publisher("alone", listen=[]) as publisher:
    plain_trainer(pathlib.Path(), [PublishCallback(publisher)]).train()
    print("version", publisher.version)
"""


def test_a_plain_trainer_needs_neither_trl_nor_peft(nodes):
    out, _ = nodes.run(program=["-c", WITHOUT_TRL], env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"})
    assert "needs transformers: install p2psync's 'trl' extra" in out and out.endswith("version 4\n")


def async_trainer(model, reward=None, config=None, dataset=None, *, weight_transfer=None):
    """TRL's class with only what its weight sync uses, since its constructor and its steps need CUDA."""
    from trl.experimental.async_grpo import AsyncGRPOTrainer

    def train():
        trainer.weight_transfer.init_weight_transfer()
        trainer._sync_weight()
        nudge(model, 1)
        trainer.state.global_step += 1
        trainer._sync_weight()
        trainer.weight_transfer.destroy()

    trainer = object.__new__(AsyncGRPOTrainer)
    vars(trainer).update(model=model, processing_class=tiny_tokenizer(), weight_transfer=weight_transfer, train=train)
    vars(trainer).update(accelerator=Accelerator(cpu=True), state=transformers.TrainerState(), rollout_worker=None)
    vars(trainer).update(model_version=0, _lora_sync=False, _metrics={"train": defaultdict(list)})
    return trainer


def test_the_transfer_adds_what_trl_leaves_out(swarm):
    model = tiny_model(tie_word_embeddings=True)
    model.model.layers[0].requires_grad_(False)
    model.register_buffer("router_bias", torch.rand(5))
    trainer = async_trainer(model, weight_transfer=(transfer := WeightTransfer(swarm.publisher, nodes=0)))
    sends_frozen = any("layers.0" in name for name, _ in trainer._streaming_iter())
    assert sends_frozen == (Version(trl.__version__) >= Version("1.20"))
    transfer.attach(trainer)
    trainer.train()
    expected = copy_of(model, torch.bfloat16) | {"router_bias": model.router_bias}
    assert swarm.steps == [0, 1] and differing(swarm.state(), expected) == ["lm_head.weight"]


def test_the_transfer_takes_what_trl_has_merged(swarm):
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["q_proj"]))
    trainer = async_trainer(model, weight_transfer=(transfer := WeightTransfer(swarm.publisher, nodes=0)))
    transfer.attach(trainer)
    trainer.train()
    torch.testing.assert_close(swarm.state(), copy_of(model.merge_and_unload(), torch.bfloat16))


@pytest.mark.parametrize(
    "architecture",
    ["MixtralForCausalLM", "LlavaForConditionalGeneration", "MiniMaxM2ForCausalLM", "HrmTextForCausalLM"],
)
def test_the_transfer_publishes_a_checkpoints_names(swarm, tmp_path, architecture):
    """TRL streams the names in memory, or from 1.20 on those of a checkpoint."""
    model = model_of(architecture, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("vision_tower" not in name and ".gate." not in name)
    WeightTransfer(swarm.publisher, nodes=0).attach(trainer := async_trainer(model))
    trainer.train()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(swarm.state(), load_file(tmp_path / "model.safetensors"), atol=0, rtol=0)


def test_every_rank_refuses_trls_own_sync_of_an_adapter():
    trainer = async_trainer(tiny_model())
    trainer._lora_sync = True
    with pytest.raises(p2psync.UsageError, match="without --enable-lora"):
        WeightTransfer(None).attach(trainer)


def test_the_transfer_resumes_only_once_an_engine_serves(swarm):
    transfer = WeightTransfer(swarm.publisher, timeout=0.2)
    transfer.attach(trainer := async_trainer(tiny_model(), weight_transfer=transfer))
    with pytest.raises(TimeoutError, match="0 of the 1 nodes needed serve"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_transfer_that_fails_still_drains_the_iterator(swarm):
    transfer = WeightTransfer(swarm.publisher)
    pairs = [("a", None), ("b", torch.ones(1))]
    with pytest.raises(p2psync.Error, match=r"call attach\(trainer\)"):
        transfer.init_weight_transfer()
    transfer.attach(async_trainer(tiny_model(), weight_transfer=transfer))
    with pytest.raises(p2psync.Error, match="not a tensor"):
        transfer.send_weights(iterator := iter(pairs))
    assert next(iterator, None) is None


def test_the_transfer_snippet(nodes, monkeypatch):
    monkeypatch.chdir(nodes.folder)
    names = dict.fromkeys(["reward", "config", "dataset"]) | {"address": LOOPBACK, "rank": 0, "engines": 0}
    names |= {"p2psync": p2psync, "AsyncGRPOTrainer": async_trainer, "model": tiny_model()}
    exec(snippets_of("trl.md")[1], names)
    with names["publisher"] as publisher:
        assert publisher.version == 2


def test_a_follower_gets_a_whole_checkpoint(swarm, tmp_path):
    """Last, since the node that it starts is counted for 30 s after it has gone."""
    swarm.publisher.files = own = {"generation_config.json": b'{"top_k": 3}'}
    trainer = plain_trainer(tmp_path, [PublishCallback(swarm.publisher)], max_steps=1)
    trainer.train()
    folder = swarm.checkpoint(tmp_path / "out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert not differing(loaded.state_dict(), copy_of(trainer.model, torch.bfloat16))
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert loaded.generation_config.top_k == 3 and swarm.publisher.files == own
    chat = [{"role": "user", "content": "é"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.apply_chat_template(chat) == tiny_tokenizer().apply_chat_template(chat)
