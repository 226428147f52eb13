"""Transformers' and TRL's trainers. Only `rollout_func` and `WeightTransfer` need a trainer of TRL's."""

from p2psync.integrations.extras import require

require("trl", "transformers")

from p2psync.integrations.trl.callback import PublishCallback  # noqa: E402
from p2psync.integrations.trl.rollouts import rollout_func  # noqa: E402
from p2psync.integrations.trl.weight_transfer import WeightTransfer  # noqa: E402

__all__ = ["PublishCallback", "WeightTransfer", "rollout_func"]
