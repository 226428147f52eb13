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
from p2psync.integrations.serving.child import check_program
from p2psync.integrations.vllm.plugins import NAME

SUPPORTED = ("0.32", "0.33")

_ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes
_SURVEY_SECONDS = 120
_REFUSED_FLAGS = {
    "--weight-transfer-config": "p2psync sets it",
    "--grpc": "p2psync works through vLLM's HTTP server",
    "--headless": "p2psync works through vLLM's HTTP server",
}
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
    vllm: str | None
    p2psync: str | None
    plugins: list[str]  # those that vLLM loads unless told otherwise


def check_command(command: list[str]) -> None:
    for flag, reason in _REFUSED_FLAGS.items():
        if _has_flag(command, flag):
            raise UsageError(f"take {flag} out of vLLM's command: {reason}")
    check_program(command)


def survey(command: list[str]) -> Installation:
    """Of the environment that the command runs in, which need not be this one."""
    python = _python_of(command)
    where = f"the environment of {shlex.join(python)}"
    try:
        done = subprocess.run(
            [*python, "-c", _SURVEY], stdin=subprocess.DEVNULL, capture_output=True, timeout=_SURVEY_SECONDS
        )
        found = msgspec.json.decode(done.stdout.strip().rpartition(b"\n")[2], type=Installation)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        raise EngineError(
            f"{where} cannot be examined: name vLLM's own Python, as in "
            "-- PYTHON -m vllm.entrypoints.openai.api_server --model {model}"
        ) from error
    if found.vllm is None:
        raise EngineError(f"vLLM is not installed in {where}: install p2psync's 'vllm' extra there")
    if ".".join(re.findall("[0-9]+", found.vllm)[:2]) not in SUPPORTED:
        raise EngineError(f"{where} has vLLM {found.vllm}, and p2psync supports {' and '.join(SUPPORTED)}")
    if found.p2psync != p2psync.__version__:
        has = f"p2psync {found.p2psync}" if found.p2psync else "no p2psync"
        raise EngineError(
            f"{where} has {has}, and vLLM needs its plug-ins: install p2psync {p2psync.__version__} there"
        )
    return found


def plugin_environment(installation: Installation) -> dict[str, str]:
    """Only a list turns an endpoint plug-in on, and it turns off every plug-in that it leaves out."""
    chosen = os.environ["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in os.environ else installation.plugins
    return {"VLLM_PLUGINS": ",".join(sorted({*chosen, NAME} - {""})), "VLLM_USE_RUST_FRONTEND": "0"}


def with_flags(command: list[str], takes_rollouts: bool, adapter_rank: int | None, tokenizer: Path | None) -> list[str]:
    """The user's own flags stand. Whether they suit is seen once vLLM has read them."""
    flags = {"--served-model-name": [NAME]}
    if takes_rollouts:
        flags["--logprobs-mode"] = ["processed_logprobs"]
    if adapter_rank is None:
        flags["--weight-transfer-config"] = [msgspec.json.encode({"backend": NAME}).decode()]
    elif ranks := [rank for rank in _ADAPTER_RANKS if rank >= adapter_rank]:
        flags |= {"--enable-lora": [], "--max-lora-rank": [str(ranks[0])]}
    else:
        raise EngineError(f"the adapter has rank {adapter_rank}, and vLLM takes at most {_ADAPTER_RANKS[-1]}")
    if tokenizer is not None:
        flags["--tokenizer"] = [str(tokenizer)]
    added = [[flag, *values] for flag, values in flags.items() if not _has_flag(command, flag)]
    return command + [word for words in added for word in words]


def _has_flag(command: list[str], flag: str) -> bool:
    return any(re.split("[=.]", word)[0].replace("_", "-") == flag for word in command)


def _python_of(command: list[str]) -> list[str]:
    """What comes before vLLM's name, like `uv run` or `numactl -N0`, may be what chooses the environment."""
    at = next((at for at, word in enumerate(command) if Path(word).name.partition(".")[0] == "vllm"), 0)
    if at and command[at - 1] == "-m":
        return command[: at - 1]
    if (at and os.sep not in command[at]) or (script := shutil.which(command[at])) is None:
        return [*command[:at], "python3"]
    with open(script, "rb") as file:
        first = os.fsdecode(file.readline(4096))
    # Where its path is long or has spaces, pip names the interpreter in a line of shell instead.
    is_named = first.startswith("#!") and "python" in first
    return command[:at] + (first[2:].split() if is_named else [str(Path(script).resolve().with_name("python3"))])
