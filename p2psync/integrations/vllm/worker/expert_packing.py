"""Packing a mixture's experts during a reload, as vLLM does only when it starts.

Their kernel may read a layout of its own, as on a CPU. A reload brings the experts back in the checkpoint's layout,
but skips the kernel's `process_weights_after_loading`, so the kernel would read them as if they were packed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def packing_experts(model: torch.nn.Module) -> Iterator[None]:
    """Packs experts during a layerwise reload in the block. Quantised experts' methods do that by themselves."""
    with ExitStack() as patches:
        for method in [getattr(layer, "quant_method", None) for layer in model.modules()]:
            if type(method).__name__ == "UnquantizedFusedMoEMethod" and getattr(method, "moe_kernel", None):
                patches.enter_context(_packing_after(method))
        yield


def _packing_after(method: Any) -> Any:
    """Packing must come before the reload copies the layer into its old tensors, since it may pad them."""
    process = method.process_weights_after_loading

    def process_and_pack(layer: torch.nn.Module) -> None:
        kernel = method.moe_kernel.fused_experts
        with patch.object(kernel, "process_weights_after_loading", wraps=kernel.process_weights_after_loading) as pack:
            process(layer)
            if not pack.called:  # a later vLLM may do it itself
                pack(layer)

    return patch.object(method, "process_weights_after_loading", process_and_pack)
