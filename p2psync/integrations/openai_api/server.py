"""The HTTP server's socket and thread."""

import asyncio
import errno
import os
import re
import socket
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp

from p2psync.errors import EngineError, UsageError

DEFAULT_ADDRESS = "127.0.0.1", 8000

_ADDRESS = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:/\[\]]+)):(?P<port>[0-9]{1,5})")
_CLOSING_SECONDS = 2
_CHECK_SECONDS = 0.1
_COMPANION_SECONDS = 2.0
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, or they would send into one that is closing

# The port that each address got in this process. Clients know it, so the server of a restarted engine takes it again.
_last_ports: dict[tuple[str, int], int] = {}


# Runs beside the app until the server stops. It calls its argument once the server may begin to answer.
Companion = Callable[[Callable[[], None]], Coroutine[None, None, None]]


class HttpServer:
    """Owns the listening socket, and the thread on which Uvicorn runs the app. Its maker checks who may reach it.

    It answers from the moment that it is made, so a client is told that the model is loading and does not hang.
    """

    def __init__(self, address: str | None, app: ASGIApp, companion: Companion | None = None) -> None:
        asked = parse_address(address)
        self._socket = _listen(*asked, may_move=address is None or asked[1] == 0)
        host, port = self._socket.getsockname()[:2]
        _last_ports[asked] = port
        self.url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        self.description = f"Answering at {self.url}"
        if address is None and port != DEFAULT_ADDRESS[1]:
            self.description += f" (port {DEFAULT_ADDRESS[1]} is taken)"
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(companion)), daemon=True)
        self._thread.start()

    async def _serve(self, companion: Companion | None) -> None:
        async with asyncio.TaskGroup() as group:
            is_ready = asyncio.Event()
            beside = None if companion is None else group.create_task(companion(is_ready.set))
            with suppress(TimeoutError):
                await asyncio.wait_for(is_ready.wait(), 0 if beside is None else _COMPANION_SECONDS)
            serving = group.create_task(self._server.serve([self._socket]))
            while not (serving.done() or self._server.should_exit):
                await asyncio.wait([serving], timeout=_CHECK_SECONDS)
            if beside is not None:
                beside.cancel()  # first, so that the requests which depend on it end with an answer

    def check(self) -> None:
        if not self._thread.is_alive():
            raise EngineError("the HTTP server has ended")

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()


def parse_address(address: str | None) -> tuple[str, int]:
    if address is None:
        return DEFAULT_ADDRESS
    match = _ADDRESS.fullmatch(address)
    if match is None or int(match["port"]) > 65535:
        raise UsageError(f"--http must be HOST:PORT, like 127.0.0.1:8000, and not {address!r}")
    return match["v6"] or match["host"], int(match["port"])


def _listen(host: str, port: int, may_move: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, _last_ports.get((host, port), port)), family=family)
    except OSError as error:
        if may_move and error.errno == errno.EADDRINUSE:
            return socket.create_server((host, 0), family=family)
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "there is no such host"
        raise UsageError(f"the server cannot listen on port {port} of {host}: {cause}") from None
