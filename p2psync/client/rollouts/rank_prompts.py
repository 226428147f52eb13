"""Joining the prompts of all ranks into one call of `generate`, and splitting the rollouts again."""

from collections.abc import Callable
from itertools import islice

from msgspec.structs import replace

from p2psync.client.rollouts.prompts import PromptSet
from p2psync.errors import UsageError
from p2psync.protocol.rollouts import Request, Rollout


def generate_together(by_rank: list[PromptSet], generate: Callable[[PromptSet], list[Rollout]]) -> list[list[Rollout]]:
    """Return the rollouts of each rank. Ranks with the same prompts and the same seeds share the work."""
    first = by_rank[0]
    sampling = first.request.sampling
    if any((asked.request.sampling, asked.max_lag) != (sampling, first.max_lag) for asked in by_rank):
        raise UsageError("every rank must give generate the same max_lag and sampling options")
    requests = [asked.request for asked in by_rank]
    distinct = [request for rank, request in enumerate(requests) if request not in requests[:rank]]
    prompts = [prompt for request in distinct for prompt in request.prompts]
    joined = Request(prompts, sampling, may_share_batch=all(request.may_share_batch for request in distinct))
    rollouts = iter(generate(replace(first, request=joined)))
    shares = [list(islice(rollouts, request.sample_count)) for request in distinct]
    return [shares[distinct.index(request)] for request in requests]
