"""vLLM's weight-transfer backend, which writes a version from the node's memory into one worker's model."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from p2psync.codec.dtypes import CASTABLE
from p2psync.codec.pool import available_threads
from p2psync.errors import EngineError
from p2psync.integrations.serving.shared_lease import LentVersion, run_offered_task
from p2psync.integrations.serving.startup_files import MODEL_CONFIG
from p2psync.integrations.vllm.messages import WorkerResult, WorkerTask
from p2psync.integrations.vllm.placement import Placement, TensorUpdate
from p2psync.integrations.vllm.version_checks import find_rounded
from p2psync.integrations.vllm.worker.expert_packing import packing_experts
from p2psync.integrations.vllm.worker.version_tensors import VersionTensors
from p2psync.tensors.casting.roundable import roundable

logger = logging.getLogger("vllm.p2psync")

# These compute from their parameters as they are, and keep nothing that is derived from them.
_PLAIN_METHODS = ("NoneType", "UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_PLAIN_ATTENTION = ("Attention", "MMEncoderAttention")


@dataclass
class _InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    """Empty, since the backend needs no set-up."""


@dataclass
class _UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    """Empty, so whoever can make vLLM update cannot choose what it loads."""


class SwarmTransferEngine(WeightTransferEngine):  # type: ignore[misc]
    """Does each `WorkerTask` from `serve` to this worker's share of the model. vLLM makes one in each worker.

    It keeps the placement that a "place" task has found, for the sparse updates that follow.
    """

    init_info_cls = _InitInfo
    update_info_cls = _UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._placement: Placement | None = None
        self._is_half_loaded = False

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Replaces vLLM's own method, which also waits for an accelerator that a CPU build lacks."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        run_offered_task(self._perform, WorkerTask, logger)

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        pass

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        pass

    def _perform(self, lent: LentVersion, task: WorkerTask) -> WorkerResult:
        version = VersionTensors(lent, task.names)
        result = WorkerResult()
        with torch.no_grad():
            match task.action:
                case "check":
                    result = WorkerResult(rounded=self._check_dtypes(version))
                case "place":
                    result = WorkerResult(why_dense=self._find_placement(version))
                case "sparse":
                    if self._placement is None or not self._placement.is_valid():
                        raise EngineError("the model's parameters have moved")
                    _write_in_place(self._placement, version)
                case "dense":
                    self._load_densely(version)
        if self.device.type != "cpu":
            torch.accelerator.synchronize()  # the node's memory may change once the lease ends
        return result

    def _check_dtypes(self, version: VersionTensors) -> dict[str, str]:
        """Returns the tensors that vLLM holds rounded, if it may: those that the swarm's own cast has spared."""
        if self.model_config.quantization:
            return {}
        dtype = str(self.model_config.dtype).removeprefix("torch.")
        own = [*self.model.named_parameters(), *self.model.named_buffers()]
        held = {name: str(each.dtype).removeprefix("torch.") for name, each in own}
        rounded = find_rounded(version.entries, held, dtype)
        allowed = roundable(version.table, version.file(MODEL_CONFIG)) if rounded else {}
        for name, held_as in rounded.items():
            if name not in allowed or CASTABLE[allowed[name]] != held_as:
                raise EngineError(f"it would round {name!r} from {CASTABLE[version.entries[name].dtype]} to {held_as}")
        return {name: allowed[name] for name in rounded}

    def _load_densely(self, version: VersionTensors) -> None:
        """Reloads all tensors, changed or not: a fused layer that is given only some of its parts loses the others."""
        if hasattr(self.model, "process_weights_after_loading"):  # which vLLM's reload does not run again
            raise EngineError(f"{type(self.model).__name__} derives tensors from its weights only as it starts")
        if self._is_half_loaded:
            raise EngineError("an earlier update left the model's layers half loaded")
        self._is_half_loaded = True
        with packing_experts(self.model):
            initialize_layerwise_reload(self.model)
            try:
                self.model.load_weights(version.tensors())
            finally:  # or the next load would go on from where this one failed
                finalize_layerwise_reload(self.model, self.model_config)
                self._is_half_loaded = False
        for layer in self.model.modules():
            # A tied head is loaded with its embedding, so the reload passes over the copy that a CPU has packed of it.
            if hasattr(layer, "cpu_linear") and _quant_method_name(layer) == "UnquantizedEmbeddingMethod":
                layer.quant_method.process_weights_after_loading(layer)

    def _find_placement(self, version: VersionTensors) -> str | None:
        """Finds where the version, which the model must hold, lies in the parameters.

        Returns None on success. Otherwise it returns why not, and the model may have been altered.
        """
        if reason := _what_is_derived(self.model):
            return reason
        try:
            self._placement = Placement(self.model, self.model.load_weights, dict(version.tensors()))
        except Exception as error:  # a loader may do anything
            return str(error) or repr(error)
        return None


def _write_in_place(placement: Placement, version: VersionTensors) -> None:
    updates: dict[str, TensorUpdate] = {}
    for name, entry in version.entries.items():
        if name in placement:  # if not, it is another worker's, or tied
            steps = version.changes_to(entry)
            updates[name] = version.tensor(entry) if steps is None else steps
    placement.write(updates, available_threads())


def _what_is_derived(model: torch.nn.Module) -> str | None:
    """Describes a layer that may keep a repacked copy of its weights, if any does.

    A write in place would miss that copy, and nothing but the model's output would show it.
    """
    for name, layer in model.named_modules():
        if (method := _quant_method_name(layer)) not in _PLAIN_METHODS:
            return f"{name!r} uses {method}"
        if getattr(layer, "cpu_linear", torch.nn.functional.linear) is not torch.nn.functional.linear:
            return "vLLM may repack weights on a CPU"
        has_sinks = getattr(getattr(layer, "impl", None), "sinks", None) is not None  # some kernels keep a cast copy
        is_plain_attention = type(layer).__name__ in _PLAIN_ATTENTION and not has_sinks
        if hasattr(layer, "process_weights_after_loading") and not is_plain_attention:
            return f"{type(layer).__name__} derives tensors from its weights"
    return None


def _quant_method_name(layer: torch.nn.Module) -> str:
    return type(getattr(layer, "quant_method", None)).__name__
