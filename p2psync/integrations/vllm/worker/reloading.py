"""Giving a running model all its weights again, through vLLM's own layerwise reload."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from vllm.model_executor.model_loader.reload import layerwise

from p2psync.errors import EngineError
from p2psync.integrations.vllm.worker.derived_tensors import joins_gates, quant_method_name
from p2psync.integrations.vllm.worker.expert_packing import packing_experts

Tensors = Iterable[tuple[str, torch.Tensor]]


class Reloader:
    """Reloads all tensors, changed or not: a fused layer that is given only some of its parts loses the others.

    `SwarmTransferEngine` owns one. It knows whether a reload was cut short, after which only a restart helps.
    """

    def __init__(self) -> None:
        self._is_half_loaded = False

    def reload(self, model: torch.nn.Module, config: Any, tensors: Tensors) -> None:
        _check_reloadable(model)
        self._reload(model, config, tensors, {})

    def reload_draft(self, draft: torch.nn.Module, config: Any, tensors: Tensors, served: torch.nn.Module) -> None:
        """Leaves alone the layers that the draft shares with the served model, such as its embedding and its head.

        A checkpoint may have the draft's own copies of those, which vLLM dropped when it started.
        """
        served_layers = set(served.modules())
        served_parameters = {id(parameter) for parameter in served.parameters()}
        stand_ins: dict[torch.nn.Module, torch.nn.Module] = {}
        with ExitStack() as patches:
            for parent in [layer for layer in draft.modules() if layer not in served_layers]:
                for name, child in list(parent._modules.items()):
                    own = [] if child is None else child.parameters(recurse=False)
                    if child is not None and any(id(parameter) in served_parameters for parameter in own):
                        stand_in = torch.nn.Module()
                        stand_ins[stand_in] = child
                        patches.enter_context(patch.dict(parent._modules, {name: stand_in}))
            self._reload(draft, config, tensors, stand_ins)

    def _reload(
        self, model: Any, config: Any, tensors: Tensors, stand_ins: dict[torch.nn.Module, torch.nn.Module]
    ) -> None:
        if self._is_half_loaded:
            raise EngineError("an earlier update left the model's layers half loaded")
        self._is_half_loaded = True
        with packing_experts(model):
            layerwise.initialize_layerwise_reload(model)
            try:
                for stand_in, shared in stand_ins.items():  # only now, since the reload removes what it does not know
                    _drop_what_is_loaded(stand_in, shared)
                model.load_weights(tensors)
            finally:  # or the next load would go on from where this one failed
                layerwise.finalize_layerwise_reload(model, config)
                self._is_half_loaded = False
        for layer in model.modules():
            # A tied head is loaded with its embedding, so the reload passes over the copy that a CPU has packed of it.
            is_packed = getattr(layer, "cpu_linear", None) is not None
            if is_packed and quant_method_name(layer) == "UnquantizedEmbeddingMethod":
                layer.quant_method.process_weights_after_loading(layer)


def _check_reloadable(model: torch.nn.Module) -> None:
    if hasattr(layerwise, "finalize_model_weights"):  # with which later releases run every hook again
        return
    for layer in model.modules():
        if joins_gates(layer) or (layer is model and hasattr(layer, "process_weights_after_loading")):
            raise EngineError(f"{type(layer).__name__} derives tensors from its weights only as it starts")


def _drop_what_is_loaded(stand_in: torch.nn.Module, shared: torch.nn.Module) -> None:
    """Gives the stand-in an empty parameter for each of the shared layer's, whose loader does nothing."""
    for name, _ in shared.named_parameters(recurse=False):
        empty = torch.nn.Parameter(torch.empty(0), requires_grad=False)
        vars(empty)["weight_loader"] = lambda *_, **__: None
        stand_in.register_parameter(name, empty)
