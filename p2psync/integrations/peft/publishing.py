"""`publish`, which chooses between merged weights and the adapter alone."""

from typing import Any

import torch

from p2psync.client.publisher import Publisher
from p2psync.errors import UsageError
from p2psync.integrations.peft.adapter import publish_adapter
from p2psync.integrations.peft.merging import ADAPTER_ADVICE, obstacle_to_merging, publish_merged
from p2psync.tensors.capturing.model_checks import is_adapted
from p2psync.tensors.partitioned import check_whole_model
from p2psync.tensors.wrappers import has_peft_config, unwrapped


def publish(publisher: Publisher, model: torch.nn.Module, step: int | None = None, *, merge: bool | None = None) -> int:
    """Publish a PEFT model as the next version, and return its number. The model is left exactly as it is.

    Args:
        merge: True for a whole model under the base's names, False for the adapter alone. By default it is merged,
            unless it cannot be, as when the base is quantised.
    """
    check_whole_model(model)
    inner: Any = unwrapped(model)
    if not has_peft_config(inner):
        if is_adapted(inner):
            raise UsageError(
                "only a part of this model is a PEFT model: give get_peft_model the whole, with target_modules that "
                "name layers of that part"
            )
        raise UsageError(f"a {type(inner).__name__} has no PEFT adapter: pass it to publisher.publish")
    obstacle = obstacle_to_merging(inner)
    if merge and obstacle:
        raise UsageError(f"the adapter cannot be merged, as {obstacle}: {ADAPTER_ADVICE}")
    if obstacle or merge is False:
        return publish_adapter(publisher, inner, step)
    return publish_merged(publisher, inner, step)
