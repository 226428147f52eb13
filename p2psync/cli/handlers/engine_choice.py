"""Which engine a `serve` command asks for."""

from pathlib import Path

from p2psync.errors import UsageError
from p2psync.integrations.serving.engine import Engine
from p2psync.integrations.serving.engine_process import MODEL


def choose_engine(
    command: list[str], http: str | None, api_key: str | None, device: str | None, is_open_allowed: bool = False
) -> Engine:
    """Makes a new engine, which checks its command at once. `is_open_allowed` is the flag `--no-api-key`."""
    if not command:
        from p2psync.integrations.builtin.engine import BuiltInEngine

        return BuiltInEngine(http, api_key, device, is_open_allowed)
    if http is not None or device is not None:
        raise UsageError("--http and --device are for the built-in server: give the engine its own flags, after --")
    if not any(MODEL in word for word in command):
        raise UsageError("the engine's command needs {model}, which stands for the verified checkpoint")
    program = [Path(word).name for word in command[:4]]
    if any(word.partition(".")[0] == "vllm" for word in program):
        from p2psync.integrations.vllm.command import VllmCommand
        from p2psync.integrations.vllm.engine import VllmEngine
        from p2psync.integrations.vllm.hosts.headless_engine import HeadlessEngine

        if (parsed := VllmCommand(command)).number("--node-rank", 0):
            return HeadlessEngine(parsed)
        return VllmEngine(command, api_key, is_open_allowed)
    if any(word.partition(".")[0] == "sglang" for word in program):
        from p2psync.integrations.sglang.engine import SglangEngine

        return SglangEngine(command, api_key, is_open_allowed)
    raise UsageError(
        f"{command[0]!r} is not an engine that p2psync can update: those are vllm and sglang. "
        "For any other, 'p2psync join --out DIR' keeps a checkpoint current"
    )
