"""Whether SGLang can load a version, and whether it can go on from that one to another."""

from collections import Counter

from p2psync.codec.table import Table, describe_misfit
from p2psync.errors import EngineError
from p2psync.integrations.serving.engine import RestartNeeded
from p2psync.integrations.serving.startup_files import ADAPTER_CONFIG, MODEL_CONFIG, StartupFiles, read_config
from p2psync.ipc.lease import Lease
from p2psync.tensors.casting.roundable import roundable
from p2psync.tensors.huggingface.weight_count import count_weights

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


class SglangVersion:
    """The tensors and startup files of the version that SGLang starts with. `SglangEngine` keeps it.

    Making one raises if SGLang cannot load the version exactly.
    """

    def __init__(self, lease: Lease) -> None:
        assert lease.weights is not None
        self._table = lease.weights.table
        self._files = StartupFiles(lease)
        what = f"version {lease.position.version}"
        if ADAPTER_CONFIG in self._table.files:
            raise EngineError(f"{what} is an adapter, which SGLang cannot follow: publish merged weights, or use vLLM")
        self.config = read_config(lease, MODEL_CONFIG)
        dtype = _main_dtype(self._table)
        if dtype is None or self.config.get("quantization_config"):
            raise EngineError(f"{what} is quantised, or not in bf16, fp16 or fp32, and SGLang would alter the weights")
        self.dtype = dtype
        config_text = lease.weights.read_whole(self._table.files[MODEL_CONFIG]).tobytes()
        # SGLang leaves a missing tensor random, and the loader's marks miss a vector or one part of a fused matrix.
        count = count_weights(self._table, config_text)
        if count is not None and (missing := count.missing):
            raise EngineError(f"{what} lacks {missing:,} of the weights that its config needs: publish all tensors")
        self.roundable = roundable(self._table, config_text)
        self.architecture = tuple(self._table.tensors.values()), config_text
        self.vocabulary: int | None = (self.config.get("text_config") or self.config).get("vocab_size")

    def check_takes(self, lease: Lease) -> None:
        """Raises `RestartNeeded` if the running SGLang cannot take the lease's version. A new one may refuse it too."""
        assert lease.weights is not None
        if change := describe_misfit(self._table, lease.weights.table) or self._files.find_change(lease):
            raise RestartNeeded(f"version {lease.position.version} needs SGLang to be started again: {change}")


def _main_dtype(table: Table) -> str | None:
    sizes = Counter[str]()
    for entry in table.tensors.values():
        sizes[entry.dtype] += entry.size
    return _DTYPES.get(max(sizes, key=sizes.__getitem__, default=""))
