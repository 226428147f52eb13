"""Sampling from a causal model of Transformers, in batches with a KV cache.

Each sample has a generator of its own, and a request is never batched with another. So its result depends only on
the request, the weights, and the kernels that torch picks for the hardware and the number of threads.
"""

import inspect
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from p2psync.errors import EngineError, UsageError
from p2psync.protocol.records import NOTHING, Position
from p2psync.protocol.rollouts import Prompt, Request, Rollout, Sampling

_BATCH_ROWS = 64
_BATCH_TOKENS = 1 << 17  # which bounds the KV cache
_UNSTATED_CONTEXT = 32_768
_GREEDY_BELOW = 1e-5  # dividing by less can overflow


@dataclass(eq=False)
class Sample:
    """One completion, as it grows. Whoever watches it may end it early by setting `finish_reason`."""

    index: int
    prompt: list[int]
    generator: random.Random  # torch's own would use only 32 bits of a seed
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[tuple[int, float]] = field(default_factory=list)  # the likeliest choices for the last token
    finish_reason: Literal["stop", "length"] | None = None

    def rollout(self, text: str, position: Position) -> Rollout:
        assert self.finish_reason is not None
        return Rollout(self.prompt, self.tokens, self.logprobs, text, self.finish_reason, position)


class Sampler:
    """Generates from one model in eval mode, for one thread at a time. Each `LiveModel` owns one.

    With no tokenizer, prompts must be token ids, and rollouts have no text.
    """

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        config = model.config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        ends = [getattr(each, "eos_token_id", None) for each in (model.generation_config, tokenizer)]
        self._eos_tokens = {
            token for each in ends if each is not None for token in torch.tensor(each).view(-1).tolist()
        }
        inner = model.get_base_model() if hasattr(model, "peft_config") else model
        self._forward_arguments = set(inspect.signature(inner.forward).parameters)
        self._cache_name = "cache" if "cache" in self._forward_arguments else "past_key_values"  # it was renamed

    def rollouts(
        self, request: Request, position: Position = NOTHING, after_token: Callable[[], None] = lambda: None
    ) -> list[Rollout]:
        """Generates all of a request's samples.

        `position` is that of the model's weights, for the rollouts to name. `after_token` may raise, to stop.
        """
        samples = self.samples(request)
        for _ in self.draw(samples, request.sampling):
            after_token()
        return [sample.rollout(self.decode(sample.tokens), position) for sample in samples]

    @torch.inference_mode()
    def logprobs_of(self, tokens: list[int]) -> list[float]:
        """Returns the logprob of each token but the first, given those before it."""
        given = torch.tensor([tokens], device=self.model.device)
        logits = self.model(input_ids=given, attention_mask=torch.ones_like(given)).logits[0, :-1].float()
        logprobs: list[float] = logits.log_softmax(-1).gather(-1, given[0, 1:, None])[:, 0].tolist()
        return logprobs

    def samples(self, request: Request) -> list[Sample]:
        """Returns a request's samples, with their prompts encoded and nothing generated yet."""
        encoded = {id(prompt): self.encode(prompt) for prompt in request.prompts}
        longest = max(map(len, encoded.values()), default=0)
        wanted = request.sampling.max_tokens
        if longest + wanted > self.context:
            raise UsageError(
                f"a prompt of {longest:,} tokens and {wanted:,} new ones exceed the model's context of {self.context:,}"
            )
        pairs = enumerate(request.samples())
        return [Sample(index, encoded[id(prompt)], random.Random(seed)) for index, (prompt, seed) in pairs]

    def encode(self, prompt: Prompt) -> list[int]:
        tokens = self._tokenize(prompt) if prompt.tokens is None else prompt.tokens
        if not tokens:
            raise UsageError("a prompt is empty")
        if max(tokens) >= self.vocabulary:
            raise UsageError(f"a prompt has the token {max(tokens)}, and the model has only {self.vocabulary:,}")
        return tokens

    def decode(self, tokens: Sequence[int], with_special: bool = False) -> str:
        if self.tokenizer is None:
            return ""
        options = {"skip_special_tokens": not with_special, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(list(tokens), **options))

    def draw(self, samples: list[Sample], sampling: Sampling, top_logprobs: int = 0) -> Iterator[Sample]:
        """Yields a sample each time that it has gained a token."""
        longest = max((len(sample.prompt) for sample in samples), default=0) + sampling.max_tokens
        rows = min(max(_BATCH_TOKENS // longest, 1), _BATCH_ROWS)
        for at in range(0, len(samples), rows):
            yield from self._draw_batch(samples[at : at + rows], sampling, top_logprobs)

    def _tokenize(self, prompt: Prompt) -> list[int]:
        if self.tokenizer is None:
            raise UsageError("the version has no tokenizer, so prompts must be token ids: publish one with files=")
        if prompt.messages is None:
            return list(self.tokenizer.encode(prompt.text or ""))
        if not self.tokenizer.chat_template:
            raise UsageError("the version's tokenizer has no chat template, so prompts must be text or token ids")
        try:
            text = self.tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template can raise anything
            raise UsageError(f"the chat template refuses the messages: {error}") from error
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    @torch.inference_mode()
    def _draw_batch(self, active: list[Sample], sampling: Sampling, top_logprobs: int) -> Iterator[Sample]:
        device = self.model.device
        prompts = list(dict.fromkeys(tuple(sample.prompt) for sample in active))  # each is read once
        tokens = _padded(prompts).to(device)
        mask = _padded([[1] * len(prompt) for prompt in prompts]).to(device)
        logits, cache = self._forward(tokens, mask, None)
        rows = [prompts.index(tuple(sample.prompt)) for sample in active]
        logits = logits[rows]
        while True:
            extend(active, logits, sampling, self._eos_tokens, top_logprobs)
            yield from active
            rows = [row for row, sample in zip(rows, active, strict=True) if sample.finish_reason is None]
            active = [sample for sample in active if sample.finish_reason is None]
            if not active:
                return
            if rows != list(range(len(tokens))):
                tokens = tokens[rows]
                mask = mask[rows]
                if cache is not None:
                    cache.reorder_cache(torch.tensor(rows, device=device))
            drawn = torch.tensor([sample.tokens[-1:] for sample in active], device=device)
            tokens = torch.cat([tokens, drawn], 1)
            mask = torch.cat([mask, torch.ones_like(drawn)], 1)
            logits, cache = self._forward(tokens, mask, cache)
            rows = list(range(len(active)))

    def _forward(self, tokens: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        """Returns the next token's logits, as fp32 [rows, vocabulary] on the CPU, and the KV cache.

        `tokens` and `mask` are int64 [rows, length] on the model's device. A model that returns no KV cache reads all
        of the tokens each time.
        """
        unread = slice(None) if cache is None else slice(-1, None)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, unread]
        if cache is not None and not any(hasattr(layer, "keys") for layer in cache.layers):
            mask = mask[:, unread]  # a recurrent model, like Mamba, multiplies its input by it
        optional = {"position_ids": positions, self._cache_name: cache, "logits_to_keep": 1}
        taken = {name: value for name, value in optional.items() if name in self._forward_arguments}
        output = self.model(input_ids=tokens[:, unread], attention_mask=mask, use_cache=True, **taken)
        logits = output.logits[:, -1].float().cpu()  # a GPU's cumsum may add in another order each time
        if self._cache_name not in taken:
            return logits, None
        return logits, output.get(self._cache_name)


def _padded(rows: Sequence[Sequence[int]]) -> torch.Tensor:
    """Returns the rows as one int64 matrix, padded with zeros on the left."""
    width = max(map(len, rows))
    return torch.tensor([[0] * (width - len(row)) + list(row) for row in rows])


def extend(
    samples: list[Sample], logits: torch.Tensor, sampling: Sampling, ends: set[int], top_logprobs: int = 0
) -> None:
    """Gives each sample a token from its row of `logits`, which is fp32 [samples, vocabulary] on the CPU.

    Greedy samples get the model's own logprobs, not 0. A token in `ends` finishes its sample.
    """
    if not logits.amax(-1).isfinite().all():
        raise EngineError("the model's logits are NaN or infinite")
    if sampling.temperature < _GREEDY_BELOW:
        logprobs = logits.log_softmax(-1)
        chosen = logits.argmax(-1, keepdim=True)
    else:
        logprobs = _truncated(logits / sampling.temperature, sampling).log_softmax(-1)
        totals = logprobs.exp().cumsum(-1, dtype=torch.float64)
        shares = torch.tensor([[sample.generator.random()] for sample in samples], dtype=torch.float64)
        chosen = torch.searchsorted(totals, shares * totals[:, -1:], right=True)
    best = logprobs.topk(min(top_logprobs, logprobs.shape[1]))
    columns = chosen[:, 0], logprobs.gather(-1, chosen)[:, 0], best.indices, best.values
    for sample, token, logprob, others, values in zip(samples, *(each.tolist() for each in columns), strict=True):
        sample.tokens.append(token)
        sample.logprobs.append(logprob)
        sample.top_logprobs = [pair for pair in zip(others, values, strict=True) if pair[1] > -math.inf]
        if token in ends or token in sampling.stop_token_ids:
            sample.finish_reason = "stop"
        elif len(sample.tokens) == sampling.max_tokens:
            sample.finish_reason = "length"


def _truncated(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Sets the logits that top_k and top_p rule out to minus infinity."""
    if 0 < sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ordered, order = logits.sort(dim=-1, descending=True, stable=True)
        chances = ordered.softmax(-1).double()
        is_beyond = chances.cumsum(-1) - chances >= sampling.top_p
        logits = logits.masked_fill(is_beyond.scatter(-1, order, is_beyond), -math.inf)
    return logits
