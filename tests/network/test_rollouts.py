"""The RL loop with every host behind NAT, but for one relay."""

import pytest
import torch

import p2psync
from tests.network.swarm import EVERYWHERE, PORT, STRICT
from tests.support.models import nudge, tiny_model
from tests.support.processes import PATIENCE

pytestmark = pytest.mark.network


def test_rollouts_reach_workers_behind_nat_from_a_trainer_behind_nat(lab, swarm):
    hidden = lab.add_host(nat=STRICT)
    public = lab.add_host()
    model = tiny_model()
    swarm.init(hidden, public.endpoint(PORT))
    relay = swarm.relay(public, "--listen", EVERYWHERE)
    workers = [swarm.server(lab.add_host(nat=STRICT), "--rollouts", "--http", "none") for _ in range(2)]
    with hidden.entered():
        publisher = p2psync.Publisher(swarm.invite.parent)
    with publisher:
        for step in range(3):
            version = publisher.publish(nudge(model, step))
            publisher.wait(version, nodes=2, timeout=2 * PATIENCE, serving=True)
            rollouts = publisher.generate([[5, 6], [7]], batch_size=1, max_tokens=4, temperature=0.5, seed=step)
            assert {(it.node, it.version) for it in rollouts} == {(it.status()["id"], version) for it in workers}
            for it in rollouts:
                assert it.logprobs == pytest.approx(logprobs_of(model, it, temperature=0.5), abs=1e-4)
        for status in (publisher.status(), *(worker.status() for worker in workers)):
            assert [peer["id"] for peer in status["peers"]] == [relay.status()["id"]]


def logprobs_of(model, rollout, temperature):
    logits = model(torch.tensor([rollout.prompt_ids + rollout.completion_ids[:-1]])).logits[0]
    chances = (logits[len(rollout.prompt_ids) - 1 :] / temperature).log_softmax(-1)
    return [chances[at, token].item() for at, token in enumerate(rollout.completion_ids)]
