"""GRPOTrainer's rollouts, from the swarm's engines."""

from typing import Any, TypeVar

import torch.distributed as dist
from blake3 import blake3

from p2psync.client.arguments import check_count
from p2psync.client.publisher import Publisher
from p2psync.errors import MismatchError, UsageError
from p2psync.integrations.trl.callback import PublishCallback
from p2psync.integrations.trl.generation_settings import check_trainer, sampling_of
from p2psync.integrations.trl.logprob_gap import log_logprob_gap
from p2psync.protocol.rollouts import Rollout

T = TypeVar("T")

_MOST_TRIES = 3  # of one generation, while other versions keep taking the policy's place


def rollout_func(
    publisher: Publisher, max_lag: int = 0, *, batch_size: int | None = None, timeout: float | None = 600.0
) -> "SwarmRollouts":
    """For `GRPOTrainer(rollout_func=...)`, beside a `PublishCallback`. The options are `Publisher.generate`'s."""
    if check_count("max_lag", max_lag):
        raise UsageError(
            "max_lag must be 0 with GRPOTrainer: its loss has no importance weights for a rollout_func's logprobs, "
            "so it would take rollouts of older weights for its own"
        )
    return SwarmRollouts(publisher, batch_size, timeout)


class SwarmRollouts:
    """What `GRPOTrainer` calls, on every rank, for rollouts of exactly the weights that it holds at that moment."""

    def __init__(self, publisher: Publisher, batch_size: int | None, timeout: float | None) -> None:
        self._publisher = publisher
        self._batch_size = batch_size
        self._timeout = timeout
        self._calls: dict[bool, tuple[int, int]] = {}  # in training and not: the last call's step, and number in it

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """TRL has repeated each prompt for its group already, so each gets one rollout."""
        sampling = sampling_of(trainer)
        # The trainer's own tokens: it may have a chat template, and options for it, that the workers lack.
        everyone, own = _gathered(trainer._tokenize_prompts(prompts)[0])
        rollouts = self._generate_on_policy(trainer, everyone, sampling)[own]
        if self._publisher.quantize is not None:
            log_logprob_gap(trainer, rollouts, sampling)
        return {
            "prompt_ids": [rollout.prompt_ids for rollout in rollouts],
            "completion_ids": [rollout.completion_ids for rollout in rollouts],
            "logprobs": [rollout.logprobs for rollout in rollouts],
            "p2psync_version": [rollout.version for rollout in rollouts],
            "p2psync_node": [rollout.node for rollout in rollouts],
        }

    def check_trainer(self, trainer: Any) -> None:
        """`PublishCallback` calls it as the trainer is built, so that a run fails before it has begun."""
        self._callback_of(trainer)
        check_trainer(trainer)

    def _generate_on_policy(self, trainer: Any, prompts: list[list[int]], sampling: dict[str, Any]) -> list[Rollout]:
        callback = self._callback_of(trainer)
        seed = self._next_seed(trainer)
        for number in range(_MOST_TRIES):
            callback.catch_up(trainer.model, trainer.processing_class, trainer.state.global_step, always=number > 0)
            rollouts = self._publisher.generate(
                prompts, seed=seed, batch_size=self._batch_size, timeout=self._timeout, **sampling
            )
            if not self._was_overtaken(rollouts):
                return rollouts
        raise MismatchError(
            f"another version took the policy's place during each of {_MOST_TRIES} tries to generate: "
            "stop whatever else publishes or rolls back in the trainer's home"
        )

    def _was_overtaken(self, rollouts: list[Rollout]) -> bool:
        """Whether an engine may have used a later version than the policy's, such as a rollback. All ranks agree.

        A worker of release 0.1.0 names only the oldest weights that made a rollout. But no engine can have a version
        before the trainer's node has reserved its number.
        """
        version = self._publisher.version
        is_last = self._publisher.status()["reserved"] <= version
        is_policy = all(rollout.version == version for rollout in rollouts)
        return not all(_gathered([is_last and is_policy])[0])

    def _callback_of(self, trainer: Any) -> PublishCallback:
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, PublishCallback) and callback.publisher is self._publisher:
                return callback
        raise UsageError("the workers would never get new weights: give the trainer a PublishCallback(publisher) too")

    def _next_seed(self, trainer: Any) -> int:
        """Returns a new seed. The sequence is the same after a resume, and with or without evaluation between steps."""
        step = trainer.state.global_step
        is_training = trainer.model.training
        last_step, last_number = self._calls.get(is_training, (None, 0))
        number = last_number + 1 if step == last_step else 0
        self._calls[is_training] = step, number
        return int.from_bytes(blake3(repr((trainer.args.seed, is_training, step, number)).encode()).digest(7))


def _gathered(items: list[T]) -> tuple[list[T], slice]:
    """The items of all ranks, and where this rank's are among them."""
    if not (dist.is_available() and dist.is_initialized()):
        return items, slice(None)
    shares: list[list[T]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(shares, items)
    start = sum(map(len, shares[: dist.get_rank()]))
    return [item for share in shares for item in share], slice(start, start + len(items))
