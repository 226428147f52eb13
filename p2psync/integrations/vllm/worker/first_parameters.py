"""A model's parameters as its loader first saw them, over the memory in which they now lie.

After a load, a quantised layer or a mixture replaces its parameters by plain ones, which have no loaders and may be
transposed. `load_weights` can be traced only with the first ones.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from vllm.model_executor.model_loader.reload import layerwise, sanitize

from p2psync.integrations.vllm.placement import NotPlainError


@contextmanager
def with_first_parameters(model: torch.nn.Module) -> Iterator[None]:
    """Raises `NotPlainError` if a parameter no longer has the size and the dtype that it was made with."""
    with ExitStack() as patches:
        for path, layer in model.named_modules():
            if getattr(layer, "quant_method", None) is None:
                continue
            recorded, _ = layerwise.get_layerwise_info(layer).restore_metadata  # on the meta device, for reloads
            first = {
                name: _like(sanitize.restore_layer_refs(recorded[name], layer), parameter, f"{path}.{name}")
                for name, parameter in layer.named_parameters(recurse=False)
                if name in recorded and _is_replaced(parameter, recorded[name])
            }
            patches.enter_context(patch.dict(layer._parameters, first))
        yield


def _is_replaced(parameter: torch.Tensor, recorded: torch.Tensor) -> bool:
    has_same_form = type(parameter) is type(recorded) and parameter.stride() == recorded.stride()
    return not (has_same_form and vars(parameter).keys() >= vars(recorded).keys())


def _like(recorded: torch.Tensor, parameter: torch.Tensor, name: str) -> torch.Tensor:
    """Returns a view of the parameter with the recorded one's class, attributes and shape."""
    view = parameter.data
    if view.ndim == 2 and view.stride(0) < view.stride(1):
        view = view.t()
    if (view.shape, view.dtype) != (recorded.shape, recorded.dtype):
        raise NotPlainError(f"{name!r} is repacked after it is loaded")
    view.__class__ = type(recorded)
    vars(view).update(vars(recorded))
    return view
