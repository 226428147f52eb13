"""Models whose state dict is not the model, and so must not be signed."""

import torch

from p2psync.errors import UsageError


def check_publishable(weights: object) -> None:
    """Each rank calls this with whatever its caller gave to `publish`, unless that is a checkpoint."""
    if isinstance(weights, torch.nn.Module) and any(hasattr(parameter, "ds_id") for parameter in weights.parameters()):
        raise UsageError("DeepSpeed ZeRO-3 leaves a model's parameters empty between steps: use ZeRO-2 or FSDP2")
