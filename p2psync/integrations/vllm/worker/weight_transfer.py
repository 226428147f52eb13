"""vLLM's weight-transfer backend, which writes a version from the node's memory into one worker's model."""

import logging
import re
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo

from p2psync.codec.dtypes import CASTABLE
from p2psync.codec.pool import available_threads
from p2psync.errors import EngineError
from p2psync.integrations.serving.shared_lease import LentVersion, run_offered_task
from p2psync.integrations.vllm.messages import WorkerResult, WorkerTask
from p2psync.integrations.vllm.placement import Placement, TensorUpdate
from p2psync.integrations.vllm.version_checks import find_rounded
from p2psync.integrations.vllm.worker.derived_tensors import describe_derived
from p2psync.integrations.vllm.worker.first_parameters import with_first_parameters
from p2psync.integrations.vllm.worker.reloading import Reloader
from p2psync.integrations.vllm.worker.version_tensors import VersionTensors
from p2psync.tensors.casting.roundable import roundable
from p2psync.tensors.huggingface.config_json import CONFIG

logger = logging.getLogger("vllm.p2psync")

_DECODER_LAYER = re.compile(r"(?:model\.|language_model\.)*layers\.([0-9]+)\.")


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

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._placement: Placement | None = None
        self._reloader = Reloader()
        self._served_model = self.model  # for a draft's task, vLLM makes `model` the draft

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
                    _check_layers(self.model, task.absent_layers)
                    result = WorkerResult(rounded=self._check_dtypes(version))
                case "place":
                    result = WorkerResult(why_dense=self._find_placement(version))
                case "sparse":
                    if self._placement is None or not self._placement.is_valid():
                        raise EngineError("the model's parameters have moved")
                    _write_in_place(self._placement, version)
                case "dense":
                    self._reloader.reload(self.model, self.model_config, version.tensors())
                case "draft":
                    self._reloader.reload_draft(self.model, self.model_config, version.tensors(), self._served_model)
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
        allowed = roundable(version.table, version.file(CONFIG)) if rounded else {}
        for name, held_as in rounded.items():
            if name not in allowed or CASTABLE[allowed[name]] != held_as:
                raise EngineError(f"it would round {name!r} from {CASTABLE[version.entries[name].dtype]} to {held_as}")
        return {name: allowed[name] for name in rounded}

    def _find_placement(self, version: VersionTensors) -> str | None:
        """Finds where the version, which the model must hold, lies in the parameters.

        Returns None on success. Otherwise it returns why not, and the model may have been altered.
        """
        if reason := describe_derived(self.model):
            return reason
        try:
            with with_first_parameters(self.model):
                self._placement = Placement(self.model, self.model.load_weights, dict(version.tensors()))
        except Exception as error:  # a loader may do anything
            return str(error) or repr(error)
        return None


def _check_layers(model: torch.nn.Module, absent: list[int]) -> None:
    """Raises if the worker runs a layer that its host's node does not hold. With quantised weights, vLLM would not."""
    for name, _ in model.named_parameters():
        layer = _DECODER_LAYER.match(name)
        if layer and int(layer[1]) in absent:
            raise EngineError(f"it has put layer {layer[1]} on another host than its flags and the config imply")


def _write_in_place(placement: Placement, version: VersionTensors) -> None:
    updates: dict[str, TensorUpdate] = {}
    for name, entry in version.entries.items():
        if name in placement:  # if not, it is another worker's, or tied
            steps = version.changes_to(entry)
            updates[name] = version.tensor(entry) if steps is None else steps
    placement.write(updates, available_threads())
