"""Running the scheduler on the network loop, between the clients' connections and the swarm's calls."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import trio

from p2psync.errors import Error, NotReadyError
from p2psync.ipc.framing import framed
from p2psync.ipc.jobs import PULSE_SECONDS, AddJob, FrameSplitter, FromScheduler, JobFailed, Pulse, ToScheduler
from p2psync.ipc.reasons import engine_failures
from p2psync.ipc.status import Failure, NodeStatus
from p2psync.node.driver import Driver
from p2psync.node.scheduling.engine_link import ExchangeSession, call_alone
from p2psync.node.scheduling.jobs import Job, SliceAttempt, oldest_within
from p2psync.node.scheduling.scheduler import Scheduler
from p2psync.node.storage.version_writer import VersionWriter
from p2psync.protocol.records import NOTHING, Position, Report
from p2psync.protocol.rollouts import Delta, Reply

_READ_BYTES = 1 << 18
# Each exchange costs both nodes some signatures, so a busy engine gets its work in bundles.
_LEAST_PAUSE_SECONDS = 0.01
_PAUSE_SECONDS_PER_SESSION = 0.003
_PAUSE_SECONDS_PER_JOB = 0.0001
_MOST_PAUSE_SECONDS_FOR_JOBS = 0.025


class _SchedulerClient:
    """One client's jobs, and the messages that wait to be sent to it."""

    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        self._unsent = bytearray()
        self._has_unsent = trio.Event()

    def tell(self, message: FromScheduler) -> None:
        if not (self._unsent and isinstance(message, Pulse)):  # or they would pile up for a suspended client
            self._unsent += framed(message)
            self._has_unsent.set()

    async def keep_sending(self, stream: trio.SocketStream) -> None:
        with suppress(trio.BrokenResourceError):
            while True:
                await self._has_unsent.wait()
                self._has_unsent = trio.Event()
                data = memoryview(self._unsent)
                self._unsent = bytearray()
                await stream.send_all(data)


