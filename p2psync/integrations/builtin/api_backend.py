"""The built-in server's model, as the OpenAI-compatible API uses it."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError, Error
from p2psync.integrations.builtin.batcher import Batcher
from p2psync.integrations.builtin.shared_model import SharedModel
from p2psync.integrations.openai_api.backend import ApiBackend, ApiLimits, Outcome
from p2psync.protocol.request_checks import check_request
from p2psync.protocol.rollouts import Request, Rollout

logger = logging.getLogger("p2psync")


class BuiltInBackend(ApiBackend):
    """Gives HTTP requests to the `Batcher`, which never waits for a client, so a slow reader holds up no update."""

    limits = ApiLimits(body_bytes=4 << 20, requests=64, choices=128)

    def __init__(self, shared_model: SharedModel, batcher: Batcher) -> None:
        self._shared_model = shared_model
        self._batcher = batcher

    def version(self) -> int:
        return self._shared_model.served().position.version

    async def context(self) -> int:
        return self._shared_model.served().context

    async def tokenizer(self, version: int) -> Any:
        return self._shared_model.tokenizer

    def submit(self, request: Request, is_streamed: bool, put: Callable[[Outcome], None]) -> Callable[[], None]:
        check_request(request)
        loop = asyncio.get_running_loop()

        def put_from_thread(outcome: Outcome) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(put, outcome)

        asker = Asker(put_from_thread if is_streamed else None)
        self._batcher.submit(request, asker).add_done_callback(lambda done: put_from_thread(_outcome_of(done)))
        return asker.cancel


def _outcome_of(done: Future[list[Rollout]]) -> Outcome:
    error = done.exception()
    if error is None or isinstance(error, Error):
        return error or done.result()
    logger.error("a request failed: %s", error, exc_info=error)
    return EngineError(f"the model failed with a {type(error).__name__}: see the server's log")
