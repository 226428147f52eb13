"""Whether SGLang can load a version, and whether it can go on from that one to another."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from p2psync.codec.table import Table, describe_misfit
from p2psync.errors import EngineError
from p2psync.integrations.serving.engine import RestartNeeded
from p2psync.integrations.serving.startup_files import StartupFiles, read_config
from p2psync.ipc.lease import Lease
from p2psync.tensors.casting.roundable import roundable
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG, CONFIG, QUANTISATION, states_quantisation
from p2psync.tensors.huggingface.weight_count import count_weights
from p2psync.tensors.quantising.formats import FP8_BLOCK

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
        self.config = read_config(lease, CONFIG)
        self.is_block_fp8 = _is_block_fp8(self.config)
        dtype = _main_dtype(self._table, self.is_block_fp8)
        if dtype is None or (states_quantisation(self.config) and not self.is_block_fp8):
            raise EngineError(
                f"{what} is quantised in a way that SGLang cannot reload, or is not in bf16, fp16 or fp32: "
                "publish with quantize='fp8-block' or unquantised, or use vLLM"
            )
        self.dtype = dtype
        config_text = lease.weights.read_whole(self._table.files[CONFIG]).tobytes()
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


def _is_block_fp8(config: Mapping[str, Any]) -> bool:
    settings = config.get(QUANTISATION)
    wanted = {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
    return isinstance(settings, dict) and all(settings.get(key) == value for key, value in wanted.items())


def _main_dtype(table: Table, is_block_fp8: bool) -> str | None:
    """Returns the dtype that SGLang must compute in: that of most of the bytes, apart from fp8 and its scales."""
    sizes = Counter[str]()
    for entry in table.tensors.values():
        if not (is_block_fp8 and (entry.dtype == "F8_E4M3" or entry.name.endswith("_scale_inv"))):
            sizes[entry.dtype] += entry.size
    return _DTYPES.get(max(sizes, key=sizes.__getitem__, default=""))
