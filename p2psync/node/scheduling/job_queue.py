"""The jobs that wait for an engine, and which engine gets which next.

An engine gets more as soon as it has room, so a faster one gets more in all. Jobs go in the order of their arrival,
except that one may wait for the engine that has seen its prefix, if a job close behind it can use the room instead.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import count, islice

from p2psync.node.scheduling.engines import KnownEngine
from p2psync.node.scheduling.jobs import Job, JobSlice
from p2psync.node.scheduling.prefixes import PrefixIndex
from p2psync.protocol.records import Position

_LOOK_AHEAD = 32  # jobs
_MOST_PASSES = 64  # by later jobs, before a job stops waiting for its engine
_PREFIX_WORTH = 0.25  # of an engine's capacity: so much fuller than another may it be, and still be preferred
_FAR_SLOWER = 2.0  # less may be chance, since samples differ in length
_ROUNDS = 2  # slices of a job for each slot, which lets the load even out

_Kind = tuple[Position, int]  # a job's `oldest` and `needs`, which decide the engines that suit it


class JobQueue:
    """Holds each job that has samples to cut, or slices to retry. `Scheduler` owns it."""

    def __init__(self) -> None:
        self._kinds: dict[_Kind, OrderedDict[Job, int]] = {}  # each job with how often it has been passed
        self._prefixes = PrefixIndex()
        self._turns = count(1)
        self._grown_at = 0.0
        self.waiting = 0  # samples

    def add(self, job: Job) -> None:
        self._kinds.setdefault((job.oldest, job.needs), OrderedDict())[job] = 0
        self.waiting += job.uncut
        self._grown_at = job.progress_at

    def retry(self, piece: JobSlice, now: float) -> None:
        """Puts a slice that has failed at the front."""
        job = piece.job
        jobs = self._kinds.setdefault((job.oldest, job.needs), OrderedDict())
        jobs[job] = 0
        jobs.move_to_end(job, last=False)
        job.retries.append(piece)
        self.waiting += piece.samples
        self._grown_at = now

    def remove(self, job: Job) -> None:
        jobs = self._kinds.get((job.oldest, job.needs))
        if jobs is not None and jobs.pop(job, None) is not None:
            self.waiting -= job.uncut + sum(piece.samples for piece in job.retries)
            if not jobs:
                del self._kinds[job.oldest, job.needs]

    def assignments(
        self, engines: list[KnownEngine], running: Callable[[], int], now: float
    ) -> Iterator[tuple[JobSlice, KnownEngine]]:
        """Yields slices with their engines while any has room. The caller adds each to the load before the next."""
        suited = {kind: [engine for engine in engines if engine.suits(*kind)] for kind in self._kinds}
        while kinds := suited.keys() & self._kinds.keys():
            kind = min(kinds, key=lambda each: next(iter(self._kinds[each])).number)
            # Near the end, work that waits at a slow engine would be done later than by the next that is free.
            may_queue = 2 * self.waiting >= running()
            free = [engine for engine in suited[kind] if engine.has_room(may_queue)]
            free = self._without_stragglers(free, suited[kind], now)
            found = self._next_of(self._kinds[kind], suited[kind], free) if free else None
            if found is None:
                del suited[kind]
            else:
                self._note(*found)
                yield found

    def _without_stragglers(self, free: list[KnownEngine], suited: list[KnownEngine], now: float) -> list[KnownEngine]:
        """Leaves out the engines that would still be at one slice when far faster ones had done all that waits."""
        moving = [
            engine for engine in suited if now < engine.answered_at + 2 * engine.seconds and not engine.has_failed
        ]
        if not (free and moving):
            return free
        slow_from = _FAR_SLOWER * min(engine.seconds for engine in moving)
        fast = [engine for engine in moving if engine.seconds <= slow_from]
        if now < self._grown_at + slow_from:
            return free  # more work keeps coming, so no slice is the last
        if sum(2 * engine.load - engine.capacity for engine in fast) < 0:
            return free  # so that a light load keeps its prefixes where they are, and every engine's time stays known
        all_done_in = self.waiting / sum(engine.load / engine.seconds for engine in fast) + slow_from / _FAR_SLOWER
        # A slice that must first wait at its engine may take twice that engine's time.
        return [it for it in free if it.seconds <= max(slow_from, all_done_in / (1 + (it.load >= it.capacity)))]

    def _next_of(
        self, jobs: OrderedDict[Job, int], suited: list[KnownEngine], free: list[KnownEngine]
    ) -> tuple[JobSlice, KnownEngine] | None:
        slots = sum(engine.report.slots for engine in suited)
        passed: list[Job] = []
        for job in jobs:
            if job.retries and (found := _retry_of(job, suited, free)):
                return found
            if not job.uncut:
                continue
            familiar = self._familiar_with(job, suited)
            if not familiar or not familiar.isdisjoint(free) or jobs[job] >= _MOST_PASSES:
                jobs.update((other, jobs[other] + 1) for other in passed)
                return _cut_for(job, free, familiar, slots)
            passed.append(job)
            if len(passed) == _LOOK_AHEAD:
                break
        return next((_cut_for(job, free, set(), slots) for job in islice(passed, 1)), None)

    def _familiar_with(self, job: Job, suited: list[KnownEngine]) -> set[KnownEngine]:
        keys = self._prefixes.seen_by(job.next_marks)
        return {engine for engine in suited if engine.key in keys and not engine.has_failed} if keys else set()

    def _note(self, piece: JobSlice, engine: KnownEngine) -> None:
        job = piece.job
        self.waiting -= piece.samples
        engine.last_turn = next(self._turns)
        for marks in piece.marks if engine.may_have_cache else []:
            self._prefixes.note(marks, engine.key)
        if not (job.uncut or job.retries):
            self.remove(job)


def least_busy(engines: list[KnownEngine], familiar: set[KnownEngine] = set()) -> KnownEngine:  # noqa: B006
    return min(engines, key=lambda it: (it.load / it.capacity - _PREFIX_WORTH * (it in familiar), it.last_turn))


def _cut_for(job: Job, free: list[KnownEngine], familiar: set[KnownEngine], slots: int) -> tuple[JobSlice, KnownEngine]:
    engine = least_busy(free, familiar)
    return job.cut(min(math.ceil(job.samples / (_ROUNDS * slots)), engine.most_samples)), engine


def _retry_of(job: Job, suited: list[KnownEngine], free: list[KnownEngine]) -> tuple[JobSlice, KnownEngine] | None:
    """An engine gets a slice that it has failed only when all the others have failed it too."""
    for piece in job.retries:
        is_tried_by_all = all(engine.key in piece.tried for engine in suited)
        if candidates := [engine for engine in free if is_tried_by_all or engine.key not in piece.tried]:
            job.retries.remove(piece)
            return piece, least_busy(candidates)
    return None
