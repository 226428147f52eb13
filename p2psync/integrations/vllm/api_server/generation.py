"""Generating in vLLM's API server: rollouts for the trainer, and the probe for the proof."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams

from p2psync.errors import EngineError, UsageError
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Prompt, Request, Rollout, Sampling


async def generate(client: Any, request: Request, serving: Callable[[], Position]) -> list[Rollout]:
    """Samples all of a request's rollouts at once. `serving` gives the position of the weights at any moment."""
    tokens = {id(prompt): _tokens_of(client, prompt) for prompt in request.prompts}
    tasks = [
        asyncio.create_task(_sample(client, tokens[id(prompt)], request.sampling, seed, serving))
        for prompt, seed in request.samples()
    ]
    try:
        return await asyncio.gather(*tasks)
    except VLLMClientError as error:
        raise UsageError(f"vLLM refuses the request: {error}") from error
    finally:
        for task in tasks:
            task.cancel()


async def probe(client: Any, tokens: list[int]) -> list[float]:
    """The logprobs of the tokens, and of two that follow, since decoding has kernels of its own.

    A reward or embedding model has no logprobs, so its output stands in for them.
    """
    prompt = tokens_input(tokens)
    name = f"p2psync-{secrets.token_hex(8)}"
    if client.model_config.runner_type == "pooling":
        options = PoolingParams(task=min(await client.get_supported_tasks()), skip_reading_prefix_cache=True)
        pooled = [output async for output in client.encode(prompt, options, name)][-1]
        return list(pooled.outputs.data.float().flatten().tolist())
    options = SamplingParams(
        max_tokens=2, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0, detokenize=False
    )
    done = [output async for output in client.generate(prompt, options, name)][-1]
    scored = [*tokens[1:], *done.outputs[0].token_ids]
    choices = [*done.prompt_logprobs[1:], *done.outputs[0].logprobs]
    return [each[token].logprob for token, each in zip(scored, choices, strict=True)]


def _tokens_of(client: Any, prompt: Prompt) -> list[int]:
    if prompt.tokens is not None:
        return prompt.tokens
    tokenizer = client.renderer.tokenizer
    if tokenizer is None:
        raise UsageError("vLLM has no tokenizer, so prompts must be token ids")
    if prompt.messages is None:
        return list(tokenizer.encode(prompt.text or "", add_special_tokens=True))
    try:
        text = tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template raises what it likes
        raise UsageError(f"the chat template cannot take these messages: {error}") from error
    return list(tokenizer.encode(text, add_special_tokens=False))


async def _sample(
    client: Any, prompt: list[int], sampling: Sampling, seed: int, serving: Callable[[], Position]
) -> Rollout:
    # Only the HTTP routes fill in defaults from the model's generation config.
    options = SamplingParams(
        max_tokens=sampling.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        stop_token_ids=list(sampling.stop_token_ids),
        seed=seed,
        logprobs=0,
        detokenize=False,
    )
    position = None
    async for output in client.generate(tokens_input(prompt), options, f"p2psync-{secrets.token_hex(8)}"):
        position = position or serving()  # at its first token: it may have waited through an update
        completion = output.outputs[0]
    if position is None or completion.finish_reason not in ("stop", "length"):
        raise EngineError("vLLM gave up a rollout before its end")
    tokens = list(completion.token_ids)
    tokenizer = client.renderer.tokenizer
    logprobs = [choices[token].logprob for token, choices in zip(tokens, completion.logprobs, strict=True)]
    text = "" if tokenizer is None else tokenizer.decode(tokens, skip_special_tokens=True)
    return Rollout(prompt, tokens, logprobs, text, completion.finish_reason, position)
