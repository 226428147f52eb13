"""The user's command for vLLM, read as vLLM will read it, so that a bad one is refused before anything starts.

vLLM is asked again once it has resolved its settings, in `check_settings`.
"""

import os
from pathlib import Path

import yaml  # type: ignore[import-untyped]

from p2psync.errors import UsageError
from p2psync.integrations.serving.api_keys import check_api_key, check_exposure
from p2psync.integrations.vllm.messages import VllmSettings
from p2psync.integrations.vllm.plugin_env import PLUGIN_NAME

KEY_VARIABLE = "VLLM_API_KEY"
LOOPBACK = "127.0.0.1"

_OFFLOADS = "an update may not reach offloaded weights"
_NEEDS_HTTP = "p2psync works through vLLM's HTTP server"
_ONE_SERVER = "p2psync pauses and updates vLLM through one API server"
# Each is refused unless its value is zero or it is turned off.
REFUSED_FLAGS = {
    "--weight-transfer-config": "p2psync sets it",
    "--grpc": _NEEDS_HTTP,
    "--headless": _NEEDS_HTTP,
    "--model-share-config": "other engines would copy its weights, or it theirs, apart from the swarm's versions",
    "--data-parallel-multi-port-external-lb": _ONE_SERVER,
    "--cpu-offload-gb": _OFFLOADS,
    "--offload-group-size": _OFFLOADS,
    "--enable-eplb": "an update would write experts to where they were before the balancer moved them",
}
_WHOLE_FLAGS = ("--model",)  # which are the start of longer ones, and no abbreviation of those
_SHORT_FLAGS = {"-n": "--nnodes", "-r": "--node-rank", "-pp": "--pipeline-parallel-size", "-dp": "--data-parallel-size"}
REFUSED_LOAD_FORMATS = {
    "ipc_cache": "those weights are shared with other engines, and are not the swarm's",
    "modelexpress": "those weights may come from other engines, and not from the swarm",
    "model_share": "those weights come from other engines, and not from the swarm",
    "dummy": "vLLM must load the version by itself, for updates to be compared with that",
}


class VllmCommand:
    """A command's words, and the settings in them and in the file that `--config` names. `VllmEngine` makes one."""

    def __init__(self, words: list[str]) -> None:
        self.words = words
        self._settings = _read_config_file(words) + _read_flags(words)  # the last that names a flag counts
        for flag, reason in REFUSED_FLAGS.items():
            values = self.values(flag)
            is_allowed = flag == "--headless" and self.number("--node-rank", 0) > 0
            if values is not None and not _is_zero(values) and not is_allowed:
                raise refusal(flag, reason)
        check_load_format(self.value("--load-format") or "auto")
        plugins = self._assigned("VLLM_PLUGINS")
        if plugins is not None and PLUGIN_NAME not in plugins.split(","):
            raise UsageError(f"add {PLUGIN_NAME} to VLLM_PLUGINS in vLLM's command, or set the variable outside it")
        for key in self.values("--api-key") or []:
            check_api_key(key)

    def values(self, flag: str) -> list[str] | None:
        """Returns the words after a flag, or None if it is absent or turned off. Like vLLM, it takes abbreviations."""
        for name, values in reversed(self._settings):
            if flag.startswith(name) and (name == flag or name not in _WHOLE_FLAGS):
                return values
            if name.startswith("--no-") and flag.startswith(name.replace("--no-", "--", 1)):
                return None
        return None

    def value(self, flag: str) -> str | None:
        return next(iter(self.values(flag) or []), None)

    def number(self, flag: str, default: int) -> int:
        given = self.value(flag)
        if given is not None and not (given.isdecimal() and int(given) >= min(default, 1)):
            raise UsageError(f"vLLM's {flag} must be a whole number from {min(default, 1)} up, and {given!r} is not")
        return default if given is None else int(given)

    def variable(self, name: str) -> str | None:
        """Returns the value that an environment variable will have in vLLM."""
        return self._assigned(name) or os.environ.get(name)

    @property
    def host(self) -> str | None:
        """Where vLLM will listen. None for a Unix socket."""
        if self.value("--uds"):
            return None
        given = self.value("--host")
        return LOOPBACK if given is None else given

    @property
    def has_own_key(self) -> bool:
        return bool(self.values("--api-key") or self.variable(KEY_VARIABLE))

    def _assigned(self, variable: str) -> str | None:
        """Returns the value that the command gives a variable, as in `env NAME=VALUE vllm serve`."""
        return next((word.partition("=")[2] for word in reversed(self.words) if word.startswith(f"{variable}=")), None)


