"""The command and the environment that vLLM is started with, and what can be checked before it is."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import msgspec

import p2psync
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.vllm.command import LOOPBACK, VllmCommand, find_vllm
from p2psync.integrations.vllm.plugin_env import PLUGIN_NAME

SUPPORTED = ("0.32", "0.33", "0.34", "0.35", "0.36")
COMMAND_CHECKS = ("parse_args", "validate_parsed_serve_args", "setup_server", "from_cli_args")

_ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes
_SURVEY_SECONDS = 120
# Importing vLLM would take many seconds. Its builds for other devices have other names, but the same package.
_SURVEY = """
import importlib.metadata as metadata, json
points = [(point, each) for each in metadata.distributions() for point in each.entry_points]
ours = {point.group: each.version for point, each in points if point.name == "p2psync"}
print(json.dumps({
    "vllm": next((each.version for point, each in points if point.module.startswith("vllm.entrypoints.")), None),
    "p2psync": ours.get("vllm.general_plugins") and ours.get("vllm.endpoint_plugins"),
    "plugins": sorted({
        point.name for point, _ in points if point.group.startswith("vllm.") and point.group != "vllm.endpoint_plugins"
    }),
}))
"""


class Installation(msgspec.Struct, frozen=True):
    """What is installed in vLLM's environment. A version is None if the package is missing."""

    vllm: str | None
    p2psync: str | None
    plugins: list[str]  # those that vLLM loads unless told otherwise


def survey(command: list[str]) -> Installation:
    """Examines the environment that the command runs in, which need not be this one. Raises if it cannot work."""
    python = _python_of(command)
    where = f"the environment of {shlex.join(python)}"
    try:
        done = subprocess.run(
            [*python, "-c", _SURVEY], stdin=subprocess.DEVNULL, capture_output=True, timeout=_SURVEY_SECONDS
        )
        found = msgspec.json.decode(done.stdout.strip().rpartition(b"\n")[2], type=Installation)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        raise UsageError(
            f"{where} cannot be examined: name vLLM's own Python, as in "
            "-- PYTHON -m vllm.entrypoints.openai.api_server --model {model}"
        ) from error
    if found.vllm is None:
        raise UsageError(f"vLLM is not installed in {where}: install p2psync's 'vllm' extra there")
    if ".".join(re.findall("[0-9]+", found.vllm)[:2]) not in SUPPORTED:
        raise UsageError(f"{where} has vLLM {found.vllm}, and p2psync supports {SUPPORTED[0]} to {SUPPORTED[-1]}")
    if found.p2psync != p2psync.__version__:
        has = f"p2psync {found.p2psync}" if found.p2psync else "no p2psync"
        raise UsageError(f"{where} has {has}, and vLLM needs its plug-ins: install p2psync {p2psync.__version__} there")
    return found


def environment(installation: Installation) -> dict[str, str]:
    """Returns the variables that turn p2psync's plug-ins on, and keep vLLM from altering weights."""
    chosen = os.environ["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in os.environ else installation.plugins
    return {
        # Only a list turns an endpoint plug-in on, and it turns off every plug-in that it leaves out.
        "VLLM_PLUGINS": ",".join(sorted({*chosen, PLUGIN_NAME} - {""})),
        "VLLM_USE_RUST_FRONTEND": "0",
        "VLLM_USE_DEEP_GEMM_E8M0": "0",  # or it quantises block fp8 again, to scales that are powers of two
    }


def flags_for(takes_rollouts: bool, adapter_rank: int | None) -> dict[str, list[str]]:
    """Returns the flags that p2psync adds, each with its values. `adapter_rank` is None for a whole model."""
    flags = {"--served-model-name": [PLUGIN_NAME], "--host": [LOOPBACK]}
    flags["--api-server-count"] = ["1"]  # or there is one for each replica
    if takes_rollouts:
        flags["--logprobs-mode"] = ["processed_logprobs"]
    if adapter_rank is None:
        flags["--weight-transfer-config"] = [msgspec.json.encode({"backend": PLUGIN_NAME}).decode()]
    elif ranks := [rank for rank in _ADAPTER_RANKS if rank >= adapter_rank]:
        flags |= {"--enable-lora": [], "--max-lora-rank": [str(ranks[0])]}
    else:
        raise EngineError(f"the adapter has rank {adapter_rank}, and vLLM takes at most {_ADAPTER_RANKS[-1]}")
    return flags


def headless_flags(takes_rollouts: bool) -> dict[str, list[str]]:
    """Like `flags_for`, on a host that has no API server."""
    flags = flags_for(takes_rollouts, None)
    del flags["--api-server-count"]
    return flags | {"--headless": []}


def with_flags(command: VllmCommand, flags: dict[str, list[str]]) -> list[str]:
    """Adds the flags that the user has not given. Whether the user's own suit is seen once vLLM has read them."""
    added = [[flag, *values] for flag, values in flags.items() if command.values(flag) is None]
    return command.words + [word for words in added for word in words]


def _python_of(command: list[str]) -> list[str]:
    """Returns a command that runs vLLM's Python.

    It keeps what comes before vLLM's name, like `uv run` or `numactl -N0`, which may be what chooses the environment.
    """
    at = find_vllm(command)
    launcher = command[:at]
    if launcher and launcher[-1] == "-m":
        return launcher[:-1]
    is_found_by_launcher = bool(launcher) and os.sep not in command[at]
    script = None if is_found_by_launcher else shutil.which(command[at])
    if script is None:
        return [*launcher, "python3"]
    with open(script, "rb") as file:
        first_line = os.fsdecode(file.readline(4096))
    if first_line.startswith("#!") and "python" in first_line:
        return launcher + first_line[2:].split()
    # Where its path is long or has spaces, pip names the interpreter in a line of shell instead.
    return [*launcher, str(Path(script).resolve().with_name("python3"))]
