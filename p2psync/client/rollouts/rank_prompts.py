"""What each rank asks the swarm's engines for, served as one batch."""

from collections.abc import Callable
from itertools import islice

from p2psync.codec.packing import Packed
from p2psync.errors import UsageError
from p2psync.protocol.rollouts import Prompt, Rollout, Sampling


class Order(Packed, frozen=True):
    prompts: list[Prompt]
    sampling: Sampling
    max_lag: int


def serve_together(orders: list[Order], serve: Callable[[Order], list[Rollout]]) -> list[list[Rollout]]:
    """The rollouts of each order. Those with the same prompts and the same seeds share the work."""
    sampling = orders[0].sampling
    max_lag = orders[0].max_lag
    if any((order.sampling, order.max_lag) != (sampling, max_lag) for order in orders):
        raise UsageError("every rank must give generate the same max_lag and sampling options")
    distinct = [order for number, order in enumerate(orders) if order not in orders[:number]]
    rollouts = iter(serve(Order([prompt for order in distinct for prompt in order.prompts], sampling, max_lag)))
    shares = [list(islice(rollouts, len(order.prompts) * sampling.n)) for order in distinct]
    return [shares[distinct.index(order)] for order in orders]
