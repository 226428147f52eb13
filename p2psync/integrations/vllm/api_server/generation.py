"""Generating rollouts for the trainer, in vLLM's API server."""

import asyncio
import math
import secrets
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from msgspec.structs import asdict, replace
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.renderers import ChatParams
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.generation.growing_rollout import GrowingRollout
from p2psync.integrations.generation.prompt_tokens import blaming_prompt, template_options, tokens_of
from p2psync.integrations.vllm.api_server.message_parsing import parse_message
from p2psync.protocol.records import Position
from p2psync.protocol.request_checks import has_images
from p2psync.protocol.rollouts import Alternatives, Prompt, Request, Rollout, Sampling

_AS_THEY_ARE = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class Generator:
    """Samples through vLLM's engine client. `ControlHandler` owns it."""

    def __init__(self, client: Any, state: Any, serving: Callable[[], Position]) -> None:
        """`state` is that of vLLM's app. `serving` gives the position of the weights at any moment."""
        self._client = client
        self._state = state
        self._serving = serving

    async def generate(self, request: Request, asker: Asker) -> list[Rollout]:
        """Samples all of a request's rollouts at once. Cancelling the task ends vLLM's work on them."""
        inputs = []
        for number, prompt in enumerate(request.prompts):
            with blaming_prompt(number):
                inputs.append(await self._input_for(prompt, request.sampling))
        n = request.sampling.n
        tasks = [
            asyncio.create_task(self._sample(index, inputs[index // n], request, seed, asker))
            for index, (_, seed) in enumerate(request.samples())
        ]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _input_for(self, prompt: Prompt, sampling: Sampling) -> Any:
        renderer = self._client.renderer
        if not has_images(prompt.messages):
            return tokens_input(tokens_of(prompt, sampling, renderer.tokenizer))
        options = ChatParams(chat_template_kwargs=template_options(sampling) | {"tokenize": False})
        try:
            _, (rendered,) = await renderer.render_chat_async([prompt.messages], options)
        except Exception as error:  # the template, the processor and the image's decoder each raise their own
            raise UsageError(f"vLLM cannot read the messages or their images: {error}") from error
        return rendered

    async def _sample(self, index: int, given: Any, request: Request, seed: int, asker: Asker) -> Rollout:
        sampling = request.sampling
        tokenizer = self._client.renderer.tokenizer
        growing = GrowingRollout(index, list(given["prompt_token_ids"]), request, tokenizer, asker)
        with blaming_prompt(index // sampling.n):
            try:
                room = self._client.model_config.max_model_len - len(growing.prompt)
                outputs = self._client.generate(
                    given, _options(sampling, seed, room), f"p2psync-{secrets.token_hex(8)}"
                )
                async with aclosing(outputs):  # which aborts the request, as after a stop string
                    async for output in outputs:
                        self._take(output, growing)
                        if growing.is_over:
                            break
            except VLLMClientError as error:
                raise UsageError(f"vLLM refuses the request: {error}") from error
        if growing.finish_reason is None:
            raise EngineError("vLLM gave up a rollout before its end")
        rollout = growing.rollout()
        if not request.parses_message:
            return rollout
        return replace(rollout, message=parse_message(self._state, tokenizer, sampling, rollout))

    def _take(self, output: Any, growing: GrowingRollout) -> None:
        if output.prompt_logprobs and growing.prompt_logprobs is None:
            scored = zip(growing.prompt[1:], output.prompt_logprobs[1:], strict=True)
            growing.prompt_logprobs = [choices[token].logprob for token, choices in scored]
        completion = output.outputs[0]
        ending = completion.finish_reason if completion.finish_reason in ("stop", "length") else None
        for number, token in enumerate(completion.token_ids, 1):
            choices = completion.logprobs[number - 1]
            likeliest = _likeliest(choices, growing.sampling.top_logprobs)
            is_last = number == len(completion.token_ids)
            # The position is read at each token, since a request may wait through an update.
            growing.add(token, choices[token].logprob, likeliest, self._serving(), ending if is_last else None)
            if growing.is_over:
                return


def _options(sampling: Sampling, seed: int, room: int) -> SamplingParams:
    """Only the HTTP routes fill in defaults from the model's generation config."""
    options = {name: getattr(sampling, name) for name in _AS_THEY_ARE}
    options["max_tokens"] = min(sampling.max_tokens, max(room, sampling.min_tokens, 1))
    constraint = sampling.structured_outputs
    return SamplingParams(
        **options,
        stop_token_ids=list(sampling.stop_token_ids),
        seed=seed,
        logprobs=sampling.top_logprobs,
        prompt_logprobs=0 if sampling.prompt_logprobs else None,
        structured_outputs=None if constraint is None else StructuredOutputsParams(**asdict(constraint)),
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _likeliest(choices: Any, count: int) -> Alternatives:
    """vLLM has the token that was drawn among these, however unlikely it was."""
    possible = [(token, each.logprob) for token, each in choices.items() if each.logprob > -math.inf] if count else []
    return sorted(possible, key=lambda pair: -pair[1])[:count]
