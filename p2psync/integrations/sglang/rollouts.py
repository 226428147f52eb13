"""Rollouts from SGLang's /generate."""

from typing import NamedTuple

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.generation.prompt_tokens import blaming_prompt, check_tokens
from p2psync.integrations.sglang.routes import (
    CompletionReply,
    SampleToDraw,
    SglangClient,
    TokenizeReply,
    generate_call,
    tokenize_call,
)
from p2psync.protocol.records import Position
from p2psync.protocol.request_checks import has_images
from p2psync.protocol.rollouts import Prompt, Request, Rollout, Sampling
from p2psync.store.home.home import parse_position


class ModelLimits(NamedTuple):
    """What SGLang's model takes. Each is None or 0 if it is not known."""

    vocabulary: int | None
    context: int


def generate(
    client: SglangClient, request: Request, limits: ModelLimits, serving: Position, asker: Asker
) -> list[Rollout]:
    """Samples a request's rollouts in one batch, with no stream. `serving` is what SGLang had before this call."""
    sampling = request.sampling
    if sampling.truncates:
        raise UsageError(
            "SGLang gives logprobs from before top_k, top_p and min_p: leave those out, or use another engine"
        )
    if limits.vocabulary is not None and max(sampling.stop_token_ids, default=0) >= limits.vocabulary:
        raise UsageError(f"stop_token_ids must be below {limits.vocabulary:,}, or SGLang may end")
    samples = []
    for index, prompt in enumerate(request.prompts):
        with blaming_prompt(index):
            tokens = _tokens(client, prompt, sampling, limits)
        room = limits.context - len(tokens) if request.ends_at_context and limits.context else sampling.max_tokens
        length = min(sampling.max_tokens, room)
        samples += [SampleToDraw(tokens, prompt.seed + number, length) for number in range(sampling.n)]
    completions = client.ask(generate_call(samples, sampling), list[CompletionReply], asker)
    if len(completions) != len(samples):
        raise EngineError(f"SGLang gave {len(completions)} completions for {len(samples)} samples")
    return [as_rollout(sample.prompt, each, serving) for sample, each in zip(samples, completions, strict=True)]


def _tokens(client: SglangClient, prompt: Prompt, sampling: Sampling, limits: ModelLimits) -> list[int]:
    if has_images(prompt.messages):
        raise UsageError("rollouts from SGLang take no images: serve with vLLM")
    tokens = prompt.tokens
    if tokens is None:
        tokens = client.ask(tokenize_call(prompt, sampling), TokenizeReply).tokens
    check_tokens(tokens, limits.vocabulary)
    if 0 < limits.context <= len(tokens):
        raise UsageError(f"a prompt of {len(tokens):,} tokens fills the model's context of {limits.context:,}")
    return tokens


def as_rollout(prompt: list[int], completion: CompletionReply, serving: Position) -> Rollout:
    meta = completion.meta_info
    reason = meta.finish_reason.type
    drawn = meta.output_token_logprobs
    if reason not in ("stop", "length") or not drawn:
        raise EngineError(f"SGLang gave up a rollout: {meta.finish_reason.message or reason!r}")
    try:
        positions = [parse_position(span.version) for span in meta.weight_versions if span.end > span.start]
    except ValueError:
        raise EngineError("SGLang names a weight version that is not p2psync's: something else updates it") from None
    tokens = [token for _, token, _ in drawn]
    logprobs = [logprob for logprob, _, _ in drawn]
    likeliest = [
        [(token, value) for value, token, _ in place if value is not None] for place in meta.output_top_logprobs
    ]
    of_prompt = [logprob or 0.0 for logprob, _, _ in meta.input_token_logprobs[1:]]
    return Rollout(
        *(prompt, tokens, logprobs, completion.text, "stop" if reason == "stop" else "length"),
        position=min(positions, default=serving),
        last_position=max(positions, default=serving),
        prompt_logprobs=of_prompt if len(meta.input_token_logprobs) == len(prompt) > 1 else None,
        top_logprobs=likeliest or None,
    )
