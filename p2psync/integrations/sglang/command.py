"""The user's command for SGLang, and the settings and releases that are refused."""

import argparse
import os
from collections.abc import Mapping
from typing import Any, NoReturn

from p2psync.errors import EngineError, UsageError
from p2psync.integrations.serving.api_keys import check_api_key, check_exposure
from p2psync.integrations.sglang.gate_setup import UserKeys
from p2psync.integrations.sglang.routes import LOADER

_OLDEST = (0, 5, 23)
_TOO_NEW = (1, 1)
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
# Those that read the weights in {model} as they are. The others make them up, alter them or fetch them from elsewhere.
LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "layered", "mistral")
GRPC_VARIABLE = "SGLANG_GRPC_PORT"

_ALTERS = "SGLang would alter the weights"
_ONE_GROUP = "only the workers of one tensor-parallel group on this host can be updated together"
_OLD_CACHE = "a cache outside SGLang would answer for old weights"
_OLD_COPY = "SGLang would compute with a copy of the weights that an update does not reach"
_MOVED_EXPERTS = "experts would move between workers, and an update could write them to the wrong place"
_ELSEWHERE = "a part of the model would run in another server, which does not follow the swarm"
_PLAIN_HTTP = "p2psync drives SGLang over plain HTTP, through one process"

# By the names of SGLang's settings: the one value that works, and why no other does.
FIXED: dict[str, tuple[object, str]] = {
    "quantization": (None, _ALTERS),
    "modelopt_quant": (None, _ALTERS),
    "modelopt_checkpoint_restore_path": (None, _ALTERS),
    "quantize_and_serve": (False, _ALTERS),
    "dp_size": (1, _ONE_GROUP),
    "attn_dp_size": (1, _ONE_GROUP),
    "pp_size": (1, _ONE_GROUP),
    "nnodes": (1, _ONE_GROUP),
    "disaggregation_mode": ("null", _ONE_GROUP),
    "speculative_algorithm": (None, "a draft model would not follow the swarm"),
    "weight_cache_mode": ("off", "SGLang cannot update weights that it shares"),
    "hicache_storage_backend": (None, _OLD_CACHE),
    "enable_lmcache": (False, _OLD_CACHE),
    "enable_flexkv": (False, _OLD_CACHE),
    "radix_cache_backend": (None, _OLD_CACHE),
    "enable_unified_cache_external_linker": (False, _OLD_CACHE),
    "enable_mm_global_cache": (False, _OLD_CACHE),
    "enable_prefix_mm_cache": (False, "its embeddings of images would be those of old weights"),
    "encoder_only": (False, _ELSEWHERE),
    "language_only": (False, _ELSEWHERE),
    "offload_group_size": (-1, _OLD_COPY),
    "enable_paged_experts": (False, _OLD_COPY),
    "kt_weight_path": (None, _OLD_COPY),
    "dwdp_size": (1, _OLD_COPY),
    "dense_dwdp_size": (None, _OLD_COPY),
    "shared_experts_dwdp_size": (None, _OLD_COPY),
    "enable_hi_engram": (False, _OLD_COPY),
    "enable_elastic_expert_backup": (False, _OLD_COPY),
    "ple_offload_backend": ("pinned", "every SGLang with the same model path would share that file of weights"),
    "enable_eplb": (False, _MOVED_EXPERTS),
    "elastic_ep_backend": (None, _MOVED_EXPERTS),
    "checkpoint_engine_wait_weights_before_ready": (False, "the weights come from the swarm alone"),
    "tokenizer_worker_num": (1, _PLAIN_HTTP),
    "ssl_certfile": (None, _PLAIN_HTTP),
    "grpc_port": (None, "gRPC would pass by p2psync's check of keys and versions"),
    "grpc_mode": (False, _PLAIN_HTTP),
    "smg_grpc_mode": (False, _PLAIN_HTTP),
}
FIXED_FOR_ROLLOUTS: dict[str, tuple[object, str]] = {
    "preferred_sampling_params": (None, "rollouts must be sampled as the trainer asks"),
    "enable_watermark": (False, "rollouts must be sampled as the trainer asks"),
    "allow_auto_truncate": (False, "a rollout must be of its whole prompt"),
    "skip_tokenizer_init": (False, "rollouts need the tokenizer"),
}
_LONG_NAMES = {
    "dp_size": ["--data-parallel-size"],
    "attn_dp_size": ["--attention-data-parallel-size"],
    "pp_size": ["--pipeline-parallel-size"],
}


