"""What SGLang may be started with: the user's command, and the version that it is to serve."""

import argparse
import ipaddress
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from p2psync.client.local.session import Lease
from p2psync.codec.table import Table, describe_misfit
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.serving.configs import ADAPTER_CONFIG, MODEL_CONFIG, read_config
from p2psync.integrations.sglang.handover import LOADER

_OLDEST, _TOO_NEW = (0, 5, 23), (0, 6)
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_IDLE_CONFIG_KEYS = {"transformers_version", "use_cache", "_name_or_path", "dtype", "torch_dtype"}

_ALTERS = "SGLang would alter the weights"
_ONE_GROUP = "only the workers of one tensor-parallel group on this host can be updated together"
_OLD_CACHE = "a cache outside SGLang would answer for old weights"
_PLAIN_HTTP = "p2psync drives SGLang over plain HTTP, through one process"

# By the names of SGLang's settings: the one value that works, and why no other does.
FIXED: dict[str, tuple[object, str]] = {
    "quantization": (None, _ALTERS),
    "modelopt_quant": (None, _ALTERS),
    "dp_size": (1, _ONE_GROUP),
    "pp_size": (1, _ONE_GROUP),
    "nnodes": (1, _ONE_GROUP),
    "disaggregation_mode": ("null", _ONE_GROUP),
    "speculative_algorithm": (None, "a draft model would not follow the swarm"),
    "weight_cache_mode": ("off", "SGLang cannot update weights that it shares"),
    "hicache_storage_backend": (None, _OLD_CACHE),
    "enable_lmcache": (False, _OLD_CACHE),
    "tokenizer_worker_num": (1, _PLAIN_HTTP),
    "ssl_certfile": (None, _PLAIN_HTTP),
    "grpc_mode": (False, _PLAIN_HTTP),
    "smg_grpc_mode": (False, _PLAIN_HTTP),
}
FIXED_FOR_ROLLOUTS: dict[str, tuple[object, str]] = {
    "preferred_sampling_params": (None, "rollouts must be sampled as the trainer asks"),
    "enable_watermark": (False, "rollouts must be sampled as the trainer asks"),
    "allow_auto_truncate": (False, "a rollout must be of its whole prompt"),
    "skip_tokenizer_init": (False, "rollouts need the tokenizer"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"in SGLang's command, {message}")


class Command:
    """Read with argparse, as SGLang reads it, so that abbreviations and repeated flags mean the same."""

    def __init__(self, words: list[str]) -> None:
        parser = _Parser(add_help=False)
        parser.add_argument("--host", default="127.0.0.1")
        parser.add_argument("--port", type=int, default=30000)
        parser.add_argument("--dtype", default="auto")
        parser.add_argument("--custom-weight-loader", nargs="*", default=[])
        for flag in ("--api-key", "--admin-api-key", "--config"):
            parser.add_argument(flag)
        long_names = {"dp_size": ["--data-parallel-size"], "pp_size": ["--pipeline-parallel-size"]}
        for name, (value, _) in (FIXED | FIXED_FOR_ROLLOUTS).items():
            flags = [_flag(name), *long_names.get(name, [])]
            if value is False:
                parser.add_argument(*flags, action="store_true")
            else:
                parser.add_argument(*flags, default=value, type=int if value == 1 else str)
        self._words, self.given = words, parser.parse_known_args(words[1:])[0]
        if self.given.config is not None:
            raise UsageError("p2psync cannot see into SGLang's --config: give those settings as flags")
        if not 0 < self.given.port < 65536:
            raise UsageError(f"SGLang's --port must be from 1 to 65535, not {self.given.port}")
        if not _is_loopback(self.given.host) and not self.given.api_key:
            raise UsageError(
                f"whoever reaches SGLang on {self.given.host!r} could replace its weights: give it an --api-key too"
            )
        check_settings(vars(self.given), takes_rollouts=False)

    def words(self, dtype: str, label: str) -> list[str]:
        """The dtype is always stated, because SGLang's own choice for fp32 weights is fp16."""
        if _DTYPE_ALIASES.get(self.given.dtype, self.given.dtype) not in ("auto", dtype):
            raise EngineError(f"the swarm's weights are {dtype}, and --dtype {self.given.dtype} would alter them")
        loaders = [*self.given.custom_weight_loader, LOADER]
        return [*self._words, "--dtype", dtype, "--weight-version", label, "--custom-weight-loader", *loaders]


def check_settings(settings: Mapping[str, Any], takes_rollouts: bool) -> None:
    for name, (value, why) in (FIXED | FIXED_FOR_ROLLOUTS if takes_rollouts else FIXED).items():
        if settings.get(name, value) != value:
            raise UsageError(f"SGLang's {_flag(name)} cannot be used here: {why}")


def check_release(release: str) -> None:
    numbers = tuple(int(part) for part in release.partition("+")[0].split(".")[:3] if part.isdecimal())
    if not _OLDEST <= numbers < _TOO_NEW:
        raise EngineError(f"SGLang {release} is not supported: install 0.5.23 or a later 0.5")


@dataclass(frozen=True)
class Model:
    """What SGLang reads only when it starts."""

    table: Table
    config: dict[str, Any]
    dtype: str

    @classmethod
    def of(cls, lease: Lease) -> "Model":
        assert lease.weights is not None
        table, what = lease.weights.table, f"version {lease.position.version}"
        if ADAPTER_CONFIG in table.files:
            raise EngineError(f"{what} is an adapter, which SGLang cannot follow: publish merged weights, or use vLLM")
        config = read_config(lease, MODEL_CONFIG)
        sizes = Counter[str]()
        for entry in table.tensors.values():
            sizes[entry.dtype] += entry.size
        dtype = _DTYPES.get(max(sizes, key=sizes.__getitem__, default=""))
        if dtype is None or config.get("quantization_config"):
            raise EngineError(f"{what} is quantised, or not in bf16, fp16 or fp32, and {_ALTERS}")
        return cls(table, config, dtype)

    def check_takes(self, lease: Lease) -> None:
        later = Model.of(lease)
        keys = sorted((self.config.keys() | later.config.keys()) - _IDLE_CONFIG_KEYS)
        changed = (f"its config has another {key!r}" for key in keys if self.config.get(key) != later.config.get(key))
        if misfit := describe_misfit(self.table, later.table) or next(changed, None):
            raise EngineError(f"version {lease.position.version} needs SGLang to be started again: {misfit}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
