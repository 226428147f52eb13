"""GRPOTrainer with rollouts from two real `p2psync serve` workers."""

import os
import re
from itertools import pairwise

import pytest
import torch
import transformers
import trl

import p2psync
from p2psync.client.rollouts.prompts import read_prompts, read_sampling
from p2psync.integrations.builtin.sampler import Sampler
from p2psync.integrations.trl import PublishCallback, rollout_func
from p2psync.integrations.trl.generation_settings import sampling_of
from p2psync.protocol.rollouts import Request
from tests.support.models import END, tiny_model, tiny_tokenizer
from tests.support.processes import LOOPBACK, PATIENCE
from tests.support.training import PROMPTS, ROOT, copy_of, differing, grpo_parts, snippets_of, varied_reward

pytestmark = [pytest.mark.integrations, pytest.mark.filterwarnings("ignore:You are using|Most fp32 weights")]

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
EXAMPLE = ROOT / "examples" / "grpo_swarm.py"


@pytest.fixture(scope="module")
def swarm(module_nodes):
    publisher = module_nodes.publisher("run/trainer", dtype="bfloat16")
    for name in "ab":
        options = "--home", name, "--listen", LOOPBACK, "--rollouts", "--http", "none"
        module_nodes.start("serve", "run/trainer/invite", *options, env=ENVIRONMENT)
    publisher.wait(publisher.publish(tiny_model()), 2, 2 * PATIENCE, serving=True)
    return module_nodes.folder, publisher


@pytest.fixture
def publisher(swarm):
    swarm[1].dtype = "bfloat16"
    return swarm[1]


class Watched(trl.GRPOTrainer):
    """Keeps each batch that reaches the loss, with TRL's own logprobs for it."""

    def __init__(self, publisher, parts, every=1, func=None, callbacks=()):
        callbacks = [PublishCallback(publisher, every), *callbacks]
        super().__init__(**parts, callbacks=callbacks, rollout_func=func or rollout_func(publisher))
        self.batches = []

    def _compute_loss(self, model, inputs):
        tokens = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        with torch.no_grad():
            own = self._get_per_token_logps_and_entropies(model, tokens, mask, inputs["completion_ids"].shape[1])[0]
        self.batches.append(inputs | {"own_logprobs": own})
        return super()._compute_loss(model, inputs)


class FromCheckpoints(p2psync.Publisher):
    """The run to compare with. It has no node: each version is a full checkpoint, which the generator loads."""

    version = 0
    dtype = "bfloat16"
    quantize = None

    def __init__(self, folder):
        self.folder = folder
        self.files = {}

    def publish(self, model, step):
        model.save_pretrained(self.folder, state_dict=copy_of(model, torch.bfloat16))

    def generate(self, prompts, seed, batch_size, timeout, **sampling):
        sampler = Sampler(transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.bfloat16))
        seeded = read_prompts(prompts, seed, 1)
        batches = [seeded[at : at + batch_size] for at in range(0, len(seeded), batch_size)]
        return [rollout for batch in batches for rollout in sampler.rollouts(Request(batch, read_sampling(sampling)))]

    def wait(self, nodes, timeout):
        return 0

    def status(self):
        return {"patch": None, "nodes": [], "reserved": 0}


def test_ten_steps_end_with_the_same_bits_as_with_full_checkpoints(publisher, tmp_path):
    def run(source):
        parts = grpo_parts(tmp_path, max_steps=10)
        states = []
        nodes = set()

        def reward(p2psync_node, **arguments):
            nodes.update(p2psync_node)
            states.append(copy_of(parts["model"], torch.bfloat16))
            return varied_reward(**arguments)

        trainer = Watched(source, parts | {"reward_funcs": reward}, func=rollout_func(source, batch_size=2))
        trainer.train()
        assert len(states) == 10 and all(len(differing(*pair)) > 10 for pair in pairwise(states))
        return copy_of(trainer.model), [batch["sampling_per_token_logps"].tolist() for batch in trainer.batches], nodes

    weights, logprobs, nodes = run(publisher)
    expected_weights, expected_logprobs, _ = run(FromCheckpoints(tmp_path / "checkpoint"))
    assert len(nodes) == 2
    assert logprobs == expected_logprobs
    assert not differing(weights, expected_weights)


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_workers_logprobs_are_those_that_trl_computes(publisher, tmp_path, is_chat):
    """In fp32, to tell them from those of another temperature or step. `every` must not leave the workers behind."""
    publisher.dtype = "float32"
    prompts = [[{"role": "user", "content": prompt}] for prompt in PROMPTS] if is_chat else PROMPTS
    trainer = Watched(publisher, grpo_parts(tmp_path, prompts, temperature=0.6, max_steps=3), every=100)
    trainer.train()
    texts = set()
    for batch in trainer.batches:
        mask = batch["completion_mask"].bool()
        sampled = batch["sampling_per_token_logps"][mask]
        own = batch["own_logprobs"][mask]
        torch.testing.assert_close(sampled, own, atol=1e-4, rtol=0)
        assert len(batch["completion_ids"].unique(dim=0)) == 8
        texts |= {text.replace("<pad>", "") for text in tiny_tokenizer().batch_decode(batch["prompt_ids"])}
    assert texts == {f"<s>user: {prompt}</s><s>assistant: " if is_chat else prompt for prompt in PROMPTS}


