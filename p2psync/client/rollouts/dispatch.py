"""Sharing a trainer's prompts among the swarm's engines.

An engine gets its next batch when it has returned one, so faster ones get more.
"""

import math
import queue
import statistics
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from p2psync.client.local.session import Session
from p2psync.client.rollouts import payloads
from p2psync.errors import EngineError, Error, UsageError, WaitTimeoutError
from p2psync.ipc.connection import NodeConnection, deadline_for
from p2psync.ipc.node_label import node_label
from p2psync.ipc.reasons import engine_failures
from p2psync.ipc.requests import MakeCall
from p2psync.ipc.status import NodeInfo, NodeStatus
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import MAX_SAMPLES, Prompt, Reply, Request, Rollout, Sampling
from p2psync.protocol.untrusted import as_line

MAX_TRIES = 5  # of one batch
MAX_AT_ONCE = 256
NOBODY_SECONDS = 60.0  # without any node that offers rollouts

_LOOK_SECONDS = 0.02
_LATE_FACTOR, _LATE_SECONDS = 3.0, 2.0  # against the median batch
_FIRST_LATE_SECONDS = 30.0  # before any has come back
_MOST_PROMPTS = 64
_QUIET_SECONDS = 12.0  # a node reports every 5 s


@dataclass(eq=False)
class _Batch:
    request: Request
    rollouts: list[Rollout] | None = None
    failures: int = 0
    tried: set[str] = field(default_factory=set)  # nodes that failed it or refused it


@dataclass(eq=False)
class _Try:
    batch: _Batch
    node: str
    label: str  # of the node, for errors
    serving: int  # the version that the node's row showed
    connection: NodeConnection
    started_at: float = field(default_factory=time.monotonic)


@dataclass
class EngineHistory:
    """What one call of `generate` leaves for the next."""

    failed_at: dict[str, float] = field(default_factory=dict)  # by node, on the monotonic clock
    durations: deque[float] = field(default_factory=lambda: deque(maxlen=64))


