"""Sampling from a causal model of Transformers, in batches with a KV cache.

The result of a request that runs alone depends only on the request, the weights, and the kernels that torch picks for
the hardware and the number of threads.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import UsageError
from p2psync.integrations.builtin.drawing import Sample, extend
from p2psync.integrations.generation.prompt_tokens import blaming_prompt, check_tokens, tokens_of
from p2psync.protocol.records import NOTHING, Position
from p2psync.protocol.request_checks import has_images
from p2psync.protocol.rollouts import Prompt, Request, Rollout

BATCH_ROWS = 64
_BATCH_TOKENS = 1 << 17  # which bounds the KV cache
_UNSTATED_CONTEXT = 32_768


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

    def rollouts(self, request: Request, position: Position = NOTHING) -> list[Rollout]:
        """Generates all of a request's samples. `position` is that of the model's weights, for them to name."""
        samples = self.samples(request, Asker())
        for _ in self.draw(samples, position):
            pass
        return [sample.rollout() for sample in samples]

    @torch.inference_mode()
    def logprobs_of(self, tokens: list[int]) -> list[float]:
        """Returns the logprob of each token but the first, given those before it."""
        given = torch.tensor([tokens], device=self.model.device)
        logits = self.model(input_ids=given, attention_mask=torch.ones_like(given)).logits[0, :-1].float()
        logprobs: list[float] = logits.log_softmax(-1).gather(-1, given[0, 1:, None])[:, 0].tolist()
        return logprobs

    def samples(self, request: Request, asker: Asker) -> list[Sample]:
        """Returns a request's samples, with their prompts encoded and nothing generated yet."""
        sampling = request.sampling
        if sampling.structured_outputs is not None:
            raise UsageError("the built-in server has no structured output, and forces no tool call: serve with vLLM")
        if sampling.min_tokens and len({*sampling.stop_token_ids, *self._eos_tokens}) >= self.vocabulary:
            raise UsageError("min_tokens and stop_token_ids leave no token to draw")
        samples: list[Sample] = []
        for index, prompt in enumerate(request.prompts):
            with blaming_prompt(index):
                tokens = self._encode(prompt, request)
            scores = self.logprobs_of(tokens) if sampling.prompt_logprobs else None
            for number in range(sampling.n):
                sample = Sample(len(samples), tokens, request, self.tokenizer, asker, prompt.seed + number)
                sample.max_tokens = min(sampling.max_tokens, self.context - len(tokens))
                sample.prompt_logprobs = scores
                samples.append(sample)
        return samples

    def draw(self, samples: list[Sample], position: Position) -> Iterator[None]:
        """Generates until every sample is over, and yields after each forward pass."""
        longest = max((len(sample.prompt) + sample.max_tokens for sample in samples), default=1)
        rows = min(max(_BATCH_TOKENS // longest, 1), BATCH_ROWS)
        for at in range(0, len(samples), rows):
            if active := [sample for sample in samples[at : at + rows] if not sample.is_over]:
                yield from self._draw_batch(active, position)

    def _encode(self, prompt: Prompt, request: Request) -> list[int]:
        if has_images(prompt.messages):
            raise UsageError("the built-in server takes no images: serve a multimodal model with vLLM")
        tokens = tokens_of(prompt, request.sampling, self.tokenizer)
        check_tokens(tokens, self.vocabulary)
        wanted = 1 if request.ends_at_context else request.sampling.max_tokens
        if len(tokens) + wanted > self.context:
            asked = f"a prompt of {len(tokens):,} tokens and {wanted:,} new ones"
            raise UsageError(f"{asked} exceed the model's context of {self.context:,}")
        return tokens

    @torch.inference_mode()
    def _draw_batch(self, active: list[Sample], position: Position) -> Iterator[None]:
        device = self.model.device
        prompts = list(dict.fromkeys(tuple(sample.prompt) for sample in active))  # each is read once
        tokens = _padded(prompts).to(device)
        mask = _padded([[1] * len(prompt) for prompt in prompts]).to(device)
        logits, cache = self._forward(tokens, mask, None)
        rows = [prompts.index(tuple(sample.prompt)) for sample in active]
        logits = logits[rows]
        while True:
            extend(active, logits, self._eos_tokens, position)
            yield
            going_on = [(row, sample) for row, sample in zip(rows, active, strict=True) if not sample.is_over]
            if not going_on:
                return
            rows = [row for row, _ in going_on]
            active = [sample for _, sample in going_on]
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
