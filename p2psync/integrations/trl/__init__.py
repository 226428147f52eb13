"""Transformers' and TRL's trainers. Only `rollout_func` and `WeightTransfer` need a trainer of TRL's.

- `callback`: `PublishCallback`, which publishes from any Trainer's loop and logs the swarm's metrics.
- `rollouts`: `rollout_func`, which has the swarm generate for GRPOTrainer.
- `generation_settings`: GRPOTrainer's settings as sampling options.
- `logprob_gap`: logs how far quantised workers' logprobs are from the trainer's.
- `weight_transfer`: `WeightTransfer`, for AsyncGRPOTrainer.
- `tokenizer_files`: saves the tokenizer again only when it has changed.

It may import Transformers, `tensors`, `client` and the packages beneath those. It imports `integrations.peft` only for
a PEFT model, and never imports TRL.
"""

from p2psync.system.extras import require

require("trl", "transformers")

from p2psync.integrations.trl.callback import PublishCallback  # noqa: E402
from p2psync.integrations.trl.rollouts import rollout_func  # noqa: E402
from p2psync.integrations.trl.weight_transfer import WeightTransfer  # noqa: E402

__all__ = ["PublishCallback", "WeightTransfer", "rollout_func"]
