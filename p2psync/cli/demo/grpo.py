"""GRPO on addition: sample a group of answers, and move toward those that beat their group."""

import random
import re

import torch

from p2psync.cli.demo.policies import Policy

ANSWER_TOKENS = 5

_QUESTIONS_PER_STEP = 2
_GROUP_SIZE = 8


def reward(answer: str, truth: int) -> float:
    """1 for the right number. A near miss gets a little, so that a weak model still has something to learn from."""
    number = re.search(r"[0-9]{1,9}", answer)
    if number is None:
        return 0.0
    return 1.0 if int(number[0]) == truth else 0.5 / (1 + abs(int(number[0]) - truth))


class Trainer:
    def __init__(self, policy: Policy, digits: int = 2) -> None:
        self._policy, self._questions = policy, random.Random(0)
        self._numbers = range(10 ** (digits - 1), 10**digits)
        self._optimizer = torch.optim.AdamW(
            policy.model.parameters(), policy.learning_rate, weight_decay=0.0, fused=True
        )

    def step(self) -> float:
        """Returns the mean reward."""
        rewards = [self.learn_from_group() for _ in range(_QUESTIONS_PER_STEP)]
        torch.nn.utils.clip_grad_norm_(self._policy.model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return sum(rewards) / len(rewards)

    def learn_from_group(self) -> float:
        """Add one question's gradients to the weights', and return its mean reward."""
        policy, left, right = self._policy, self._questions.choice(self._numbers), self._questions.choice(self._numbers)
        prompt = policy.prompt(left, right)
        completions = policy.sample(prompt, _GROUP_SIZE, ANSWER_TOKENS)
        rewards = torch.tensor([reward(policy.answer(completion), left + right) for completion in completions])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        tokens = torch.cat([torch.tensor([prompt] * _GROUP_SIZE), completions[:, :-1]], 1)
        logits = policy.logits(tokens, completions.shape[1])
        log_chances = logits.log_softmax(-1).gather(-1, completions[..., None])[..., 0]
        is_stop = (completions == policy.stop_token).long()
        counted = is_stop.cumsum(1) - is_stop == 0
        # With one update for each batch, GRPO's probability ratio is 1 and its clipping does nothing.
        objective = advantages * (log_chances * counted).sum(1) / counted.sum(1)
        torch.autograd.backward(-objective.mean() / _QUESTIONS_PER_STEP)
        return float(rewards.mean())
