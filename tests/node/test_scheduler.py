"""The scheduler alone, in virtual time, with engines that take a fixed time for each sample."""

import heapq
import math
from collections import Counter, deque
from itertools import count

import pytest

from p2psync.errors import QueueFullError
from p2psync.ipc.jobs import AddJob, JobRollouts, JobTerms
from p2psync.node.scheduling import scheduler as scheduler_module
from p2psync.node.scheduling.jobs import Job
from p2psync.node.scheduling.scheduler import Scheduler
from p2psync.protocol.conditions import Vitals
from p2psync.protocol.offers import Ability, Offer
from p2psync.protocol.records import Position, Report
from p2psync.protocol.rollouts import Prompt, Reply, Request, Rollout, Sampling

POSITION = Position(0, 0, 1)
CAPACITY = 32
ROUND_TRIP = 0.04


class Fleet:
    """It is the scheduler's carrier, and plays each engine."""

    def __init__(self, seconds):
        self.scheduler = Scheduler(self, lambda job: None)
        self.now = 0.0
        self.seconds = {bytes([number]) * 32: each for number, each in enumerate(seconds)}
        self.samples = Counter()
        self.told = []
        self._free = dict.fromkeys(self.seconds, CAPACITY)
        self._waiting = {key: deque() for key in self.seconds}
        self._events = []
        self._order = count()

    def add(self, prompts, n=1, **options):
        request = Request([Prompt(number * n, [number]) for number in range(prompts)], Sampling(n=n, **options), True)
        added = AddJob.of(next(self._order), request, JobTerms(POSITION, 0, None))
        self.scheduler.add(Job(added, POSITION, self.told.append, self.now))

    def run(self, until=math.inf, in_flight=0):
        """With `in_flight`, it adds a call of one prompt whenever fewer than so many are left."""
        while (self.scheduler.jobs or in_flight) and self.now < until:
            while len(self.scheduler.jobs) < in_flight:
                self.add(1)
            for key in self.seconds:
                offer = Offer(Ability.EXCHANGES, CAPACITY)
                report = Report(b"", bytes(32), key, 1, POSITION, 0, False, POSITION, 4, Vitals(), offer=offer)
                self.scheduler.note_report(report, self.now)
            self.scheduler.assign(self.now)
            self.now, _, event = heapq.heappop(self._events)
            event()

    def start(self, attempt):
        self._after(ROUND_TRIP / 2, lambda: (self._waiting[attempt.engine.key].append(attempt), self._admit(attempt)))

    def _admit(self, attempt):
        key = attempt.engine.key
        waiting = self._waiting[key]
        while waiting and waiting[0].slice.samples <= self._free[key]:
            admitted = waiting.popleft()
            self._free[key] -= admitted.slice.samples
            self._after(self.seconds[key], lambda admitted=admitted: self._finish(admitted))

    def _finish(self, attempt):
        self._free[attempt.engine.key] += attempt.slice.samples
        self.samples[attempt.engine.key] += attempt.slice.samples
        self._admit(attempt)
        samples = attempt.slice.request.samples()
        reply = Reply([Rollout(prompt.tokens, [seed], [-1.0], "", "stop", POSITION) for prompt, seed in samples])
        self._after(ROUND_TRIP / 2, lambda: self.scheduler.note_reply(attempt, reply, self.now))

    def _after(self, seconds, event):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    @property
    def busy_share(self):
        busy = sum(self.samples[key] * seconds for key, seconds in self.seconds.items())
        return busy / (len(self.seconds) * CAPACITY * self.now)


@pytest.mark.parametrize("prompts", [190, 200, 210, 220])
@pytest.mark.parametrize("seconds", [(1, 1, 1), (1, 1, 3)])
def test_engines_stay_busy_and_the_end_does_not_wait_for_a_slow_one(seconds, prompts):
    fleet = Fleet(seconds)
    fleet.add(prompts, n=8)
    fleet.run()
    assert fleet.busy_share > 0.9
    parts = sorted((part for part in fleet.told if isinstance(part, JobRollouts)), key=lambda part: part.start)
    assert [rollout.completion_ids[0] for part in parts for rollout in part.rollouts] == list(range(8 * prompts))


def test_many_small_calls_end_as_soon_as_one_large():
    many = Fleet([1, 1, 1])
    one = Fleet([1, 1, 1])
    for _ in range(200):
        many.add(1)
    one.add(200)
    many.run()
    one.run()
    assert many.now == pytest.approx(one.now, rel=0.1)


def test_under_a_steady_load_a_slow_engine_stays_busy():
    fleet = Fleet([1, 1, 3])
    fleet.run(until=60, in_flight=3 * CAPACITY)
    assert fleet.busy_share > 0.9


def test_a_call_with_other_options_keeps_its_place():
    fleet = Fleet([1])
    fleet.run(until=3, in_flight=4 * CAPACITY)
    fleet.add(1, stop=("a",))
    *_, job = fleet.scheduler.jobs
    fleet.run(until=9, in_flight=4 * CAPACITY)
    assert not job.missing


def test_the_queue_is_bounded_in_bytes_and_empties(monkeypatch):
    monkeypatch.setattr(scheduler_module, "MAX_JOB_BYTES", 1000)
    fleet = Fleet([1])
    fleet.add(100)  # a call that is alone may be larger
    with pytest.raises(QueueFullError, match="is full"):
        fleet.add(1)
    fleet.run()
    fleet.add(1)
    assert (fleet.scheduler.queue.waiting, fleet.scheduler.running) == (1, 0)
