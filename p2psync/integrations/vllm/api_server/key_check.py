"""Requiring the API key on every route of vLLM's. Its own check covers only some, like `/v1`."""

from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

_OPEN_PATH = "/health"


def keys_of(args: Any) -> list[str]:
    """Returns the API keys that vLLM itself accepts. Its flag wins over its variable."""
    return [key for key in args.api_key or [envs.VLLM_API_KEY] if key]


class ApiKeyMiddleware:
    """ASGI middleware that answers 401 to a request without a key, except on /health. `ControlHandler` adds it.

    It lies inside vLLM's own middleware, which answers a browser's CORS preflight.
    """

    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app = app
        self._has_key = AuthenticationMiddleware(app, keys).verify_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] in (_OPEN_PATH, scope.get("root_path", "") + _OPEN_PATH)
        if is_open or self._has_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, status_code=401)(scope, receive, send)
