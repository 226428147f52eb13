"""Generating the completions of one HTTP request."""

import asyncio
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass

from p2psync.errors import EngineError, Error, UsageError
from p2psync.integrations.builtin.http.requests import CompletionRequest
from p2psync.integrations.builtin.http.text_stream import TextStream
from p2psync.integrations.builtin.sampler import Sample, Sampler
from p2psync.integrations.builtin.shared_model import SharedModel
from p2psync.protocol.rollouts import Prompt, Request, Sampling

logger = logging.getLogger("p2psync")


@dataclass(frozen=True)
class JobStarted:
    """A job's first event: it has the model, and has accepted the request."""

    version: int
    choices: int
    prompt_tokens: int


@dataclass(frozen=True)
class TokenGenerated:
    """One more token of a choice."""

    choice: int
    token: int
    text: str
    offset: int
    finish_reason: str | None
    logprobs: list[tuple[str, float]]  # if asked for: of this token, then of the likeliest


class CompletionJob:
    """Borrows the model for one request, and queues each token for `OpenAiApp`, which reads them on its event loop.

    It runs on a thread of its own and never waits for its client, so a slow reader holds up no update.
    """

    def __init__(self, shared_model: SharedModel, request: CompletionRequest) -> None:
        self._shared_model = shared_model
        self._request = request
        self._loop = asyncio.get_running_loop()
        self._events = asyncio.Queue[JobStarted | TokenGenerated | Error | None]()
        self._is_cancelled = False
        threading.Thread(target=self._run, daemon=True).start()

    async def start(self) -> JobStarted:
        """Waits until the job has the model, or raises why it cannot run."""
        event = await self._events.get()
        if event is None:
            raise EngineError("the request was cancelled")
        if isinstance(event, Error):
            raise event
        assert isinstance(event, JobStarted)
        return event

    async def step(self) -> TokenGenerated | None:
        """Returns the next token of any choice, or None once all have ended."""
        event = await self._events.get()
        if isinstance(event, Error):
            raise event
        assert not isinstance(event, JobStarted)
        return event

    def cancel(self) -> None:
        self._is_cancelled = True

    def _run(self) -> None:
        try:
            with self._shared_model.borrow() as model:
                if not self._is_cancelled:
                    self._generate(model.sampler, model.position.version)
            self._send(None)
        except Error as error:
            self._send(error)
        except Exception as error:  # whatever the model raises, the client must hear of it
            logger.error("a request failed: %s", error, exc_info=True)
            self._send(EngineError(f"the model failed with a {type(error).__name__}: see the server's log"))

    def _send(self, event: JobStarted | TokenGenerated | Error | None) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def _generate(self, sampler: Sampler, version: int) -> None:
        request = self._request
        options = self._request.options
        if request.stops and sampler.tokenizer is None:
            raise UsageError("the version has no tokenizer, so use stop_token_ids in place of stop")
        prompts = [Prompt(prompt.seed, sampler.encode(prompt)) for prompt in request.prompts]
        lengths = [len(prompt.tokens or []) for prompt in prompts]
        length = request.max_tokens or max(sampler.context - max(lengths), 1)
        sampling = Sampling(
            options.n, length, options.temperature, options.top_p, options.top_k, options.stop_token_ids
        )
        samples = sampler.samples(Request(prompts, sampling))
        texts = [TextStream(sampler.decode, [] if request.is_chat else each.prompt, request.stops) for each in samples]
        self._send(JobStarted(version, len(samples), sum(lengths)))
        for sample in sampler.draw(samples, sampling, request.top_logprobs or 0):
            self._shared_model.check_open()
            if self._is_cancelled:
                return
            self._send(self._step_of(sample, texts[sample.index], sampler))

    def _step_of(self, sample: Sample, stream: TextStream, sampler: Sampler) -> TokenGenerated:
        token = sample.tokens[-1]
        offset = stream.length
        text = stream.add(token, sample.finish_reason is not None)
        if stream.has_stopped:
            sample.finish_reason = "stop"
        scored = [] if self._request.top_logprobs is None else [(token, sample.logprobs[-1]), *sample.top_logprobs]
        named = [(sampler.decode([each], with_special=True) or f"token_id:{each}", value) for each, value in scored]
        return TokenGenerated(sample.index, token, text, offset, sample.finish_reason, named)
