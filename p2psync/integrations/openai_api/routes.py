"""The routes of an OpenAI-compatible server."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from p2psync.errors import Error, UsageError
from p2psync.integrations.generation.prompt_tokens import tokens_of
from p2psync.integrations.openai_api.backend import ApiBackend
from p2psync.integrations.openai_api.completing import VERSION_HEADER, complete, json_response, status_of
from p2psync.integrations.openai_api.requests import MODEL, ParameterError, parse_request, parse_tokenize
from p2psync.integrations.openai_api.responses import Json, error_body
from p2psync.integrations.serving.api_keys import bears_key
from p2psync.protocol.request_checks import check_request, has_images

_BODY_SECONDS = 60.0
_MOST_BYTES = 512 << 20  # of the bodies of all requests in flight


class OpenAiApp:
    """The ASGI app that `HttpServer` runs. It gives each request to its backend, up to that one's limits.

    With a key, it asks for that on every path but /health, before routing.
    """

    def __init__(self, backend: ApiBackend, key: str | None, more_routes: Sequence[Route] = ()) -> None:
        self._backend = backend
        self._key = key
        self._created = int(time.time())
        self._requests = 0
        self._bytes = 0
        routes = [
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            *more_routes,
        ]
        handlers = dict.fromkeys([HTTPException, Error, ClientDisconnect], _error_response)
        self._app = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._key is None or scope["path"] == "/health" or bears_key(scope["headers"], self._key):
            await self._app(scope, receive, send)
            return
        body = error_body(401, "the API key is missing or wrong")
        await json_response(body, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    async def _health(self, _: Request) -> Response:
        return self._with_version({"status": "ok"})

    async def _models(self, _: Request) -> Response:
        model = {"id": MODEL, "object": "model", "created": self._created, "owned_by": "p2psync"}
        return self._with_version(
            {"object": "list", "data": [model | {"max_model_len": await self._backend.context()}]}
        )

    async def _tokenize(self, request: Request) -> Response:
        async with self._admitted(request) as body:
            tokenizer = await self._backend.tokenizer(self._backend.version())
            content = await asyncio.to_thread(_tokenized, body, tokenizer)
        return self._with_version(content | {"max_model_len": await self._backend.context()})

    async def _complete(self, _: Request) -> ASGIApp:
        """Returns an app, not a Response, since a request counts towards the limit until its stream has ended."""
        return self._answer

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._admitted(Request(scope, receive)) as body:
            asked = parse_request(body, "/chat/" in scope["path"], self._backend.limits.choices)
            await complete(asked, self._backend, scope, receive, send)

    @asynccontextmanager
    async def _admitted(self, request: Request) -> AsyncIterator[bytes]:
        """Gives a request's body, and counts it as in flight until the block ends."""
        if self._requests >= self._backend.limits.requests:
            raise HTTPException(429, f"the server already has {self._requests} requests")
        body = bytearray()
        self._requests += 1
        try:
            await self._read_into(body, request)
            yield bytes(body)
        finally:
            self._requests -= 1
            self._bytes -= len(body)

    async def _read_into(self, body: bytearray, request: Request) -> None:
        most = self._backend.limits.body_bytes
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    self._bytes += len(piece)
                    if len(body) > most:
                        raise HTTPException(413, f"a request's body may have {most >> 20} MiB")
                    if self._bytes > _MOST_BYTES:
                        raise HTTPException(429, f"the server already has {_MOST_BYTES >> 20} MiB of requests")
        except TimeoutError:
            raise HTTPException(408, f"the request's body did not arrive in {_BODY_SECONDS:g} s") from None

    def _with_version(self, content: Json) -> Response:
        version = self._backend.version()
        return json_response(content | {"weight_version": version}, 200, {VERSION_HEADER: str(version)})


def _tokenized(body: bytes, tokenizer: Any) -> Json:
    given, request = parse_tokenize(body)
    check_request(request)
    if tokenizer is None:
        raise UsageError("the version has no tokenizer: publish one with files=")
    if given.prompt is not None:
        tokens = tokenizer.encode(given.prompt, add_special_tokens=given.add_special_tokens is not False)
    elif given.add_special_tokens or has_images(request.prompts[0].messages):
        raise UsageError("messages are tokenized as text, and get only the special tokens of the chat template")
    else:
        tokens = tokens_of(request.prompts[0], request.sampling, tokenizer)
    names = tokenizer.convert_ids_to_tokens(tokens) if given.return_token_strs else None
    return {"count": len(tokens), "tokens": tokens, "token_strs": names}


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return json_response(error_body(error.status_code, error.detail), error.status_code, dict(error.headers or {}))
    status = status_of(error)
    parameter = error.parameter if isinstance(error, ParameterError) else None
    return json_response(error_body(status, str(error), parameter), status)
