"""The proof's probe, in vLLM's API server."""

import secrets
from typing import Any

from vllm.inputs import tokens_input
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams


async def probe(client: Any, tokens: list[int]) -> list[float]:
    """Each replica's logprobs of the tokens, and of two that follow, since decoding has kernels of its own.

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
    logprobs = []
    for replica in range(client.vllm_config.parallel_config.data_parallel_size):
        outputs = client.generate(prompt, options, f"{name}-{replica}", data_parallel_rank=replica)
        done = [output async for output in outputs][-1]
        scored = [*tokens[1:], *done.outputs[0].token_ids]
        choices = [*done.prompt_logprobs[1:], *done.outputs[0].logprobs]
        logprobs += [each[token].logprob for token, each in zip(scored, choices, strict=True)]
    return logprobs
