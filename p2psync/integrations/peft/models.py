"""Looking into a PEFT model: its base and its tensors."""

from typing import Any

import torch
from peft import PeftMixedModel, PeftModel
from peft.tuners.tuners_utils import BaseTuner


def base_of(model: Any) -> Any:
    """Returns the base model, with the adapter's layers still in it. `add_adapter` puts no PeftModel around one."""
    if isinstance(model, PeftModel):
        return model.get_base_model()
    tuner = model.base_model if isinstance(model, PeftMixedModel) else model
    return tuner.model if isinstance(tuner, BaseTuner) else model


def is_narrow(weight: torch.Tensor) -> bool:
    """Whether a weight is quantised: it is of integers, or has fewer than 16 bits."""
    return not weight.is_floating_point() or weight.element_size() < 2


def whole_copy(tensor: Any) -> torch.Tensor:
    """Returns a detached copy on the tensor's device. All ranks must call it for a DTensor, which it gathers."""
    whole: torch.Tensor = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()
    return torch.nn.Parameter(whole, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else whole
