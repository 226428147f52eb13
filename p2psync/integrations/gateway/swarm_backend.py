"""Giving the gateway's requests to the scheduler in the trainer's node."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from p2psync.errors import Error, FormatError, NotReadyError
from p2psync.integrations.gateway.served_files import ServedFiles
from p2psync.integrations.openai_api.backend import ApiBackend, ApiLimits, Outcome
from p2psync.ipc import jobs
from p2psync.ipc.connection import NodeGoneError, NodeSilentError
from p2psync.ipc.framing import framed
from p2psync.ipc.requests import Schedule
from p2psync.ipc.socket_path import socket_path
from p2psync.protocol.rollouts import MAX_SAMPLES, Request
from p2psync.store.home.home import Home

logger = logging.getLogger("p2psync")

_RETRY_SECONDS = 0.2
_SILENT_SECONDS = 60.0  # without a pulse
_READ_BYTES = 1 << 18


class _OpenRequest(NamedTuple):
    """A request that the scheduler has as a job."""

    put: Callable[[Outcome], None]
    result: jobs.PartialResult


class SwarmBackend(ApiBackend):
    """Owns one line to the scheduler, which it opens whenever the trainer's node is there, and the jobs on it."""

    limits = ApiLimits(body_bytes=32 << 20, requests=4096, choices=MAX_SAMPLES)

    def __init__(self, home: Home, max_lag: int, timeout: float | None) -> None:
        self._home = home
        self._terms = partial(jobs.JobTerms, None, max_lag, timeout and float(timeout), waits_while_running=True)
        self._files = ServedFiles(home)
        self._writer: asyncio.StreamWriter | None = None
        self._open: dict[int, _OpenRequest] = {}
        self._ids = count()
        self._why_unready = f"the gateway waits for the trainer's node in {home}"
        self._said = ""
        self.pulse = jobs.Pulse()

    def version(self) -> int:
        self._line()
        return self.pulse.version

    async def context(self) -> int | None:
        self._line()
        return self.pulse.context or await self._files.context(self.pulse.version)

    async def tokenizer(self, version: int) -> Any:
        return await self._files.tokenizer(version)

    def submit(self, request: Request, is_streamed: bool, put: Callable[[Outcome], None]) -> Callable[[], None]:
        job_id = next(self._ids)
        self._line().write(framed(jobs.AddJob.of(job_id, request, self._terms(is_streamed=is_streamed))))
        self._open[job_id] = _OpenRequest(put, jobs.PartialResult(request))
        return partial(self._cancel, job_id)

    async def stay_connected(self, on_first_try: Callable[[], None]) -> None:
        """Runs until it is cancelled. `on_first_try` is called once it has reached the node, or has failed to."""
        while True:
            try:
                await self._follow_node(on_first_try)
            except (OSError, NodeGoneError):
                self._why_unready = f"the gateway waits for the trainer's node in {self._home}"
            except FormatError:
                self._why_unready = f"the gateway waits, as the node in {self._home} runs another release: upgrade it"
            except Error as error:
                self._why_unready = f"the gateway waits, as {error}"
            on_first_try()
            self._say(self._why_unready)
            await asyncio.sleep(_RETRY_SECONDS)

    def _say(self, state: str) -> None:
        if state != self._said:
            self._said = state
            logger.info("%s", state[0].upper() + state[1:])

    def _line(self) -> asyncio.StreamWriter:
        if self._writer is None:
            raise NotReadyError(self._why_unready)
        return self._writer

    def _cancel(self, job_id: int) -> None:
        if self._open.pop(job_id, None) is not None:
            self._line().write(framed(jobs.CancelJob(job_id)))

    async def _follow_node(self, on_connected: Callable[[], None]) -> None:
        if not (self._home / "run").is_dir():  # asking for the socket's path would make that folder
            raise NodeGoneError(self._home)
        await self._files.refresh()  # which a worker's node refuses, with the reason
        reader, writer = await asyncio.open_unix_connection(socket_path(self._home))
        splitter = jobs.FrameSplitter(jobs.FromScheduler)
        try:
            with closing(writer):
                writer.write(framed(Schedule()))
                while data := await self._read(reader):
                    for message in splitter.feed(data):
                        self._handle(message)
                    if self._writer is None:
                        self._writer = writer
                        self._say("the gateway has reached the trainer's node")
                        on_connected()
                raise NodeGoneError(self._home)
        finally:
            self._writer = None
            while self._open:
                self._open.popitem()[1].put(NotReadyError("the gateway is stopping, or has lost the trainer's node"))

    async def _read(self, reader: asyncio.StreamReader) -> bytes:
        try:
            async with asyncio.timeout(_SILENT_SECONDS):
                return await reader.read(_READ_BYTES)
        except TimeoutError:
            raise NodeSilentError(self._home) from None

    def _handle(self, message: jobs.FromScheduler) -> None:
        if isinstance(message, jobs.Pulse):
            self.pulse = message
        elif message.id not in self._open:
            return
        elif isinstance(message, jobs.JobDelta):
            self._open[message.id].put(message.delta)
        elif isinstance(message, jobs.JobFailed):
            self._open.pop(message.id).put(message.failure.as_error())
        elif (rollouts := self._open[message.id].result.add(message)) is not None:
            self._open.pop(message.id).put(rollouts)
