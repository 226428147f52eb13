"""`rollout_func` and `WeightTransfer` when the swarm, or the trainer's weights, change within a step."""

import json

import pytest
import torch
import trl

import p2psync
from p2psync.integrations.trl import PublishCallback, WeightTransfer, rollout_func
from tests.integrations.trl.test_callback_and_transfer import async_trainer
from tests.support.models import nudge, tiny_model
from tests.support.processes import LOOPBACK, PATIENCE
from tests.support.training import grpo_parts

pytestmark = [pytest.mark.integrations, pytest.mark.filterwarnings("ignore:You are using")]

OTHER = 1  # the version of weights that are no trainer's


@pytest.fixture(scope="module")
def publisher(module_nodes):
    publisher = module_nodes.publisher(dtype="float32", keep_versions=100)
    module_nodes.start("serve", "trainer/invite", "--home", "a", "--listen", LOOPBACK, "--rollouts", "--http", "none")
    return publisher


@pytest.fixture
def trainer(publisher, tmp_path):
    parts = grpo_parts(tmp_path, per_device_eval_batch_size=4)
    options = {"callbacks": [PublishCallback(publisher)], "rollout_func": rollout_func(publisher, timeout=2 * PATIENCE)}
    trainer = trl.GRPOTrainer(**parts, **options, eval_dataset=parts["train_dataset"].select([0]))
    if not publisher.version:
        nudge(trainer.model, 9)
        on_policy_version(trainer)
        nudge(trainer.model, 10)
    return trainer


@torch.no_grad()
def on_policy_version(trainer):
    """Generates, checks the logprobs against the trainer's own, and returns the version that made them."""
    output = trainer.rollout_func(["two and"], trainer)
    (prompt,), (completion,) = output["prompt_ids"], output["completion_ids"]
    logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    own = logits.log_softmax(-1)[range(len(completion)), completion]
    torch.testing.assert_close(torch.tensor(output["logprobs"][0]), own, atol=1e-4, rtol=0)
    return output["p2psync_version"][0]


def test_a_step_gets_another_version_only_when_it_needs_one(publisher, trainer, module_nodes):
    first = on_policy_version(trainer)
    assert on_policy_version(trainer) == first

    publisher.rollback(OTHER)
    assert on_policy_version(trainer) == first + 2
    module_nodes.run("rollback", OTHER, "--home", "trainer")
    assert on_policy_version(trainer) == first + 4

    trainer.model.lm_head.weight.data.mul_(2)  # which leaves no trace in `_version`
    assert on_policy_version(trainer) == first + 5
    trainer.model.load_state_dict(tiny_model(seed=3, initializer_range=0.1).state_dict())
    trainer.evaluate()
    assert publisher.version == on_policy_version(trainer) == first + 6
    assert publisher.publish(trainer.model) == first + 7


def test_a_rollback_between_publishing_and_generating(publisher, trainer, module_nodes, monkeypatch):
    """Also one that no rollout's version shows, as when an engine takes it in the middle of a completion."""
    generate = publisher.generate
    plan = []

    def roll_back():
        publisher.wait(operator.rollback(OTHER), 1, PATIENCE, serving=True)

    def disturbed(*arguments, **options):
        when = plan.pop() if plan else None
        if when == "before":
            roll_back()
        rollouts = generate(*arguments, **options)
        if when == "during":
            roll_back()
        return rollouts

    monkeypatch.setattr(publisher, "generate", disturbed)
    with p2psync.Publisher(module_nodes.folder / "trainer", linger=0) as operator:
        for when in ("before", "during"):
            plan.append(when)
            assert on_policy_version(trainer) == operator.version + 1
        plan += ["during"] * 3
        with pytest.raises(p2psync.MismatchError, match="another version took the policy's place"):
            on_policy_version(trainer)


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.7, "top_k": 200, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.2}]
)
def test_quantised_rollouts_log_their_gap_from_the_policy(nodes, tmp_path, sampling):
    publisher = nodes.publisher(quantize="int4")
    nodes.start("serve", "trainer/invite", "--home", "a", "--listen", LOOPBACK, "--rollouts", "--http", "none")
    options = {"callbacks": [PublishCallback(publisher)], "rollout_func": rollout_func(publisher, timeout=2 * PATIENCE)}
    trainer = trl.GRPOTrainer(**grpo_parts(tmp_path, max_steps=1, logging_steps=1, **sampling), **options)
    trainer.train()
    assert 0 < trainer.state.log_history[0]["p2psync/logprob_gap"] < 1

    output = trainer.rollout_func(["two and"], trainer)
    (prompt,), (completion,) = output["prompt_ids"], output["completion_ids"]
    logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].float()
    own = (logits / sampling.get("temperature", 1)).log_softmax(-1)[range(len(completion)), completion]
    uncut = (own - torch.tensor(output["logprobs"][0])).abs().mean().item()
    logged = trainer._metrics["train" if trainer.model.training else "eval"]["p2psync/logprob_gap"][-1]
    assert (logged == pytest.approx(uncut, abs=1e-3)) == (not sampling)


def test_the_transfer_sends_what_trl_leaves_out_as_it_is_now(nodes):
    publisher = nodes.publisher()
    model = tiny_model().bfloat16()
    model.model.norm.requires_grad_(False)
    model.register_buffer("router_bias", torch.zeros(5))
    trainer = async_trainer(model, weight_transfer=(transfer := WeightTransfer(publisher, nodes=0)))
    transfer.attach(trainer)
    model.router_bias = torch.ones(5)
    model.model.norm.weight.data = torch.full_like(model.model.norm.weight, 3)
    model.lm_head.requires_grad_(False)
    model.generation_config.eos_token_id = [2, 7]
    trainer.processing_class.chat_template = "new"
    trainer.train()
    subscriber = nodes.subscriber(publisher.invite)
    subscriber.wait(publisher.version, PATIENCE)
    torch.testing.assert_close(subscriber.state_dict(), dict(model.state_dict()), atol=0, rtol=0)
    assert subscriber.files()["chat_template.jinja"] == b"new"
    assert json.loads(subscriber.files()["generation_config.json"])["eos_token_id"] == [2, 7]
