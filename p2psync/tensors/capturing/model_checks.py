"""Refusing to publish a Module whose state dict is not the model: one that is cut up, or has a PEFT adapter."""

import sys

import torch

from p2psync.errors import UsageError
from p2psync.tensors.capturing.version_checks import PEFT_CURE
from p2psync.tensors.huggingface.config_files import has_config
from p2psync.tensors.partitioned import check_whole_model
from p2psync.tensors.wrappers import unwrapped


def check_publishable(weights: object) -> None:
    """Raises for such a Module, and passes anything else. Each rank calls it with the live weights of `publish`."""
    if not isinstance(weights, torch.nn.Module):
        return
    check_whole_model(weights, takes_zero3=True)
    if is_adapted(weights):
        raise UsageError(
            "this model has a PEFT adapter, and under PEFT's names its tensors would load as a random model: "
            f"{PEFT_CURE}. For workers that apply to a PEFT model of their own, publish model.state_dict()"
        )


def is_adapted(model: torch.nn.Module) -> bool:
    """Whether it is a PEFT model, or has PEFT's layers where its config describes plain ones."""
    if sys.modules.get("peft") is None:  # slow to import, and whoever has an adapter has done that
        return False
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

    wrappers = PeftModel, PeftMixedModel, BaseTuner
    inner = unwrapped(model)
    if isinstance(inner, wrappers):
        return True
    return has_config(inner) and any(isinstance(module, (BaseTunerLayer, *wrappers)) for module in model.modules())
