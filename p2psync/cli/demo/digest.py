"""A hash of a live model that shares no code with the sync that it checks."""

import hashlib

import torch


def model_digest(model: torch.nn.Module) -> str:
    """SHA-256 of the model's state, with its parameters in bf16."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict(keep_vars=True).items()):
        is_cast = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
        values = tensor.detach().to(torch.bfloat16 if is_cast else tensor.dtype).flatten()
        digest.update(name.encode())
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()
