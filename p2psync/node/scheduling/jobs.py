"""A client's job, the slices that it is cut into, and the attempts to get each slice's rollouts from an engine."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

import msgspec
from msgspec.structs import replace

from p2psync.ipc.jobs import AddJob, FromScheduler
from p2psync.node.scheduling.engines import KnownEngine
from p2psync.node.scheduling.prefixes import marks_of
from p2psync.protocol.exchanges import BUNDLE_BYTES
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import MAX_SAMPLES, MAX_TOKENS, Prompt, Request

_PROMPT_DECODER = msgspec.msgpack.Decoder(Prompt)
_ARRIVALS = count()
_SMALL_GROUP = 8  # so many samples of a prompt stay together, since an engine then reads the prompt once


@dataclass(eq=False)
class JobSlice:
    """Consecutive samples of a job, as one request: some whole prompts, or some samples of one."""

    job: "Job"
    start: int  # the index of its first sample in the job
    request: Request
    marks: list[list[int]]  # of each prompt
    attempts: list["SliceAttempt"] = field(default_factory=list)  # under way. A late slice has several
    failures: int = 0
    tried: set[bytes] = field(default_factory=set)  # the engines that failed it or refused it
    has_streamed: bool = False

    @property
    def samples(self) -> int:
        return self.request.sample_count

    def name_prompts(self, index: int | None) -> str:
        """Names one of its prompts, or else all, by their indices in the job."""
        first = self.start // self.job.request.sampling.n
        prompts = len(self.request.prompts)
        if prompts == 1 or (index is not None and index < prompts):
            return f"prompt {first + (index if index and prompts > 1 else 0)}"
        return f"one of prompts {first} to {first + prompts - 1}"


@dataclass(eq=False)
class SliceAttempt:
    """One slice at one engine."""

    slice: JobSlice
    engine: KnownEngine
    load: int
    serving: int  # the version that the engine's report showed
    started_at: float
    id: int = field(default_factory=count().__next__)

    @property
    def most_tokens(self) -> int:
        """How long one of its samples can become."""
        return min(self.slice.request.sampling.max_tokens, self.engine.report.offer.context or MAX_TOKENS)


class Job:
    """One call's prompts, and how far they have got. `Scheduler` owns it, and `JobQueue` has it while some wait."""

    def __init__(self, added: AddJob, oldest: Position, tell: Callable[[FromScheduler], None], now: float) -> None:
        self.id = added.id
        self.number = next(_ARRIVALS)
        self.request = added.request
        self.terms = added.terms
        self.needs = added.needs
        self.oldest = oldest
        self.tell = tell
        self.size = sum(map(len, added.prompts))
        self.samples = len(added.prompts) * self.request.sampling.n
        self.missing = self.samples
        self.progress_at = now
        self.slices: set[JobSlice] = set()  # that have been cut, and are not done
        self.retries: deque[JobSlice] = deque()
        self._prompts = added.prompts
        self._cut = 0  # samples
        self._peeked: tuple[int, Prompt, list[int]] | None = None

    @property
    def uncut(self) -> int:
        return self.samples - self._cut

    @property
    def next_marks(self) -> list[int]:
        return self._prompt_at(self._cut // self.request.sampling.n)[1]

    def cut(self, wanted: int) -> JobSlice:
        """Cuts off about this many samples, unless the client has fixed the prompts in a request."""
        n = self.request.sampling.n
        first, done = divmod(self._cut, n)
        wanted = max(wanted, min(n, _SMALL_GROUP))
        if self.terms.batch_size is not None:
            stop = first + max(min(self.terms.batch_size, MAX_SAMPLES // n), 1)
        elif done or wanted < n:
            stop = first + 1
            n = min(wanted, n - done)
        else:
            stop = self._stop_within_a_bundle(first, first + wanted // n)
        found = [self._prompt_at(index) for index in range(first, min(stop, len(self._prompts)))]
        prompts = [replace(prompt, seed=prompt.seed + done) for prompt, _ in found]
        request = replace(self.request, prompts=prompts, sampling=replace(self.request.sampling, n=n))
        piece = JobSlice(self, self._cut, request, [marks for _, marks in found])
        self._cut += piece.samples
        self.slices.add(piece)
        return piece

    def _stop_within_a_bundle(self, first: int, stop: int) -> int:
        size = 0
        for index, prompt in enumerate(self._prompts[first:stop], first):
            size += len(prompt)
            if size > BUNDLE_BYTES and index > first:
                return index
        return stop

    def _prompt_at(self, index: int) -> tuple[Prompt, list[int]]:
        if self._peeked is None or self._peeked[0] != index:
            prompt = _PROMPT_DECODER.decode(self._prompts[index])
            self._peeked = index, prompt, marks_of(prompt)
        return self._peeked[1:]


def oldest_within(last: Position, max_lag: int) -> Position:
    """Returns the earliest position whose rollouts are recent enough."""
    version = max(last.version - max_lag, 1)
    if max_lag == 0:
        return Position(*last.term, version)
    # Older versions may be of an earlier term. The node leaves out engines whose weights were superseded.
    return Position(last.generation, 0, version)
