"""Models and tensors that DeepSpeed ZeRO-3 or FSDP1 has cut up. Unlike DTensors, the parts do not say where they go."""

import torch

from p2psync.errors import UsageError
from p2psync.tensors.signable import FSDP1_CURE, ZERO3_CURE


def check_whole_model(model: torch.nn.Module) -> None:
    """Talks to no other rank, so it can come before `state_dict`, which under FSDP1 does."""
    for path, module in model.named_modules():
        # FSDP1 takes such a layer's parameters away, so there would be none left to show it.
        if vars(module).get("_fsdp_use_orig_params") is False:
            raise UsageError(f"FSDP1 keeps this model's parameters as flat shards: {FSDP1_CURE}")
        for name, parameter in module._parameters.items():
            check_whole_tensor(f"{path}.{name}".removeprefix("."), parameter)


def check_whole_tensor(name: object, tensor: object) -> None:
    """Before `detach`, which drops the marks that this reads."""
    if not isinstance(tensor, torch.Tensor):
        return
    marks = vars(tensor)
    if marks.get("_fsdp_flattened") or type(tensor).__name__ == "ShardedTensor":
        raise UsageError(f"FSDP1 keeps parameters such as {name!r} as flat shards: {FSDP1_CURE}")
    if "ds_id" in marks and marks.get("ds_shape") != tensor.shape:
        raise UsageError(f"DeepSpeed ZeRO-3 leaves parameters such as {name!r} empty between steps: {ZERO3_CURE}")
