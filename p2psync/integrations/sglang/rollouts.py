"""Rollouts from SGLang's /generate."""

from collections.abc import Mapping
from typing import Any

from p2psync.errors import EngineError, UsageError
from p2psync.integrations.sglang.routes import (
    CompletionReply,
    SglangClient,
    TokenizeReply,
    generate_call,
    tokenize_call,
)
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Prompt, Request, Rollout
from p2psync.store.home.home import parse_position


def generate(client: SglangClient, request: Request, config: Mapping[str, Any], serving: Position) -> list[Rollout]:
    """Samples a request's rollouts in one batch. `serving` is the version that SGLang had before this call."""
    sampling = request.sampling
    if sampling.temperature and (sampling.top_k or sampling.top_p < 1):
        raise UsageError("SGLang gives logprobs from before top_k and top_p: leave those out, or use another engine")
    vocabulary = (config.get("text_config") or config).get("vocab_size")
    samples = []
    for prompt in request.prompts:
        tokens = _tokens(client, prompt, vocabulary)
        samples += [(tokens, prompt.seed + number) for number in range(sampling.n)]
    completions = client.ask(generate_call(samples, sampling), list[CompletionReply])
    if len(completions) != len(samples):
        raise EngineError(f"SGLang gave {len(completions)} completions for {len(samples)} samples")
    return [as_rollout(tokens, each, serving) for (tokens, _), each in zip(samples, completions, strict=True)]


def _tokens(client: SglangClient, prompt: Prompt, vocabulary: int | None) -> list[int]:
    tokens = client.ask(tokenize_call(prompt), TokenizeReply).tokens if prompt.tokens is None else prompt.tokens
    if not tokens:
        raise UsageError("a prompt has no tokens")
    if vocabulary is not None and max(tokens) >= vocabulary:  # on a GPU that would end the engine
        raise UsageError(f"a prompt has the token {max(tokens)}, and the model has only {vocabulary}")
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
    oldest = min(positions, default=serving)
    return Rollout(prompt, tokens, logprobs, completion.text, "stop" if reason == "stop" else "length", oldest)
