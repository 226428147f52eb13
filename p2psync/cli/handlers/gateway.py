"""`gateway`: running one OpenAI-compatible server in front of the swarm's engines."""

import gc
import time
from pathlib import Path

from p2psync.cli.signals import until_stopped
from p2psync.cli.ui.output import say, start_logging
from p2psync.integrations.gateway import Gateway

_CHECK_SECONDS = 1.0
_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # at Python's 700, it would keep walking all the requests in flight


def run_gateway(home: Path, http: str | None, max_lag: int, api_key: str | None) -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    start_logging("plain", "info")
    with until_stopped(), Gateway(home, http, max_lag, api_key) as gateway:
        say(gateway.description)
        while True:
            time.sleep(_CHECK_SECONDS)
            gateway.check()
