"""Joining the prompts of all ranks into one call of `generate`, and splitting the rollouts again."""

from collections.abc import Callable
from itertools import islice

from p2psync.client.rollouts.prompts import PromptSet
from p2psync.errors import UsageError
from p2psync.protocol.rollouts import Rollout


def generate_together(by_rank: list[PromptSet], generate: Callable[[PromptSet], list[Rollout]]) -> list[list[Rollout]]:
    """Return the rollouts of each rank. Ranks with the same prompts and the same seeds share the work."""
    sampling = by_rank[0].sampling
    max_lag = by_rank[0].max_lag
    if any((asked.sampling, asked.max_lag) != (sampling, max_lag) for asked in by_rank):
        raise UsageError("every rank must give generate the same max_lag and sampling options")
    distinct = [asked for rank, asked in enumerate(by_rank) if asked not in by_rank[:rank]]
    prompts = [prompt for asked in distinct for prompt in asked.prompts]
    rollouts = iter(generate(PromptSet(prompts, sampling, max_lag)))
    shares = [list(islice(rollouts, len(asked.prompts) * sampling.n)) for asked in distinct]
    return [shares[distinct.index(asked)] for asked in by_rank]
