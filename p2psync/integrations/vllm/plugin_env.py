"""The plug-ins' name, and the environment variables through which `serve` turns them on in vLLM's processes."""

import os

PLUGIN_NAME = "p2psync"

SECRET_VARIABLE = "P2PSYNC_VLLM_SECRET"
CONTROL_SOCKET_VARIABLE = "P2PSYNC_VLLM_CONTROL"


def is_under_serve() -> bool:
    return bool(os.environ.get(SECRET_VARIABLE))
