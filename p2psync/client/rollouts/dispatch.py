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

_POLL_SECONDS = 0.02
_LATE_FACTOR = 3.0  # a batch is late after this many times the median
_LATE_SECONDS = 2.0  # and never sooner than this
_FIRST_LATE_SECONDS = 30.0  # before any has come back
_MOST_PROMPTS = 64
_QUIET_SECONDS = 12.0  # a node reports every 5 s


@dataclass(eq=False)
class _PromptBatch:
    """The prompts of one request, and what has become of them."""

    request: Request
    rollouts: list[Rollout] | None = None
    failures: int = 0
    tried: set[str] = field(default_factory=set)  # nodes that failed it or refused it


@dataclass(eq=False)
class _EngineCall:
    """One batch, sent to one node. A late batch has several calls under way."""

    batch: _PromptBatch
    node: str
    label: str  # of the node, for errors
    serving: int  # the version that the node's row showed
    connection: NodeConnection
    started_at: float = field(default_factory=time.monotonic)


@dataclass
class EngineHistory:
    """What one call of `generate` leaves for the next: which engines have failed, and how long batches take."""

    failed_at: dict[str, float] = field(default_factory=dict)  # by node, on the monotonic clock
    durations: deque[float] = field(default_factory=lambda: deque(maxlen=64))


