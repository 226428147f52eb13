"""Drawing each sample's next token from its logits. The steps and their order are those of vLLM."""

import math
import random
from collections import Counter, defaultdict
from typing import Any

import torch

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError
from p2psync.integrations.generation.growing_rollout import GrowingRollout
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import FinishReason, Request, Sampling

_GREEDY_BELOW = 1e-5  # dividing by less can overflow


class Sample(GrowingRollout):
    """One completion, with a generator of its own, so that its draws do not depend on the others in its batch."""

    def __init__(
        self, index: int, prompt: list[int], request: Request, tokenizer: Any, asker: Asker, seed: int
    ) -> None:
        super().__init__(index, prompt, request, tokenizer, asker)
        self.generator = random.Random(seed)  # torch's own would use only 32 bits of a seed
        self.max_tokens = request.sampling.max_tokens


def extend(samples: list[Sample], logits: torch.Tensor, eos_tokens: set[int], position: Position) -> None:
    """Gives each sample a token from its row of `logits`, which is fp32 [samples, vocabulary] on the CPU."""
    if not logits.amax(-1).isfinite().all():
        raise EngineError("the model's logits are NaN or infinite")
    alike = defaultdict[tuple[float, ...], list[int]](list)
    for row, sample in enumerate(samples):
        sampling = sample.sampling
        _penalise(logits[row], sample, eos_tokens)
        alike[sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p, sampling.top_logprobs].append(row)
    for rows in alike.values():
        _draw([samples[row] for row in rows], logits if len(alike) == 1 else logits[rows], eos_tokens, position)


def _penalise(logits: torch.Tensor, sample: Sample, eos_tokens: set[int]) -> None:
    """Alters one row of logits in place, by what the sample already has."""
    sampling = sample.sampling
    if sampling.repetition_penalty != 1:
        seen = [token for token in {*sample.prompt, *sample.tokens} if token < len(logits)]  # a head may lack rows
        values = logits[seen]
        logits[seen] = torch.where(
            values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty
        )
    if sample.tokens and (sampling.presence_penalty or sampling.frequency_penalty):
        counts = Counter(sample.tokens)
        logits[list(counts)] -= sampling.presence_penalty + sampling.frequency_penalty * torch.tensor(
            [*counts.values()]
        )
    if len(sample.tokens) < sampling.min_tokens:
        logits[[token for token in _ends_of(sampling, eos_tokens) if token < len(logits)]] = -math.inf


def _ends_of(sampling: Sampling, eos_tokens: set[int]) -> set[int]:
    return {*sampling.stop_token_ids, *(() if sampling.ignore_eos else eos_tokens)}


def _draw(samples: list[Sample], logits: torch.Tensor, eos_tokens: set[int], position: Position) -> None:
    """Greedy samples get the logprobs of their logits, and not 0."""
    sampling = samples[0].sampling
    if sampling.temperature < _GREEDY_BELOW:
        logprobs = logits.log_softmax(-1)
        chosen = logits.argmax(-1, keepdim=True)
    else:
        logprobs = _truncated(logits / sampling.temperature, sampling).log_softmax(-1)
        totals = logprobs.exp().cumsum(-1, dtype=torch.float64)
        shares = torch.tensor([[sample.generator.random()] for sample in samples], dtype=torch.float64)
        chosen = torch.searchsorted(totals, shares * totals[:, -1:], right=True)
    best = logprobs.topk(min(sampling.top_logprobs, logprobs.shape[1]))
    columns = chosen[:, 0], logprobs.gather(-1, chosen)[:, 0], best.indices, best.values
    for sample, token, logprob, others, values in zip(samples, *(each.tolist() for each in columns), strict=True):
        likeliest = [pair for pair in zip(others, values, strict=True) if pair[1] > -math.inf]
        sample.add(token, logprob, likeliest, position, _ending(sample, token, eos_tokens))


def _ending(sample: Sample, token: int, eos_tokens: set[int]) -> FinishReason | None:
    if token in _ends_of(sample.sampling, eos_tokens):
        return "stop"
    return "length" if len(sample.tokens) + 1 == sample.max_tokens else None


def _truncated(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Sets the logits that min_p, top_k and top_p rule out to minus infinity."""
    if sampling.min_p:
        logits = logits.masked_fill(logits < logits.amax(-1, keepdim=True) + math.log(sampling.min_p), -math.inf)
    if 0 < sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ordered, order = logits.sort(dim=-1, descending=True, stable=True)
        chances = ordered.softmax(-1).double()
        is_beyond = chances.cumsum(-1) - chances >= sampling.top_p
        logits = logits.masked_fill(is_beyond.scatter(-1, order, is_beyond), -math.inf)
    return logits
