"""Giving jobs to the scheduler in the trainer's node, with a `Future` for each."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Protocol

from p2psync.errors import Error, QueueFullError, UsageError
from p2psync.ipc.connection import NodeSilentError
from p2psync.ipc.framing import framed
from p2psync.ipc.jobs import (
    MAX_JOBS,
    PULSE_SECONDS,
    AddJob,
    CancelJob,
    FrameSplitter,
    FromScheduler,
    JobFailed,
    JobRollouts,
    JobTerms,
    PartialResult,
)
from p2psync.protocol.rollouts import Request, Rollout
from p2psync.store.home.home import Home

_SILENT_SECONDS = 2.5  # without a pulse, after which this process keeps the jobs' timeouts itself


class SchedulerLine(Protocol):
    """A stream of bytes to the scheduler and back. Its methods raise an `Error` once it is broken."""

    def send(self, data: bytes) -> None: ...

    def receive(self, seconds: float) -> bytes:
        """Returns what has come, or nothing after that time."""

    def close(self) -> None: ...


@dataclass
class _OpenJob:
    """A job that the scheduler has, or is about to get."""

    future: Future[list[Rollout]]
    result: PartialResult
    timeout: float | None
    progress_at: float = field(default_factory=time.monotonic)


class JobClient:
    """One line to the scheduler, which all threads of a publisher share. It is of no use once `has_ended`.

    It owns a thread that sends and a thread that receives, so that `submit` waits for nothing. The second one resolves
    the futures, and so runs their callbacks.
    """

    def __init__(self, home: Home, connect: Callable[[], SchedulerLine]) -> None:
        self._home = home
        self._connect = connect
        self._lock = threading.Lock()
        self._jobs: dict[int, _OpenJob] = {}
        self._ids = count()
        self._unsent = queue.SimpleQueue[bytes | None]()
        self._error: Error | None = None
        self._receiver = threading.Thread(target=self._run, name="p2psync rollouts", daemon=True)
        self._receiver.start()

    @property
    def has_ended(self) -> bool:
        return self._error is not None

    def submit(self, request: Request, terms: JobTerms) -> Future[list[Rollout]]:
        job_id = next(self._ids)
        message = framed(AddJob.of(job_id, request, terms))
        future = Future[list[Rollout]]()
        with self._lock:
            error = self._error
            if len(self._jobs) >= MAX_JOBS:
                error = QueueFullError(f"the queue for rollouts is full, with {MAX_JOBS:,} calls: wait for some")
            if error is None:
                self._jobs[job_id] = _OpenJob(future, PartialResult(request), terms.timeout)
                self._unsent.put(message)
        if error is not None:
            future.set_exception(error)
        future.add_done_callback(partial(self._note_end, job_id))
        return future

    def close(self) -> None:
        """Fails the jobs that are left, and stops their work."""
        self._end(UsageError("this client is closed"))
        if threading.current_thread() is not self._receiver:  # as in a callback
            self._receiver.join(4 * PULSE_SECONDS)

    def _note_end(self, job_id: int, future: Future[list[Rollout]]) -> None:
        if self._take(job_id) is not None:  # so it was not the scheduler that ended it
            self._unsent.put(framed(CancelJob(job_id)))
        if future.cancelled():
            future.set_running_or_notify_cancel()  # without which `wait` and `as_completed` would never see it

    def _take(self, job_id: int) -> _OpenJob | None:
        with self._lock:
            return self._jobs.pop(job_id, None)

    def _run(self) -> None:
        try:
            with closing(self._connect()) as line:
                threading.Thread(target=self._keep_sending, args=[line], daemon=True).start()
                self._keep_receiving(line)
        except Error as error:
            self._end(error)

    def _keep_sending(self, line: SchedulerLine) -> None:
        with suppress(Error):  # the receiver notices it too
            while (data := self._unsent.get()) is not None:
                line.send(data)

    def _keep_receiving(self, line: SchedulerLine) -> None:
        splitter = FrameSplitter(FromScheduler)
        heard_at = time.monotonic()
        while not self.has_ended:
            data = line.receive(PULSE_SECONDS)
            if not data and time.monotonic() > heard_at + _SILENT_SECONDS:
                self._fail_overdue()
            for message in splitter.feed(data):
                self._handle(message)
            heard_at = time.monotonic() if data else heard_at

    def _handle(self, message: FromScheduler) -> None:
        if isinstance(message, JobFailed) and (job := self._take(message.id)):
            _fail(job, message.failure.as_error())
        elif isinstance(message, JobRollouts) and (job := self._jobs.get(message.id)):
            job.progress_at = time.monotonic()
            if (rollouts := job.result.add(message)) is not None:
                self._take(message.id)
                with suppress(InvalidStateError):  # it has just been cancelled
                    job.future.set_result(rollouts)

    def _fail_overdue(self) -> None:
        now = time.monotonic()
        with self._lock:
            jobs = list(self._jobs.values())
        for job in jobs:
            if job.timeout is not None and now > job.progress_at + job.timeout:
                _fail(job, NodeSilentError(self._home))

    def _end(self, error: Error) -> None:
        with self._lock:
            self._error = self._error or error
            jobs = list(self._jobs.values())
            self._jobs.clear()
        self._unsent.put(None)
        for job in jobs:
            _fail(job, error)


def _fail(job: _OpenJob, error: Error) -> None:
    with suppress(InvalidStateError):  # it has just been cancelled
        job.future.set_exception(error)


class JobSubmitter:
    """Makes a `JobClient` at the first job, and another if that one's line has broken. Each publisher owns one."""

    def __init__(self, home: Home, connect: Callable[[], SchedulerLine]) -> None:
        self._make_client = partial(JobClient, home, connect)
        self._lock = threading.Lock()
        self._client: JobClient | None = None

    def submit(self, request: Request, terms: JobTerms) -> Future[list[Rollout]]:
        if terms.last is None:
            raise UsageError("there is no version to generate with: publish one first")
        if not request.prompts:
            nothing = Future[list[Rollout]]()
            nothing.set_result([])
            return nothing
        with self._lock:
            if self._client is None or self._client.has_ended:
                self._client = self._make_client()
            client = self._client
        return client.submit(request, terms)

    def close(self) -> None:
        if self._client is not None:
            self._client.close()


def result_of(future: Future[list[Rollout]]) -> list[Rollout]:
    """Waits for a job, and cancels it if the wait is interrupted."""
    try:
        return future.result()
    finally:
        future.cancel()
