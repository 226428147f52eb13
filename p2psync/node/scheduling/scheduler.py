"""Taking jobs and engines' answers, and retrying, duplicating or ending work. It does no I/O, and reads no clock."""

import statistics
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Protocol

from msgspec.structs import replace

from p2psync.errors import EngineError, Error, QueueFullError, UsageError, WaitTimeoutError
from p2psync.ipc.jobs import MAX_JOB_BYTES, MAX_JOBS, JobDelta, JobFailed, JobRollouts
from p2psync.ipc.status import Failure
from p2psync.node.scheduling.answer_checks import accepted_rollouts, check_delta
from p2psync.node.scheduling.engines import KnownEngine
from p2psync.node.scheduling.job_queue import JobQueue, least_busy
from p2psync.node.scheduling.jobs import Job, JobSlice, SliceAttempt
from p2psync.protocol.offers import Ability
from p2psync.protocol.records import Report, Term
from p2psync.protocol.rollouts import Delta, PromptError, Reply
from p2psync.protocol.untrusted import as_line

MAX_TRIES = 5  # of one slice
NOBODY_SECONDS = 60.0  # without any node that offers rollouts

_LATE_FACTOR = 3.0  # a slice is late after this many times the median
_LATE_SECONDS = 2.0  # and never sooner than this
_FIRST_LATE_SECONDS = 30.0  # before any has come back
_MOST_COPIES = 3  # of a late slice at once
_FORGET_SECONDS = 60.0
_CURES = {
    Ability.EXCHANGES: (
        "content in parts, a chat without max_tokens, or options besides n, max_tokens, temperature, top_p, top_k and "
        "stop_token_ids. They run release 0.1.0, so upgrade them"
    ),
    Ability.TRUNCATION: "top_k, top_p or min_p, since SGLang gives logprobs from before those: leave them out",
    Ability.CONSTRAINTS: "structured output: serve with vLLM or SGLang",
    Ability.IMAGES: "images: serve a multimodal model with vLLM",
}


class Carrier(Protocol):
    """What takes attempts to their engines. It answers later, through `note_delta` and `note_reply`."""

    def start(self, attempt: SliceAttempt) -> None: ...

    def cancel(self, attempt: SliceAttempt) -> None: ...