def find_vllm(words: list[str]) -> int:
    """Returns the index of vLLM's program or module in a command, or 0. What comes before it is a launcher."""
    return next((at for at, word in enumerate(words) if Path(word).name.partition(".")[0] == "vllm"), 0)


def refusal(flag: str, reason: str) -> UsageError:
    return UsageError(f"take {flag} out of vLLM's command or config file: {reason}")


def check_load_format(name: str) -> None:
    if reason := REFUSED_LOAD_FORMATS.get(name.lower()):
        raise refusal(f"--load-format {name}", reason)


def _read_flags(words: list[str]) -> list[tuple[str, list[str]]]:
    """Returns each long flag from vLLM's name on, with the words after it."""
    settings: list[tuple[str, list[str]]] = []
    for word in words[find_vllm(words) :]:
        name, has_value, value = word.partition("=")
        name = _SHORT_FLAGS.get(name, name)
        if name.startswith("--") and len(name) > 2:
            settings.append((_plain_name(name), [value] if has_value else []))
        elif word.startswith("-"):
            settings.append((word, []))
        elif settings:
            settings[-1][1].append(word)
    return [(name, values) for name, values in settings if len(name) > 2 and name.startswith("--")]


def _read_config_file(words: list[str]) -> list[tuple[str, list[str]]]:
    if any(word.startswith("--config=") for word in words):
        raise UsageError("vLLM would ignore --config=FILE: write --config FILE")
    if "--config" not in words[:-1]:
        return []
    path = words[words.index("--config") + 1]
    try:
        config = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"vLLM's config file {path} cannot be read: {error}") from error
    if not isinstance(config, dict):
        raise UsageError(f"vLLM's config file {path} must map flags to their values")
    settings: list[tuple[str, list[str]]] = []
    for key, value in config.items():
        name = _plain_name(f"--{key}")
        if value is True:
            settings.append((name, []))
        elif value is not False and value != []:
            settings.append((name, list(map(str, value if isinstance(value, list) else [value]))))
    return settings


def _plain_name(flag: str) -> str:
    """Returns the flag with dashes for underscores, and without the `.field` that leads into its JSON."""
    return flag.partition(".")[0].replace("_", "-")


def _is_zero(values: list[str]) -> bool:
    try:
        return float(values[0]) == 0
    except (IndexError, ValueError):
        return False


def check_settings(settings: VllmSettings, model: str, takes_rollouts: bool, is_open_allowed: bool) -> None:
    """Refuses settings, as vLLM has resolved them, that no version could work with. Its port is not open yet."""
    if settings.host is not None:
        check_exposure(settings.host, settings.has_key, is_open_allowed)
    for flag in settings.refused_flags:
        raise refusal(flag, REFUSED_FLAGS[flag])
    check_load_format(settings.load_format)
    if os.path.realpath(settings.model) != os.path.realpath(model):
        raise UsageError(f"vLLM has loaded {settings.model!r}: give it {{model}} as its model")
    if settings.has_unknown_hosts:
        raise UsageError("vLLM has replicas on other hosts: give it --nnodes, and run a 'p2psync serve' on each host")
    if settings.api_servers > 1:
        raise refusal("--api-server-count", _ONE_SERVER)
    if settings.has_outside_cache:  # some connectors ignore a reset, and vLLM takes that for success
        raise UsageError("a connector or an offloaded cache could answer for old weights: run vLLM without it")
    if takes_rollouts and settings.logprobs_mode != "processed_logprobs":
        raise UsageError(f"--rollouts needs vLLM's --logprobs-mode processed_logprobs, not {settings.logprobs_mode}")
