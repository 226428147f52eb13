"""The routes of the OpenAI-compatible server."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from p2psync.errors import Error, NotReadyError, UsageError
from p2psync.integrations.builtin.http.completion_job import CompletionJob
from p2psync.integrations.builtin.http.requests import MODEL, CompletionRequest, ParameterError, parse_request
from p2psync.integrations.builtin.http.responses import Json, ResponseBuilder, error_body
from p2psync.integrations.builtin.shared_model import SharedModel
from p2psync.integrations.serving.api_keys import bears_key

VERSION_HEADER = "X-Weight-Version"
MAX_BODY_BYTES = 4 << 20
MAX_REQUESTS = 64  # being read, waiting or running

_BODY_SECONDS = 60.0


class OpenAiApp:
    """The ASGI app that `HttpServer` runs. It starts a `CompletionJob` for each request, up to a limit.

    With a key, it asks for that on every path but /health, before routing.
    """

    def __init__(self, shared_model: SharedModel, key: str | None) -> None:
        self._shared_model = shared_model
        self._key = key
        self._created = int(time.time())
        self._requests = 0
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
        ]
        handlers = dict.fromkeys([HTTPException, Error, ClientDisconnect], _error_response)
        self._app = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._key is None or scope["path"] == "/health" or bears_key(scope["headers"], self._key):
            await self._app(scope, receive, send)
            return
        body = error_body(401, "the API key is missing or wrong")
        await JSONResponse(body, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    async def _health(self, _: Request) -> Response:
        return self._with_version({"status": "ok"})

    async def _models(self, _: Request) -> Response:
        model = {"id": MODEL, "object": "model", "created": self._created, "owned_by": "p2psync"}
        return self._with_version({"object": "list", "data": [model]})

    async def _complete(self, _: Request) -> ASGIApp:
        """Returns an app, not a Response, since a request counts towards `MAX_REQUESTS` until its stream has ended."""
        return self._answer

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._requests >= MAX_REQUESTS:
            raise HTTPException(429, f"the server already has {MAX_REQUESTS} requests")
        self._requests += 1
        try:
            request = parse_request(await _read_body(Request(scope, receive)), "/chat/" in scope["path"])
            job = CompletionJob(self._shared_model, request)
            # With the body read, all that is left to receive is that the client has gone.
            disconnect = asyncio.ensure_future(receive())
            disconnect.add_done_callback(lambda _: job.cancel())
            try:
                response = await _reply(request, job, disconnect)
                await response(scope, receive, send)
            finally:
                disconnect.cancel()
        finally:
            self._requests -= 1

    def _with_version(self, content: Json) -> Response:
        version = self._shared_model.version()
        return JSONResponse(content | {"weight_version": version}, headers={VERSION_HEADER: str(version)})


async def _reply(request: CompletionRequest, job: CompletionJob, disconnect: asyncio.Future[Any]) -> Response:
    start = await job.start()
    responses = ResponseBuilder(request, start)
    headers = {VERSION_HEADER: str(start.version)}
    if request.options.stream:
        return StreamingResponse(_events(request, job, responses), headers=headers, media_type="text/event-stream")
    steps = []
    while step := await job.step():
        steps.append(step)
    if disconnect.done():
        raise ClientDisconnect
    return JSONResponse(responses.whole(steps), headers=headers)


async def _events(request: CompletionRequest, job: CompletionJob, responses: ResponseBuilder) -> AsyncIterator[bytes]:
    def event(content: Json) -> bytes:
        return b"data: " + msgspec.json.encode(content) + b"\n\n"

    try:
        while step := await job.step():
            yield event(responses.chunk(step))
    except Error as error:
        yield event(error_body(_status_of(error), str(error)))
        return
    if request.options.stream_options.include_usage:
        yield event(responses.usage_chunk())
    yield b"data: [DONE]\n\n"


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, f"a request's body may have {MAX_BODY_BYTES >> 20} MiB")
    except TimeoutError:
        raise HTTPException(408, f"the request's body did not arrive in {_BODY_SECONDS:g} s") from None
    return bytes(body)


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse(error_body(error.status_code, error.detail), error.status_code, error.headers)
    status = _status_of(error)
    parameter = error.parameter if isinstance(error, ParameterError) else None
    return JSONResponse(error_body(status, str(error), parameter), status)


def _status_of(error: Exception) -> int:
    if isinstance(error, UsageError):
        return 400
    if isinstance(error, NotReadyError):
        return 503
    return 500
