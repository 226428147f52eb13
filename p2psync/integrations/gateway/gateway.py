"""Starting and stopping the gateway."""

import os
from typing import Self

from p2psync.client.arguments import check_count, check_timeout
from p2psync.errors import UsageError
from p2psync.integrations.gateway.swarm_backend import SwarmBackend
from p2psync.integrations.gateway.vllm_routes import vllm_routes
from p2psync.integrations.openai_api.routes import OpenAiApp
from p2psync.integrations.openai_api.server import HttpServer, parse_address
from p2psync.integrations.serving.api_keys import check_api_key, is_loopback
from p2psync.store.home.home import Home
from p2psync.system.files import allow_open_files


class Gateway:
    """Answers as one vLLM server would, on a thread of its own, from the moment that it is made until `close`.

    It waits for the trainer's node, and outlives it. It never starts one.

    Args:
        home: The trainer's home, which need not exist yet.
        http: HOST:PORT. The default is 127.0.0.1:8000, or a free port if that one is taken.
        max_lag: How many versions older than the trainer's last a request's weights may be.
        api_key: What clients must send as their bearer token. An address beyond loopback needs one.
        timeout: How many seconds a request waits while no engine can take it. None waits for ever.
    """

    def __init__(
        self,
        home: str | os.PathLike[str],
        http: str | None = None,
        max_lag: int = 0,
        api_key: str | None = None,
        *,
        timeout: float | None = 600.0,
    ) -> None:
        check_api_key(api_key)
        check_timeout(timeout)
        host = parse_address(http)[0]
        if api_key is None and not is_loopback(host):
            raise UsageError(f"anyone who can reach {host!r} could use the swarm: set api_key, or P2PSYNC_API_KEY")
        backend = SwarmBackend(Home(home), check_count("max_lag", max_lag), timeout)
        allow_open_files(2 * backend.limits.requests)
        self._server = HttpServer(http, OpenAiApp(backend, api_key, vllm_routes(backend)), backend.stay_connected)

    @property
    def url(self) -> str:
        """The base URL for OpenAI's clients, which ends in /v1."""
        return self._server.url

    @property
    def root_url(self) -> str:
        """The server's address with no path, as TRL takes it."""
        return self.url.removesuffix("/v1")

    @property
    def description(self) -> str:
        return self._server.description

    def check(self) -> None:
        """Raises if the server has ended by itself."""
        self._server.check()

    def close(self) -> None:
        """Stops answering, and ends the work of the requests that are left."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
