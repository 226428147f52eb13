"""Answering one request for completions, whole or as a stream."""

import asyncio
from collections.abc import AsyncIterator

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from p2psync.errors import Error, NodeError, NotReadyError, QueueFullError, UsageError, WaitTimeoutError
from p2psync.integrations.openai_api.backend import ApiBackend, Outcome
from p2psync.integrations.openai_api.requests import CompletionRequest
from p2psync.integrations.openai_api.responses import Json, ResponseBuilder, error_body, needs_tokenizer, versions_of
from p2psync.protocol.rollouts import Delta

VERSION_HEADER = "X-Weight-Version"

_STATUSES = {UsageError: 400, QueueFullError: 429, NotReadyError: 503, WaitTimeoutError: 503, NodeError: 503}


async def complete(asked: CompletionRequest, backend: ApiBackend, scope: Scope, receive: Receive, send: Send) -> None:
    """Raises what goes wrong before the reply has begun. A client that hangs up ends the work."""
    outcomes = asyncio.Queue[Outcome]()
    # A tool call, like a prompt's logprobs, is known only from a whole rollout.
    is_streamed = asked.options.stream and not (asked.may_call_tools or asked.request.sampling.prompt_logprobs)
    cancel = backend.submit(asked.request, is_streamed, outcomes.put_nowait)
    # With the body read, all that is left to receive is that the client has gone.
    disconnect = asyncio.ensure_future(receive())
    disconnect.add_done_callback(lambda _: outcomes.put_nowait(UsageError("the client has hung up")))
    try:
        first = await outcomes.get()
        if isinstance(first, Error):
            raise first
        version = first.position.version if isinstance(first, Delta) else versions_of(first)[0]
        responses = ResponseBuilder(asked, await backend.tokenizer(version) if needs_tokenizer(asked) else None)
        headers = {VERSION_HEADER: str(version)}
        if asked.options.stream or isinstance(first, Delta):
            events = _events(first, outcomes, responses, version)
            await StreamingResponse(events, headers=headers, media_type="text/event-stream").stream_response(send)
        else:
            await json_response(responses.whole(first), 200, headers)(scope, receive, send)
    finally:
        disconnect.cancel()
        cancel()


def json_response(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def status_of(error: Exception) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


async def _events(
    outcome: Outcome, later: asyncio.Queue[Outcome], responses: ResponseBuilder, version: int
) -> AsyncIterator[bytes]:
    def event(content: Json) -> bytes:
        return b"data: " + msgspec.json.encode(content) + b"\n\n"

    for opening in responses.opening_chunks(version):
        yield event(opening)
    while isinstance(outcome, Delta):
        yield event(responses.chunk(outcome))
        outcome = await later.get()
    if isinstance(outcome, Error):
        yield event(error_body(status_of(outcome), str(outcome)))
    else:
        yield b"".join(map(event, responses.last_chunks(outcome))) + b"data: [DONE]\n\n"
