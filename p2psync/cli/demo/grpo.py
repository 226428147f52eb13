"""GRPO on addition: sample a group of answers, and move toward those that beat their group."""

import random
import re
from collections.abc import Callable

import torch

from p2psync.cli.demo.policies import Policy
from p2psync.protocol.rollouts import Prompt, Request, Rollout, Sampling

ANSWER_TOKENS = 5

_QUESTIONS_PER_STEP = 2
_GROUP_SIZE = 8

Generate = Callable[[list[list[int]], int], list[Rollout]]  # one for each prompt, with seeds from the given one up


def reward(answer: str, truth: int) -> float:
    """1 for the right number. A near miss gets a little, so that a weak model still has something to learn from."""
    number = re.search(r"[0-9]{1,9}", answer)
    if number is None:
        return 0.0
    return 1.0 if int(number[0]) == truth else 0.5 / (1 + abs(int(number[0]) - truth))


class Trainer:
    """Trains a policy with GRPO, and owns its optimizer. The demo and the benchmarks call `step`."""

    def __init__(self, policy: Policy, digits: int = 2, generate: Generate | None = None) -> None:
        """Without `generate`, the policy makes its own rollouts."""
        self._generate = generate or self._generate_here
        self._policy = policy
        self._questions = random.Random(0)
        self._numbers = range(10 ** (digits - 1), 10**digits)
        self._optimizer = torch.optim.AdamW(
            policy.model.parameters(), policy.learning_rate, weight_decay=0.0, fused=True
        )

    def step(self) -> float:
        """Takes one step of the optimizer, and returns the mean reward."""
        mean_reward = self.learn(_QUESTIONS_PER_STEP)
        torch.nn.utils.clip_grad_norm_(self._policy.model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return mean_reward

    def learn(self, questions: int) -> float:
        """Add the gradients of some new questions to the weights', and return their mean reward."""
        pairs = [self._questions.choices(self._numbers, k=2) for _ in range(questions)]
        prompts = [self._policy.prompt(*pair) for pair in pairs for _ in range(_GROUP_SIZE)]
        rollouts = self._generate(prompts, self._questions.getrandbits(32))
        groups = [rollouts[at : at + _GROUP_SIZE] for at in range(0, len(rollouts), _GROUP_SIZE)]
        return sum(map(self._learn_from_group, groups, map(sum, pairs))) / questions

    def _generate_here(self, prompts: list[list[int]], seed: int) -> list[Rollout]:
        seeded = [Prompt(number, tokens) for number, tokens in enumerate(prompts, seed)]
        return self._policy.rollouts(Request(seeded, Sampling(max_tokens=ANSWER_TOKENS)))

    def _learn_from_group(self, group: list[Rollout], truth: int) -> float:
        rewards = torch.tensor([reward(rollout.text, truth) for rollout in group])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        rows = [torch.tensor(rollout.completion_ids) for rollout in group]
        completions = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        counted = torch.arange(completions.shape[1]) < torch.tensor([[len(row)] for row in rows])
        tokens = torch.cat([torch.tensor([rollout.prompt_ids for rollout in group]), completions[:, :-1]], 1)
        logits = self._policy.logits(tokens, completions.shape[1])
        log_chances = logits.log_softmax(-1).gather(-1, completions[..., None])[..., 0]
        # With one update for each batch, GRPO's probability ratio is 1 and its clipping does nothing.
        objective = advantages * (log_chances * counted).sum(1) / counted.sum(1)
        torch.autograd.backward(-objective.mean() / _QUESTIONS_PER_STEP)
        return float(rewards.mean())