class Dispatch:
    """Runs one call of `generate`: splits the prompts into batches, sends them to engines, and checks the answers.

    A batch is waiting, then with an engine, then done. One that fails waits again, up to `MAX_TRIES` times. One that is
    late also goes to an idle engine, and the first answer wins.

    It owns a connection and a thread for each call. Those threads only put answers on `_ended`, and everything else
    happens on the caller's thread. `LocalPublisher` makes one for each `generate`.
    """

    def __init__(self, session: Session, oldest: Position, timeout: float | None, history: EngineHistory) -> None:
        self._session = session
        self._oldest = oldest
        self._timeout = timeout
        self._failed_at = history.failed_at
        self._durations = history.durations
        self._eligible: set[str] = set()  # the nodes that are recent enough, whether or not they have just failed
        self._waiting: deque[_PromptBatch] = deque()
        self._calls: list[_EngineCall] = []
        self._ended: queue.SimpleQueue[tuple[_EngineCall, bytes | Error | None]] = queue.SimpleQueue()
        self._progress_at = time.monotonic()
        self._term = oldest.term  # of the trainer's newest sealed version

    def run(self, prompts: list[Prompt], sampling: Sampling, batch_size: int | None) -> list[Rollout]:
        status = self._status()
        while not self._engines(status):
            self._raise_if_stuck(status)
            status = self._status(status.serial)
        slots = sum(node.slots for node in status.nodes if node.heard_s < _QUIET_SECONDS)
        # Two rounds for each slot let the load even out, and still let an engine batch.
        size = batch_size or min(math.ceil(len(prompts) / max(2 * slots, 1)), _MOST_PROMPTS)
        size = max(min(size, MAX_SAMPLES // sampling.n), 1)
        batches = [_PromptBatch(Request(prompts[at : at + size], sampling)) for at in range(0, len(prompts), size)]
        self._waiting.extend(batches)
        try:
            while any(batch.rollouts is None for batch in batches):
                self._raise_if_stuck(status)
                self._term = (status.position or self._oldest).term
                self._assign(self._engines(status))
                self._collect()
                status = self._status()
        finally:
            for call in self._calls:
                call.connection.hang_up()
        if status.failure is not None and status.failure.bars_the_trainer:  # it came to light with the last answer
            raise status.failure.as_error()
        return [rollout for batch in batches for rollout in batch.rollouts or []]

    def _status(self, unless_serial: int = -1) -> NodeStatus:
        return self._session.status(unless_serial, self._deadline())

    def _deadline(self) -> float | None:
        waited = time.monotonic() - self._progress_at
        return deadline_for(None if self._timeout is None else max(self._timeout - waited, 0))

    def _engines(self, status: NodeStatus) -> list[NodeInfo]:
        """Return the engines that are recent enough, and have reported since they last failed."""
        now = time.monotonic()
        offering = [node for node in status.nodes if node.slots and node.heard_s < _QUIET_SECONDS]
        nodes = [node for node in offering if node.serving >= self._oldest.version]
        self._eligible = {node.id for node in nodes}
        return [node for node in nodes if node.heard_s < now - self._failed_at.get(node.id, -math.inf)]

    def _raise_if_stuck(self, status: NodeStatus) -> None:
        """Raise the node's failure, or say why no rollouts came if the time is up."""
        if status.failure is not None:
            raise status.failure.as_error()
        waited = time.monotonic() - self._progress_at
        offering = [node for node in status.nodes if node.slots]
        if self._timeout is None:
            return
        limit = self._timeout if offering else min(self._timeout, NOBODY_SECONDS)
        if waited <= limit:
            return
        if self._calls:
            why = f"{len(self._calls)} requests are still with their engines"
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
        """Send batches to the engines that have a free slot, the least busy first."""
        busy = Counter(call.node for call in self._calls)
        while len(self._calls) < MAX_AT_ONCE:
            free = [node for node in engines if busy[node.id] < node.slots]
            if not free:
                return
            node = min(free, key=lambda it: (busy[it.id] / it.slots, self._failed_at.get(it.id, 0)))
            batch = self._waiting_batch(node.id) or self._late_batch(node.id)
            if batch is None:
                engines = [other for other in engines if other is not node]
                continue
            payload = payloads.encode(batch.request)
            connection = NodeConnection(self._session.home, self._deadline())
            call = _EngineCall(batch, node.id, node_label(node.name, node.id), node.serving, connection)
            self._calls.append(call)
            busy[node.id] += 1
            threading.Thread(target=self._run_call, args=[call, payload], daemon=True).start()

    def _waiting_batch(self, idle_node: str) -> _PromptBatch | None:
        """Take a batch for an idle node. It gets one that it has failed only when all the others have failed it too."""
        for batch in self._waiting:
            if idle_node not in batch.tried or batch.tried >= self._eligible:
                self._waiting.remove(batch)
                return batch
        return None

    def _late_batch(self, idle_node: str) -> _PromptBatch | None:
        """Return a batch that is overdue at every engine that has it, for an idle node to try as well."""
        usual = _LATE_FACTOR * statistics.median(self._durations) if self._durations else _FIRST_LATE_SECONDS
        cutoff = time.monotonic() - max(usual, _LATE_SECONDS)
        for batch in dict.fromkeys(call.batch for call in self._calls):
            calls = [call for call in self._calls if call.batch is batch]
            is_late = all(call.started_at < cutoff for call in calls)
            has_had_it = idle_node in batch.tried or any(call.node == idle_node for call in calls)
            if is_late and not has_had_it:
                return batch
        return None

    def _run_call(self, call: _EngineCall, payload: bytes) -> None:
        """Make one call, on a thread of its own. The answer is None if the call was lost."""
        answer: bytes | Error | None
        try:
            with call.connection as connection:
                answer = connection.call(MakeCall(call.node, payload), bytes)[0] or None
        except Error as error:
            answer = error
        self._ended.put((call, answer))

    def _collect(self) -> None:
        """Handle the next call that ends, if one does within a moment."""
        try:
            call, answer = self._ended.get(timeout=_POLL_SECONDS * (1 if self._waiting else 5))
        except queue.Empty:
            return
        if call not in self._calls:
            return
        self._calls.remove(call)
        if isinstance(answer, Error):
            raise answer
        batch = call.batch
        now = time.monotonic()
        duplicates = [other for other in self._calls if other.batch is batch]
        try:
            self._accept(call, answer)
        except Error as fault:
            self._handle_failure(call, fault)
            if not duplicates:
                self._waiting.appendleft(batch)
        else:
            self._progress_at = now
            self._durations.append(now - call.started_at)
            for duplicate in duplicates:
                self._calls.remove(duplicate)
                duplicate.connection.hang_up()
                if duplicate.started_at < call.started_at:
                    self._failed_at[duplicate.node] = now

    def _handle_failure(self, call: _EngineCall, fault: Error) -> None:
        """Count a failure, and raise if the batch is not to be tried again.

        A refusal may be of this engine's own limits, so it is final only once the others agree.
        """
        batch = call.batch
        batch.failures += 1
        batch.tried.add(call.node)
        if not isinstance(fault, UsageError):
            self._failed_at[call.node] = time.monotonic()
        elif batch.tried >= self._eligible or batch.failures >= MAX_TRIES:
            raise UsageError(f"{call.label} refused a request for rollouts: {as_line(fault)}") from None
        if batch.failures >= MAX_TRIES:
            last = f"{call.label}: {as_line(fault)}"
            raise EngineError(f"a request for rollouts failed {MAX_TRIES} times, last at {last}") from None

    def _accept(self, call: _EngineCall, answer: bytes | None) -> None:
        """Store the answer as its batch's rollouts, or raise if it is an error or does not fit the request."""
        if answer is None:
            raise EngineError("the request was lost")
        request = call.batch.request
        reply = payloads.decode(answer, Reply)
        if reply.error is not None:
            raise (UsageError if reply.is_request_at_fault else EngineError)(reply.error)
        if len(reply.rollouts) != len(request.prompts) * request.sampling.n:
            raise EngineError("it sent the wrong number of rollouts")
        for rollout, (prompt, _) in zip(reply.rollouts, request.samples(), strict=True):
            if rollout.position < self._oldest:
                raise EngineError(f"it generated with version {rollout.version}, which is too old")
            if rollout.position.term < self._term and rollout.version != call.serving:
                # Only the version in its row is known to be one that this trainer built on.
                raise EngineError(f"it went on to an earlier trainer's version {rollout.version}")
            is_whole = len(rollout.logprobs) == len(rollout.completion_ids) <= request.sampling.max_tokens
            if not is_whole or prompt.tokens not in (None, rollout.prompt_ids):
                raise EngineError("its rollouts do not fit the request")
            if not all(-math.inf < logprob < 1e-3 for logprob in rollout.logprobs):
                raise EngineError("its logprobs are positive or not finite")
        call.batch.rollouts = [replace(rollout, node=call.node) for rollout in reply.rollouts]
