"""Whether what an engine has sent fits what it was asked. Nothing here shows that the weights made those tokens."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from p2psync.errors import EngineError
from p2psync.node.scheduling.jobs import SliceAttempt
from p2psync.protocol.records import Position, Term
from p2psync.protocol.rollouts import Alternatives, Delta, Reply, Rollout

_MISFIT = "its rollouts do not fit the request"


def accepted_rollouts(attempt: SliceAttempt, reply: Reply, term: Term) -> list[Rollout]:
    """Returns the rollouts as the client gets them, or raises. `term` is that of the trainer's newest version."""
    request = attempt.slice.request
    sampling = request.sampling
    engine = attempt.engine
    rollouts = reply.opened()
    if len(rollouts) != attempt.slice.samples:
        raise EngineError("it sent the wrong number of rollouts")
    accepted = []
    for rollout, (prompt, _) in zip(rollouts, request.samples(), strict=True):
        _check_position(attempt, rollout.position, term)
        _check_tokens(attempt, rollout.completion_ids, rollout.logprobs, rollout.top_logprobs or [])
        scores = rollout.prompt_logprobs or []
        is_scored = len(scores) == (len(rollout.prompt_ids) - 1 if sampling.prompt_logprobs else 0)
        if prompt.tokens not in (None, rollout.prompt_ids) or not is_scored or not math.isfinite(sum(scores)):
            raise EngineError(_MISFIT)
        # Release 0.1.0 does not say, so the version that its node has reported meanwhile stands in.
        last = rollout.last_position if engine.has_exchanges else engine.report.serving
        last = max(last, rollout.position)
        asked_for = scores if sampling.prompt_logprobs else None
        accepted.append(replace(rollout, node=engine.id, last_position=last, prompt_logprobs=asked_for))
    return accepted


def check_delta(attempt: SliceAttempt, delta: Delta, term: Term) -> None:
    if not attempt.slice.job.terms.is_streamed or delta.sample >= attempt.slice.samples:
        raise EngineError(_MISFIT)
    _check_position(attempt, delta.position, term)
    _check_tokens(attempt, delta.completion_ids, delta.logprobs, delta.top_logprobs)


def _check_position(attempt: SliceAttempt, position: Position, term: Term) -> None:
    if position < attempt.slice.job.oldest:
        raise EngineError(f"it generated with version {position.version}, which is too old")
    if position.term < term and position.version != attempt.serving:
        # Only the version in its report is known to be one that this trainer built on.
        raise EngineError(f"it went on to an earlier trainer's version {position.version}")


def _check_tokens(attempt: SliceAttempt, tokens: list[int], logprobs: list[float], top: Sequence[Alternatives]) -> None:
    sampling = attempt.slice.request.sampling
    has_alternatives = len(top) == (len(tokens) if sampling.top_logprobs else 0)
    if not (len(logprobs) == len(tokens) <= sampling.max_tokens and has_alternatives):
        raise EngineError(_MISFIT)
    if logprobs and not (math.isfinite(sum(logprobs)) and max(logprobs) < 1e-3):
        raise EngineError("its logprobs are positive or not finite")
