"""Where this host stands in a vLLM that has several, and which layers a pipeline leaves to the others."""

from itertools import accumulate, groupby
from typing import Any

from p2psync.client.local.session import Session
from p2psync.codec.shares import NO_TENSORS
from p2psync.errors import UsageError
from p2psync.integrations.serving.engine import ShareNeeded
from p2psync.integrations.serving.startup_files import read_config
from p2psync.integrations.vllm.command import LOOPBACK, VllmCommand
from p2psync.ipc.lease import Lease
from p2psync.options.checks import check_only
from p2psync.store.home.home import Home
from p2psync.tensors.huggingface.config_json import CONFIG

_DEFAULT_MASTER_PORT = 29501  # vLLM's
_LINK_PORT_OFFSET = 2  # vLLM's weight cache takes the port in between
_PARTITION_VARIABLE = "VLLM_PP_LAYER_PARTITION"
# Of the decoder's layers. A vision tower has layers too, and a model with other names is held whole.
_LAYER_PREFIXES = ("model.layers.", "model.language_model.layers.", "language_model.model.layers.")


class HostLayout:
    """Reads a command's flags for several hosts. Without them, this host is the only one."""

    def __init__(self, command: VllmCommand) -> None:
        self.count = command.number("--nnodes", 1)
        self.rank = command.number("--node-rank", 0)
        if not 0 <= self.rank < self.count:
            raise UsageError(f"vLLM's --node-rank must be below its --nnodes, which is {self.count}")
        port = command.number("--master-port", _DEFAULT_MASTER_PORT) + _LINK_PORT_OFFSET
        self.link_address = command.value("--master-addr") or LOOPBACK, port
        self._stages = command.number("--pipeline-parallel-size", 1)
        self._partition = command.variable(_PARTITION_VARIABLE)
        # vLLM numbers its workers by replica and then by stage, and gives each host an equal run of them.
        places = command.number("--data-parallel-size", 1) * self._stages
        first = self.rank * places // self.count
        stop = -(-(self.rank + 1) * places // self.count)
        self._own_stages = {place % self._stages for place in range(first, stop)}

    @property
    def name(self) -> str:
        return f"host {self.rank}"

    def first_share(self, home: Home) -> tuple[str, ...] | None:
        """Returns what the node holds before any config is known: what it held last, or else only the side files."""
        if len(self._own_stages) == self._stages:
            return None
        stored = home.share().share
        return NO_TENSORS if stored is None else stored.globs

    def absent_layers(self, lease: Lease) -> list[int]:
        """Returns the layers of the lease's version that other hosts run."""
        if len(self._own_stages) == self._stages:
            return []
        edges = [0, *accumulate(self._layers_by_stage(_count_layers(read_config(lease, CONFIG))))]
        others = (stage for stage in range(self._stages) if stage not in self._own_stages)
        return [layer for stage in others for layer in range(edges[stage], edges[stage + 1])]

    def check_share(self, session: Session, lease: Lease) -> None:
        """Raises `ShareNeeded` unless the node holds just what this host needs of the lease's version."""
        wanted = _globs_without(self.absent_layers(lease))
        if tuple(session.status().only or ()) != (wanted or ()):
            raise ShareNeeded(wanted)

    def _layers_by_stage(self, layers: int) -> list[int]:
        """As vLLM shares them out: any that are left over go to the stages before the last."""
        if self._partition is None:
            each, left_over = divmod(layers, self._stages)
            return [each + (0 < self._stages - 1 - stage <= left_over) for stage in range(self._stages)]
        counts = [int(text) if text.strip().isdecimal() else -1 for text in self._partition.split(",")]
        if len(counts) != self._stages or sum(counts) != layers or min(counts) < 0:
            raise UsageError(f"{_PARTITION_VARIABLE} must share {layers} layers out among {self._stages} stages")
        return counts


def _count_layers(config: dict[str, Any]) -> int:
    """Returns 0 for a config that does not say, so that no layer is left out."""
    text = config.get("text_config")
    count = (text if isinstance(text, dict) else config).get("num_hidden_layers")
    return count if isinstance(count, int) and 0 < count < 10_000 else 0


def _globs_without(layers: list[int]) -> tuple[str, ...] | None:
    by_tens = groupby(layers, lambda layer: layer // 10)
    numbers = [f"{tens or ''}[{''.join(str(layer % 10) for layer in own)}]" for tens, own in by_tens]
    return check_only([f"!{prefix}{number}.*" for prefix in _LAYER_PREFIXES for number in numbers] or None)