class Scheduler:
    """Owns all jobs and the table of engines. `SchedulerService` tells it what happens, and then calls `assign`.

    A slice is waiting, then with an engine, then done. One that fails waits again, up to `MAX_TRIES` times. One that is
    late also goes to an idle engine, and the first answer wins.
    """

    def __init__(self, carrier: Carrier, on_end: Callable[[Job], None]) -> None:
        self._carrier = carrier
        self._on_end = on_end
        self.engines: dict[bytes, KnownEngine] = {}
        self.jobs: dict[Job, None] = {}  # the oldest first
        self.queue = JobQueue()
        self.running = 0  # samples
        self.term: Term = (0, 0)  # of the trainer's newest version
        self._job_bytes = 0
        self._attempts: dict[SliceAttempt, None] = {}  # the oldest first
        self._durations: deque[tuple[float, int]] = deque(maxlen=64)  # each with its slice's `most_tokens`
        self._answered_at = 0.0

    def note_report(self, report: Report, now: float) -> None:
        if report.key in self.engines:
            self.engines[report.key].note_report(report, now)
        elif report.slots:
            self.engines[report.key] = KnownEngine(report, now)

    def add(self, job: Job) -> None:
        """Raises `QueueFullError` if there is no room for it."""
        if len(self.jobs) >= MAX_JOBS or (self.jobs and self._job_bytes + job.size > MAX_JOB_BYTES):
            raise QueueFullError(
                f"the queue for rollouts is full, with {len(self.jobs):,} calls and {self._job_bytes >> 20} MiB of "
                "prompts: wait for some of those, or cancel them"
            )
        self.jobs[job] = None
        self._job_bytes += job.size
        self.queue.add(job)

    def end(self, job: Job, error: Error | None = None) -> None:
        """Drops a job, and stops its work at the engines. The client hears of an error."""
        if job not in self.jobs:
            return
        del self.jobs[job]
        self._job_bytes -= job.size
        self.queue.remove(job)
        for piece in job.slices:
            self._cancel_all(piece)
        job.slices.clear()  # which refer back to it
        job.retries.clear()
        if error is not None:
            job.tell(JobFailed(job.id, Failure.of(error)))
        self._on_end(job)

    def assign(self, now: float) -> None:
        """Gives waiting work to every engine that has room."""
        if self.queue.waiting:
            for piece, engine in self.queue.assignments(self._offering(now), lambda: self.running, now):
                self._start(piece, engine, now)

    def note_delta(self, attempt: SliceAttempt, delta: Delta, now: float) -> None:
        if attempt not in self._attempts:
            return
        piece = attempt.slice
        try:
            check_delta(attempt, delta, self.term)
        except Error as fault:
            self._carrier.cancel(attempt)
            self.note_reply(attempt, Reply.of_error(fault), now)
            return
        self._cancel_all(piece, but=attempt)
        piece.has_streamed = True
        piece.job.progress_at = now
        piece.job.tell(JobDelta(piece.job.id, replace(delta, sample=piece.start + delta.sample)))

    def note_reply(self, attempt: SliceAttempt, reply: Reply, now: float) -> None:
        if attempt not in self._attempts:
            return
        self._forget(attempt)
        piece = attempt.slice
        job = piece.job
        try:
            rollouts = accepted_rollouts(attempt, reply, self.term)
        except Error as fault:
            self._handle_failure(attempt, fault, now)
            return
        attempt.engine.note_answer(now - attempt.started_at, now)
        self._durations.append((now - attempt.started_at, attempt.most_tokens))
        self._answered_at = now
        for overtaken in piece.attempts:
            overtaken.engine.has_failed |= overtaken.started_at < attempt.started_at
        self._cancel_all(piece)
        job.slices.remove(piece)
        job.progress_at = now
        job.missing -= len(rollouts)
        job.tell(JobRollouts(job.id, piece.start, rollouts))
        if not job.missing:
            self.end(job)

    def tick(self, now: float, describe_swarm: Callable[[], tuple[int, str]]) -> None:
        """Ends the jobs that cannot go on, and duplicates late slices.

        `describe_swarm` gives the number of nodes, and words on any engines that have failed.
        """
        for key, engine in list(self.engines.items()):
            if not engine.load and now - engine.heard_at > _FORGET_SECONDS:
                del self.engines[key]
        offering = self._offering(now)
        known = list(self.engines.values()) if offering else []  # with those that may only be restarting
        outlooks: dict[tuple[object, int], tuple[bool, str | None]] = {}
        for job in list(self.jobs):
            kind = job.oldest, job.needs
            if kind not in outlooks:
                outlooks[kind] = any(each.suits(*kind) for each in offering), _lacking(job.needs, known)
            has_engine, lacking = outlooks[kind]
            if lacking and not job.slices:
                self.end(job, UsageError(f"none of the swarm's engines takes {lacking}"))
            elif (waited := self._overdue_by(job, bool(offering), has_engine, now)) is not None:
                nodes, failures = describe_swarm()
                why = _why_stuck(job, offering, nodes)
                self.end(
                    job, WaitTimeoutError(f"no rollouts came for {waited:.{int(waited < 10)}f} s, as {why}{failures}")
                )
        self._duplicate_late(offering, now)

    def _offering(self, now: float) -> list[KnownEngine]:
        return [engine for engine in self.engines.values() if engine.is_offering(now)]

    def _overdue_by(self, job: Job, has_offers: bool, has_engine: bool, now: float) -> float | None:
        """Returns how long a job has waited, if that is too long. Its place in a queue that moves does not count."""
        timeout = job.terms.timeout
        is_running = any(piece.attempts for piece in job.slices)
        if is_running and job.terms.waits_while_running:
            job.progress_at = now
        elif has_engine and not is_running:
            job.progress_at = now if job.terms.waits_while_running else max(job.progress_at, self._answered_at)
        if timeout is None:
            return None
        waited = now - job.progress_at
        return waited if waited > (timeout if has_offers or is_running else min(timeout, NOBODY_SECONDS)) else None

    def _duplicate_late(self, offering: list[KnownEngine], now: float) -> None:
        late_after = cache(self._late_after)
        for attempt in list(self._attempts):
            idle = [engine for engine in offering if 2 * engine.load < engine.capacity and not engine.has_failed]
            if attempt.started_at > now - _LATE_SECONDS or not idle:
                return
            piece = attempt.slice
            is_late = now > piece.attempts[-1].started_at + late_after(attempt.most_tokens)
            if piece.has_streamed or len(piece.attempts) >= _MOST_COPIES or not is_late:
                continue
            have_had_it = piece.tried | {each.engine.key for each in piece.attempts}
            kind = piece.job.oldest, piece.job.needs
            if others := [engine for engine in idle if engine.key not in have_had_it and engine.suits(*kind)]:
                self._start(piece, least_busy(others), now)

    def _late_after(self, most_tokens: int) -> float:
        """A slice that may be longer than the usual ones may take as much longer."""
        if not self._durations:
            return _FIRST_LATE_SECONDS
        usual = statistics.median(seconds * max(most_tokens / tokens, 1) for seconds, tokens in self._durations)
        return max(_LATE_FACTOR * usual, _LATE_SECONDS)

    def _start(self, piece: JobSlice, engine: KnownEngine, now: float) -> None:
        attempt = SliceAttempt(piece, engine, engine.load_of(piece.request), engine.report.serving.version, now)
        engine.load += attempt.load
        self.running += piece.samples
        piece.attempts.append(attempt)
        self._attempts[attempt] = None
        self._carrier.start(attempt)

    def _forget(self, attempt: SliceAttempt) -> None:
        del self._attempts[attempt]
        attempt.slice.attempts.remove(attempt)
        attempt.engine.load -= attempt.load
        self.running -= attempt.slice.samples

    def _cancel_all(self, piece: JobSlice, but: SliceAttempt | None = None) -> None:
        for attempt in [each for each in piece.attempts if each is not but]:
            self._forget(attempt)
            self._carrier.cancel(attempt)

    def _handle_failure(self, attempt: SliceAttempt, fault: Error, now: float) -> None:
        """Retries the slice, or fails its job. A refusal may be of one engine's limits, so the others are asked too."""
        piece = attempt.slice
        job = piece.job
        engine = attempt.engine
        piece.failures += 1
        piece.tried.add(engine.key)
        is_last = piece.failures >= MAX_TRIES
        cause = as_line(fault)
        if isinstance(fault, UsageError):
            suited = (each for each in self._offering(now) if each.suits(job.oldest, job.needs))
            if is_last or all(each.key in piece.tried for each in suited):
                prompts = piece.name_prompts(fault.prompt if isinstance(fault, PromptError) else None)
                self.end(job, UsageError(f"{engine.label} refused {prompts}: {cause}"))
        else:
            engine.has_failed = True
        if piece.has_streamed:
            self.end(job, EngineError(f"{engine.label} failed after a part of its reply had been sent: {cause}"))
        elif is_last:
            what = f"the request for {piece.name_prompts(None)} failed {MAX_TRIES} times"
            self.end(job, EngineError(f"{what}, last at {engine.label}: {cause}"))
        if job in self.jobs and not piece.attempts:
            self.queue.retry(piece, now)


def _lacking(needs: int, engines: list[KnownEngine]) -> str | None:
    """Names what a job needs, with the cure, if there are engines and none of them has all of that."""
    missing = [needs & ~engine.abilities for engine in engines]
    if not (missing and all(missing)):
        return None
    return next(cure for ability, cure in reversed(_CURES.items()) if min(missing) & ability)


def _why_stuck(job: Job, offering: list[KnownEngine], nodes: int) -> str:
    if running := sum(bool(piece.attempts) for piece in job.slices):
        return f"the engines are still at work on {running} of the call's requests"
    if not offering:
        cure = "start one with 'p2psync serve --rollouts', or if one has stopped, see its output"
        return f"none of the {nodes} nodes offers rollouts: {cure}"
    able = [engine for engine in offering if not job.needs & ~engine.abilities]
    newest = max((engine.report.serving.version for engine in able), default=0)
    if newest < job.oldest.version:
        serving = f"the newest that any serves is {newest}" if newest else "none serves a version yet"
        return f"no worker is within max_lag: version {job.oldest.version} is needed, and {serving}"
    return "the workers have stopped answering"