class Dispatch:
    def __init__(self, session: Session, oldest: Position, timeout: float | None, experience: EngineHistory) -> None:
        self._session = session
        self._oldest = oldest
        self._timeout = timeout
        self._rested = experience.failed_at
        self._durations = experience.durations
        self._capable: set[str] = set()  # the nodes that are recent enough, resting or not
        self._waiting: deque[_Batch] = deque()
        self._tries: list[_Try] = []
        self._ended: queue.SimpleQueue[tuple[_Try, bytes | Error | None]] = queue.SimpleQueue()
        self._progress_at = time.monotonic()
        self._term = oldest.term  # of the trainer's newest sealed version

    def run(self, prompts: list[Prompt], sampling: Sampling, batch_size: int | None) -> list[Rollout]:
        status = self._status()
        while not self._engines(status):
            self._check(status)
            status = self._status(status.serial)
        slots = sum(node.slots for node in status.nodes if node.heard_s < _QUIET_SECONDS)
        # Two rounds for each slot leave room to even out, and still let an engine batch.
        size = batch_size or min(math.ceil(len(prompts) / max(2 * slots, 1)), _MOST_PROMPTS)
        size = max(min(size, MAX_SAMPLES // sampling.n), 1)
        batches = [_Batch(Request(prompts[at : at + size], sampling)) for at in range(0, len(prompts), size)]
        self._waiting.extend(batches)
        try:
            while any(batch.rollouts is None for batch in batches):
                self._check(status)
                self._term = (status.position or self._oldest).term
                self._assign(self._engines(status))
                self._collect()
                status = self._status()
        finally:
            for attempt in self._tries:
                attempt.connection.hang_up()
        if status.failure is not None and status.failure.bars_the_trainer:  # it came to light with the last answer
            raise status.failure.as_error()
        return [rollout for batch in batches for rollout in batch.rollouts or []]

    def _status(self, unless_serial: int = -1) -> NodeStatus:
        return self._session.status(unless_serial, self._deadline())

    def _deadline(self) -> float | None:
        waited = time.monotonic() - self._progress_at
        return deadline_for(None if self._timeout is None else max(self._timeout - waited, 0))

    def _engines(self, status: NodeStatus) -> list[NodeInfo]:
        """Those that are recent enough, and have reported since they last failed."""
        now = time.monotonic()
        nodes = [
            it for it in status.nodes if it.slots and it.serving >= self._oldest.version and it.heard_s < _QUIET_SECONDS
        ]
        self._capable = {node.id for node in nodes}
        return [node for node in nodes if node.heard_s < now - self._rested.get(node.id, -math.inf)]

    def _check(self, status: NodeStatus) -> None:
        if status.failure is not None:
            raise status.failure.as_error()
        waited = time.monotonic() - self._progress_at
        offering = [node for node in status.nodes if node.slots]
        if self._timeout is None or waited <= (self._timeout if offering else min(self._timeout, NOBODY_SECONDS)):
            return
        if self._tries:
            why = f"{len(self._tries)} requests are still with their engines"
        elif not offering:
            why = f"none of the {len(status.nodes)} nodes offers rollouts: start one with 'p2psync serve --rollouts', "
            why += "or if one has stopped, see its output"
        elif (newest := max(node.serving for node in offering)) < self._oldest.version:
            serving = f"the newest that any serves is {newest}" if newest else "none serves a version yet"
            why = f"no worker is within max_lag: version {self._oldest.version} is needed, and {serving}"
        else:
            why = "the workers have stopped answering"
        raise WaitTimeoutError(f"no rollouts came for {waited:.0f} s, as {why}{engine_failures(status)}")

    def _assign(self, engines: list[NodeInfo]) -> None:
        busy = Counter(attempt.node for attempt in self._tries)
        while len(self._tries) < MAX_AT_ONCE and (free := [node for node in engines if busy[node.id] < node.slots]):
            node = min(free, key=lambda it: (busy[it.id] / it.slots, self._rested.get(it.id, 0)))
            if (batch := self._waiting_batch(node.id) or self._late_batch(node.id)) is None:
                engines = [other for other in engines if other is not node]
                continue
            payload = payloads.encode(batch.request)
            connection = NodeConnection(self._session.home, self._deadline())
            attempt = _Try(batch, node.id, node_label(node.name, node.id), node.serving, connection)
            self._tries.append(attempt)
            busy[node.id] += 1
            threading.Thread(target=self._call, args=[attempt, payload], daemon=True).start()

    def _waiting_batch(self, idle_node: str) -> _Batch | None:
        """A node gets a batch back only when all the others have failed it too."""
        for batch in self._waiting:
            if idle_node not in batch.tried or batch.tried >= self._capable:
                self._waiting.remove(batch)
                return batch
        return None

    def _late_batch(self, idle_node: str) -> _Batch | None:
        """The first to answer wins."""
        usual = _LATE_FACTOR * statistics.median(self._durations) if self._durations else _FIRST_LATE_SECONDS
        cutoff = time.monotonic() - max(usual, _LATE_SECONDS)
        for batch in dict.fromkeys(attempt.batch for attempt in self._tries):
            tries = [attempt for attempt in self._tries if attempt.batch is batch]
            if idle_node not in batch.tried and all(
                attempt.started_at < cutoff and attempt.node != idle_node for attempt in tries
            ):
                return batch
        return None

    def _call(self, attempt: _Try, payload: bytes) -> None:
        answer: bytes | Error | None
        try:
            with attempt.connection as connection:
                answer = connection.call(MakeCall(attempt.node, payload), bytes)[0] or None
        except Error as error:
            answer = error
        self._ended.put((attempt, answer))

    def _collect(self) -> None:
        try:
            attempt, answer = self._ended.get(timeout=_LOOK_SECONDS * (1 if self._waiting else 5))
        except queue.Empty:
            return
        if attempt not in self._tries:
            return
        self._tries.remove(attempt)
        if isinstance(answer, Error):
            raise answer
        batch = attempt.batch
        now = time.monotonic()
        rivals = [other for other in self._tries if other.batch is batch]
        try:
            self._accept(attempt, answer)
        except Error as fault:
            self._handle_failure(attempt, fault)
            if not rivals:
                self._waiting.appendleft(batch)
        else:
            self._progress_at = now
            self._durations.append(now - attempt.started_at)
            for rival in rivals:
                self._tries.remove(rival)
                rival.connection.hang_up()
                if rival.started_at < attempt.started_at:
                    self._rested[rival.node] = now

    def _handle_failure(self, attempt: _Try, fault: Error) -> None:
        """A refusal may be of this engine's own limits, so it is final only once the others agree."""
        batch = attempt.batch
        batch.failures += 1
        batch.tried.add(attempt.node)
        if not isinstance(fault, UsageError):
            self._rested[attempt.node] = time.monotonic()
        elif batch.tried >= self._capable or batch.failures >= MAX_TRIES:
            raise UsageError(f"{attempt.label} refused a request for rollouts: {as_line(fault)}") from None
        if batch.failures >= MAX_TRIES:
            last = f"{attempt.label}: {as_line(fault)}"
            raise EngineError(f"a request for rollouts failed {MAX_TRIES} times, last at {last}") from None

    def _accept(self, attempt: _Try, answer: bytes | None) -> None:
        if answer is None:
            raise EngineError("the request was lost")
        request = attempt.batch.request
        reply = payloads.decode(answer, Reply)
        if reply.error is not None:
            raise (UsageError if reply.is_request_at_fault else EngineError)(reply.error)
        if len(reply.rollouts) != len(request.prompts) * request.sampling.n:
            raise EngineError("it sent the wrong number of rollouts")
        for rollout, (prompt, _) in zip(reply.rollouts, request.samples(), strict=True):
            if rollout.position < self._oldest:
                raise EngineError(f"it generated with version {rollout.version}, which is too old")
            if rollout.position.term < self._term and rollout.version != attempt.serving:
                # Only the version in its row is known to be one that this trainer built on.
                raise EngineError(f"it went on to an earlier trainer's version {rollout.version}")
            is_whole = len(rollout.logprobs) == len(rollout.completion_ids) <= request.sampling.max_tokens
            if not is_whole or prompt.tokens not in (None, rollout.prompt_ids):
                raise EngineError("its rollouts do not fit the request")
            if not all(-math.inf < logprob < 1e-3 for logprob in rollout.logprobs):
                raise EngineError("its logprobs are positive or not finite")
        attempt.batch.rollouts = [replace(rollout, node=attempt.node) for rollout in reply.rollouts]