class _RaisingParser(argparse.ArgumentParser):
    """A parser that raises `UsageError` where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"in SGLang's command, {message}")


class SglangCommand:
    """The user's command for SGLang, checked. `SglangEngine` makes it, and asks it for the words to start with.

    It is read with argparse, as SGLang reads it, so that abbreviations and repeated flags mean the same.
    """

    def __init__(self, words: list[str], api_key: str | None = None, is_open_allowed: bool = False) -> None:
        """`api_key` is that of `serve`. It and a key in the command both let a caller in."""
        keys, rest = _key_parser().parse_known_args(words[1:])
        self._words = [words[0], *rest]  # the gate checks the users' keys, and SGLang gets others
        self.given = _settings_parser().parse_known_args(rest)[0]
        for key in (api_key, keys.api_key, keys.admin_api_key):
            check_api_key(key)
        self.user_keys = UserKeys([key for key in (api_key, keys.api_key) if key is not None], keys.admin_api_key)
        if self.given.config is not None:
            raise UsageError("p2psync cannot see into SGLang's --config: give those settings as flags")
        if not 0 < self.given.port < 65536:
            raise UsageError(f"SGLang's --port must be from 1 to 65535, not {self.given.port}")
        check_exposure(self.given.host, bool(self.user_keys.keys), is_open_allowed)
        self.check(takes_rollouts=False)

    def check(self, takes_rollouts: bool) -> None:
        settings = vars(self.given) | {"grpc_port": self.given.grpc_port or os.environ.get(GRPC_VARIABLE)}
        if refusal := find_refused(settings, takes_rollouts):
            raise UsageError(refusal)

    def words(self, dtype: str, label: str) -> list[str]:
        """Returns the command to start. It always states the dtype, because SGLang would hold fp32 weights in fp16."""
        if _DTYPE_ALIASES.get(self.given.dtype, self.given.dtype) not in ("auto", dtype):
            raise EngineError(f"the swarm's weights are {dtype}, and --dtype {self.given.dtype} would alter them")
        loaders = [*self.given.custom_weight_loader, LOADER]
        return [*self._words, "--dtype", dtype, "--weight-version", label, "--custom-weight-loader", *loaders]


def _key_parser() -> _RaisingParser:
    parser = _RaisingParser(add_help=False)
    parser.add_argument("--api-key")
    parser.add_argument("--admin-api-key")
    return parser


def _settings_parser() -> _RaisingParser:
    parser = _RaisingParser(add_help=False)
    parser.add_argument("--model-path", "--model")  # or the second would pass for the start of another flag
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--custom-weight-loader", nargs="*", default=[])
    parser.add_argument("--config")
    for name, (value, _) in (FIXED | FIXED_FOR_ROLLOUTS).items():
        flags = [_flag(name), *_LONG_NAMES.get(name, [])]
        if value is False:
            parser.add_argument(*flags, action="store_true")
        else:
            parser.add_argument(*flags, default=value, type=int if isinstance(value, int) else str)
    return parser


def find_refused(settings: Mapping[str, Any], takes_rollouts: bool) -> str | None:
    """Why SGLang must not run with these settings, if it must not."""
    fixed = (FIXED | FIXED_FOR_ROLLOUTS) if takes_rollouts else FIXED
    for name, (value, why) in fixed.items():
        if settings.get(name, value) != value:
            return f"SGLang's {_flag(name)} cannot be used here: {why}"
    load_format = settings.get("load_format", "auto")
    if load_format not in LOAD_FORMATS:
        return f"SGLang's --load-format {load_format} cannot be used here: it must load the swarm's weights as they are"
    return None


def check_release(release: str) -> None:
    numbers = tuple(int(part) for part in release.partition("+")[0].split(".")[:3] if part.isdecimal())
    if not _OLDEST <= numbers < _TOO_NEW:
        raise UsageError(f"SGLang {release} is not supported: install one from 0.5.23 to 1.0")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