def test_lag_is_refused_since_the_logprobs_reach_the_loss_only_as_a_mask(publisher, tmp_path):
    def after_a_step(shift, **settings):
        def shifted(prompts, trainer):
            output = rollout_func(publisher, batch_size=8)(prompts, trainer)
            return output | {"logprobs": [[each + shift for each in row] for row in output["logprobs"]]}

        trainer = Watched(publisher, grpo_parts(tmp_path, max_steps=1, **settings), func=shifted)
        trainer.train()
        return copy_of(trainer.model)

    honest = after_a_step(0)
    assert not differing(after_a_step(1), honest), "TRL now weights by them, so max_lag could be allowed"
    assert not differing(after_a_step(0, off_policy_mask_threshold=0.5), honest)
    assert differing(after_a_step(1, off_policy_mask_threshold=0.5), honest)
    with pytest.raises(p2psync.Error, match="max_lag must be 0"):
        rollout_func(publisher, max_lag=1)


def test_seeds_follow_the_trainers_seed_and_step(publisher, tmp_path):
    def completions(seed, step, calls=1):
        trainer = Watched(publisher, grpo_parts(tmp_path, seed=seed))
        trainer.state.global_step = step
        return [trainer.rollout_func(["a"], trainer)["completion_ids"] for _ in range(calls)][-1]

    first = completions(1, 5)
    assert first == completions(1, 5)
    assert first not in (completions(2, 5), completions(1, 6), completions(1, 5, calls=2))


def test_the_trainers_sampling_settings_are_sent(publisher, tmp_path):
    publisher.dtype = "float32"  # in bf16, two tokens can share the first place

    def output(**settings):
        trainer = Watched(publisher, grpo_parts(tmp_path, **settings))
        return trainer.rollout_func(["a"], trainer)

    (greedy,) = output(generation_kwargs={"do_sample": False})["completion_ids"]
    assert len(greedy) == 6
    for settings in ({"top_k": 1}, {"top_p": 1e-6}):
        narrow = output(max_completion_length=3, **settings)
        assert (narrow["completion_ids"], narrow["logprobs"]) == ([greedy[:3]], [[0, 0, 0]])
    assert output(top_k=1, generation_kwargs={"eos_token_id": [END, greedy[0]]})["completion_ids"] == [greedy[:1]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_p": 1.5}, "min_p"),
        ({"generation_kwargs": {"typical_p": 0.5}}, "typical_p=0.5 cannot be sent"),
        ({"generation_kwargs": {"suppress_tokens": [5]}}, "suppress_tokens=.* cannot be sent"),
        ({"max_completion_length": None}, "set max_completion_length"),
    ],
)
def test_settings_that_cannot_be_sent_are_refused_as_the_trainer_is_built(publisher, tmp_path, settings, message):
    with pytest.raises(p2psync.Error, match=message):
        Watched(publisher, grpo_parts(tmp_path, **settings))


def test_every_sampling_setting_of_trls_is_passed_on(tmp_path):
    shared = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "repetition_penalty": 1.1}
    more = {"min_new_tokens": 2, "stop_strings": ["a"]}
    trainer = trl.GRPOTrainer(**grpo_parts(tmp_path, generation_kwargs=more, **shared))
    assert sampling_of(trainer) == shared | {"max_tokens": 6, "min_tokens": 2, "stop": ["a"], "stop_token_ids": [2]}


def test_rollouts_without_the_callback_are_refused(publisher, tmp_path):
    with pytest.raises(p2psync.Error, match="give the trainer a PublishCallback"):
        trl.GRPOTrainer(**grpo_parts(tmp_path), rollout_func=rollout_func(publisher)).train()


def test_the_snippet(swarm, tmp_path, monkeypatch):
    folder, publisher = swarm
    monkeypatch.chdir(folder)  # where its publisher attaches to the node that the workers follow
    names = dict(zip(["model", "reward", "config", "dataset", "tokenizer"], grpo_parts(tmp_path).values(), strict=True))
    before = publisher.status()["reserved"]
    exec(snippets_of("trl.md")[0], names | {"address": LOOPBACK})
    assert publisher.wait(before + 3, 2, PATIENCE, serving=True) == 2


@pytest.mark.timeout(400)
def test_the_example_learns_on_two_ranks_and_survives_a_killed_worker(nodes):
    """It can only learn if each rank gets the rollouts of its own prompts."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    options = "--steps", 25, "--kill-at", 5, "--plot", "reward.png"
    process = nodes.start(EXAMPLE, *options, program=torchrun, env=ENVIRONMENT)
    out, err = process.communicate()
    assert process.returncode == 0, err
    first, last = map(float, re.search(r"Reward: (\S+) at first, (\S+) at last", out).groups())
    assert first < 0.15 and last > 0.3, out
    killed, survivor = map(int, re.search(r"for rank 0: \[(\d+), (\d+)\]", out).groups())
    assert killed <= 4 * 40 and killed + survivor == 25 * 40
    assert "Killed a worker in step 5" in out and "Workers that serve version 26: 1" in out
    assert (nodes.folder / "reward.png").read_bytes().startswith(b"\x89PNG")
