"""In vLLM's API server: rollouts for the trainer."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import SamplingParams

from p2psync.errors import EngineError, UsageError
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Prompt, Request, Rollout, Sampling


async def generate(client: Any, request: Request, serving: Callable[[], Position]) -> list[Rollout]:
    """`serving` gives the position of the weights at any moment."""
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
    tokens, tokenizer = list(completion.token_ids), client.renderer.tokenizer
    logprobs = [choices[token].logprob for token, choices in zip(tokens, completion.logprobs, strict=True)]
    text = "" if tokenizer is None else tokenizer.decode(tokens, skip_special_tokens=True)
    return Rollout(prompt, tokens, logprobs, text, completion.finish_reason, position)