class SchedulerService:
    """Owns a trainer's `Scheduler`, and its sessions with engines. The control server hands it each client."""

    def __init__(
        self, driver: Driver, writer: VersionWriter, status: Callable[[], NodeStatus], nursery: trio.Nursery
    ) -> None:
        self._driver = driver
        self._writer = writer
        self._status = status
        self._nursery = nursery
        self._scheduler = Scheduler(self, self._forget)
        self._clients: set[_SchedulerClient] = set()
        self._owners: dict[Job, _SchedulerClient] = {}
        self._sessions: dict[bytes, ExchangeSession] = {}  # by the engine's key
        self._lone_calls: dict[SliceAttempt, trio.CancelScope] = {}
        self._changed = trio.Event()

    @property
    def last_position(self) -> Position:
        """The last version that the node has been given, which it may still be encoding."""
        return max(self._writer.in_progress, self._held)

    @property
    def _context(self) -> int:
        """The most tokens that every engine takes, or 0 if none has said."""
        now = trio.current_time()
        offers = (engine.report.offer for engine in self._scheduler.engines.values() if engine.is_offering(now))
        return min((offer.context for offer in offers if offer.context), default=0)

    def note_report(self, report: Report) -> None:
        self._scheduler.note_report(report, trio.current_time())
        if report.slots:
            self._changed.set()

    async def run(self) -> None:
        tick_at = 0.0
        while True:
            with trio.move_on_at(tick_at if self._clients else float("inf")):
                await self._changed.wait()
            self._changed = trio.Event()
            now = trio.current_time()
            is_tick = now >= tick_at
            if is_tick:
                tick_at = now + PULSE_SECONDS
                self._review()
            if self._writer.term.is_active:
                self._scheduler.term = self._held.term
                self._scheduler.assign(now)
            if is_tick:
                self._scheduler.tick(now, cache(self._describe_swarm))

    async def serve(self, stream: trio.SocketStream) -> None:
        """Takes a client's jobs until it closes the connection, and then cancels those that are left."""
        client = _SchedulerClient()
        splitter = FrameSplitter(ToScheduler)
        self._clients.add(client)
        client.tell(self._pulse())
        self._changed.set()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client.keep_sending, stream)
                with suppress(trio.BrokenResourceError, Error):
                    while data := await stream.receive_some(_READ_BYTES):
                        for message in splitter.feed(data):
                            self._obey(client, message)
                        self._changed.set()
                nursery.cancel_scope.cancel()
        finally:
            self._clients.remove(client)
            for job in list(client.jobs.values()):
                self._scheduler.end(job)
            self._changed.set()

    # The scheduler's `Carrier`

    def start(self, attempt: SliceAttempt) -> None:
        key = attempt.engine.key
        if not attempt.engine.has_exchanges:
            self._lone_calls[attempt] = trio.CancelScope()
            self._nursery.start_soon(self._call_alone, attempt, self._lone_calls[attempt])
            return
        if key not in self._sessions or self._sessions[key].has_ended:
            self._sessions[key] = ExchangeSession(partial(self._driver.rpc_router.call, key), self, self._pause)
            self._nursery.start_soon(self._run_session, key, self._sessions[key])
        self._sessions[key].start(attempt)

    def cancel(self, attempt: SliceAttempt) -> None:
        if attempt in self._lone_calls:
            self._lone_calls.pop(attempt).cancel()
        elif attempt.engine.key in self._sessions:
            self._sessions[attempt.engine.key].cancel(attempt)

    # The sessions' `Outcomes`

    def note_delta(self, attempt: SliceAttempt, delta: Delta) -> None:
        self._scheduler.note_delta(attempt, delta, trio.current_time())

    def note_reply(self, attempt: SliceAttempt, reply: Reply) -> None:
        failure = self._writer.failure
        if failure is not None and failure.bars_the_trainer:  # it may have come to light with this very answer
            self._scheduler.end(attempt.slice.job, failure.as_error())
        self._scheduler.note_reply(attempt, reply, trio.current_time())
        self._changed.set()

    @property
    def _held(self) -> Position:
        seal = self._driver.executor.store.held
        return NOTHING if seal is None else seal.position

    def _obey(self, client: _SchedulerClient, message: ToScheduler) -> None:
        if not isinstance(message, AddJob):
            if message.id in client.jobs:
                self._scheduler.end(client.jobs[message.id])
            return
        try:
            last = message.terms.last or self.last_position
            if last == NOTHING:
                raise NotReadyError("the trainer has published no version yet")
            job = Job(message, oldest_within(last, message.terms.max_lag), client.tell, trio.current_time())
            self._scheduler.add(job)
        except Error as error:
            client.tell(JobFailed(message.id, Failure.of(error)))
        else:
            client.jobs[job.id] = job
            self._owners[job] = client

    def _forget(self, job: Job) -> None:
        del self._owners.pop(job).jobs[job.id]

    def _review(self) -> None:
        """Tells the clients that the node lives, and applies what it has learnt of forks and of lost versions."""
        pulse = self._pulse()
        for client in self._clients:
            client.tell(pulse)
        if not self._scheduler.jobs:
            return
        for engine in self._scheduler.engines.values():
            engine.report = self._driver.swarm.vetted(engine.report)
        if (failure := self._writer.failure) is not None:
            for job in [job for job in self._scheduler.jobs if failure.bars_the_trainer or job.oldest > self._held]:
                self._scheduler.end(job, failure.as_error())

    def _pulse(self) -> Pulse:
        return Pulse(self._scheduler.queue.waiting, self._scheduler.running, self.last_position.version, self._context)

    def _describe_swarm(self) -> tuple[int, str]:
        status = self._status()
        return len(status.nodes), engine_failures(status)

    def _pause(self) -> float:
        for_calls = min(_PAUSE_SECONDS_PER_JOB * len(self._scheduler.jobs), _MOST_PAUSE_SECONDS_FOR_JOBS)
        return max(_LEAST_PAUSE_SECONDS, for_calls, _PAUSE_SECONDS_PER_SESSION * len(self._sessions))

    async def _run_session(self, key: bytes, session: ExchangeSession) -> None:
        await session.run()
        if self._sessions.get(key) is session:
            del self._sessions[key]

    async def _call_alone(self, attempt: SliceAttempt, scope: trio.CancelScope) -> None:
        with scope:
            reply = await call_alone(attempt, partial(self._driver.rpc_router.call, attempt.engine.key))
            self._lone_calls.pop(attempt, None)
            self.note_reply(attempt, reply)
