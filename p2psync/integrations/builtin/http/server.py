"""The HTTP server's socket and thread."""

import errno
import os
import re
import socket
import threading

import uvicorn
from starlette.types import ASGIApp

from p2psync.errors import EngineError, UsageError
from p2psync.integrations.serving.api_keys import check_exposure

DEFAULT_ADDRESS = "127.0.0.1", 8000

_ADDRESS = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:/\[\]]+)):(?P<port>[0-9]{1,5})")
_CLOSING_SECONDS = 2

# The port that each address got in this process. Clients know it, so the server of a restarted engine takes it again.
_last_ports: dict[tuple[str, int], int] = {}


class HttpServer:
    """Owns the listening socket, and the thread on which Uvicorn runs the app. `BuiltInEngine` makes it.

    It answers from the moment that it is made, so a client is told that the model is loading and does not hang.
    """

    def __init__(self, address: str | None, app: ASGIApp, has_key: bool, is_open_allowed: bool) -> None:
        asked = DEFAULT_ADDRESS if address is None else _parse(address)
        check_exposure(asked[0], has_key, is_open_allowed)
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
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], daemon=True)
        self._thread.start()

    def check(self) -> None:
        if not self._thread.is_alive():
            raise EngineError("the built-in HTTP server has ended")

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()


def _parse(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if match is None or int(match["port"]) > 65535:
        raise UsageError(f"--http must be HOST:PORT, like 127.0.0.1:8000, or 'none', and not {address!r}")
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
