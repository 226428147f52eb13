"""What a client and the scheduler in a trainer's node say to each other, after a `Schedule` request.

A *job* is one call of `submit` or `generate`, or one request to the gateway. Both ends send whenever they like, and
closing the connection cancels the client's jobs.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias, cast

import msgspec
from msgspec.structs import replace

from p2psync.codec.packing import Packed, unpack
from p2psync.errors import UsageError
from p2psync.ipc.framing import LENGTH_PREFIX
from p2psync.ipc.status import Failure
from p2psync.protocol.records import Position
from p2psync.protocol.request_checks import check_request, needs_of
from p2psync.protocol.rollouts import Delta, PromptError, Request, Rollout

MAX_JOBS = 65_536
MAX_JOB_BYTES = 256 << 20  # of all jobs' prompts together, unless there is only one job
PULSE_SECONDS = 0.25


class JobTerms(Packed, frozen=True):
    """How a job is to be scheduled."""

    last: Position | None  # the version that `max_lag` counts from. None for the last that the node has been given
    max_lag: int
    timeout: float | None  # the longest wait for some of its rollouts
    batch_size: int | None = None
    is_streamed: bool = False
    waits_while_running: bool = False  # so that `timeout` counts only while no engine has any of it


class AddJob(Packed, frozen=True, tag=True):
    """Answered by `JobRollouts` until all are there, or else by a `JobFailed`."""

    id: int
    request: Request  # without its prompts
    prompts: list[msgspec.Raw]  # each a `Prompt`, which takes a tenth of the memory until it is decoded
    needs: int  # of `Ability`
    terms: JobTerms

    @classmethod
    def of(cls, job_id: int, request: Request, terms: JobTerms) -> "AddJob":
        """Raises `UsageError` for a request that no engine would take."""
        try:
            check_request(request)
        except PromptError as error:
            raise UsageError(f"prompt {error.prompt} cannot be sent: {error}") from None
        prompts = [msgspec.Raw(msgspec.msgpack.encode(prompt)) for prompt in request.prompts]
        return cls(job_id, replace(request, prompts=[]), prompts, int(needs_of(request)), terms)


class CancelJob(Packed, frozen=True, tag=True):
    """Ends a job, and its work at the engines."""

    id: int


class JobDelta(Packed, frozen=True, tag=True):
    """Part of a streamed job's rollout. Its `sample` counts within the job."""

    id: int
    delta: Delta


class JobRollouts(Packed, frozen=True, tag=True):
    """Some of a job's rollouts, from the index `start` on."""

    id: int
    start: int
    rollouts: list[Rollout]


class JobFailed(Packed, frozen=True, tag=True):
    """A job has ended without all its rollouts."""

    id: int
    failure: Failure


class Pulse(Packed, frozen=True, tag=True):
    """The scheduler's state. It comes at the start, and then every `PULSE_SECONDS`, which shows that the node lives."""

    waiting: int = 0  # samples
    running: int = 0
    version: int = 0  # the last that the node has been given
    context: int = 0  # the most tokens that every engine takes, or 0 if none has said


ToScheduler: TypeAlias = AddJob | CancelJob
FromScheduler: TypeAlias = JobDelta | JobRollouts | JobFailed | Pulse


class FrameSplitter:
    """Cuts a stream of bytes into the framed messages of one direction, which it decodes."""

    def __init__(self, schema: object) -> None:
        self._schema = cast(Any, schema)
        self._data = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        self._data += data
        while len(self._data) >= LENGTH_PREFIX.size:
            end = LENGTH_PREFIX.size + LENGTH_PREFIX.unpack_from(self._data)[0]
            if len(self._data) < end:
                return
            body = bytes(self._data[LENGTH_PREFIX.size : end])
            del self._data[:end]
            yield unpack(body, self._schema, "a message between a client and the scheduler")


class PartialResult:
    """Collects a job's rollouts, which come in any order."""

    def __init__(self, request: Request) -> None:
        self._missing = request.sample_count
        self._parts: list[JobRollouts] = []

    def add(self, part: JobRollouts) -> list[Rollout] | None:
        """Returns all the rollouts, in order, once this part has completed them."""
        self._parts.append(part)
        self._missing -= len(part.rollouts)
        if self._missing:
            return None
        return [rollout for each in sorted(self._parts, key=lambda each: each.start) for rollout in each.rollouts]
