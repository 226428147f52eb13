"""Running the built-in server's requests, together where they allow it."""

import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.builtin.drawing import Sample
from p2psync.integrations.builtin.live_model import LiveModel
from p2psync.integrations.builtin.sampler import BATCH_ROWS
from p2psync.integrations.builtin.shared_model import SharedModel
from p2psync.protocol.rollouts import Request, Rollout

_GATHER_SECONDS = 0.005  # requests that were sent together arrive one by one


@dataclass(eq=False)
class _BatchMember:
    """A request, and where its rollouts go."""

    request: Request
    asker: Asker
    may_share_batch: bool
    result: Future[list[Rollout]] = field(default_factory=Future)
    samples: list[Sample] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return self.request.sample_count


class Batcher:
    """Owns the queue of requests, and a thread that borrows the model for one batch after another while any wait.

    A request with a seed runs alone, since the other rows of a batch change the last bits of its logits.
    """

    def __init__(self, shared_model: SharedModel) -> None:
        self._shared_model = shared_model
        self._lock = threading.Lock()
        self._waiting = deque[_BatchMember]()
        self._is_running = False

    def submit(self, request: Request, asker: Asker) -> Future[list[Rollout]]:
        """The future is resolved as soon as this request has ended, even if its batch goes on."""
        queued = _BatchMember(request, asker, request.may_share_batch)
        with self._lock:
            self._waiting.append(queued)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="p2psync batches", daemon=True).start()
        return queued.result

    def _run(self) -> None:
        time.sleep(_GATHER_SECONDS)
        while batch := self._next_batch():
            try:
                with self._shared_model.borrow() as model:
                    self._generate(batch, model)
            except Exception as error:  # whatever the model raises, its askers must hear of it
                self._fail_or_retry([each for each in batch if not each.result.done()], error, len(batch) > 1)

    def _next_batch(self) -> list[_BatchMember]:
        with self._lock:
            self._is_running = bool(self._waiting)
            if not self._waiting:
                return []
            batch = [self._waiting.popleft()]
            room = BATCH_ROWS - batch[0].rows if batch[0].may_share_batch else 0
            for other in list(self._waiting):
                if other.may_share_batch and other.rows <= room:
                    self._waiting.remove(other)
                    batch.append(other)
                    room -= other.rows
            return batch

    def _generate(self, batch: list[_BatchMember], model: LiveModel) -> None:
        for queued in batch:
            try:
                queued.samples = (
                    [] if queued.asker.is_cancelled else model.sampler.samples(queued.request, queued.asker)
                )
            except UsageError as error:
                queued.result.set_exception(error)
        for _ in model.sampler.draw([sample for queued in batch for sample in queued.samples], model.position):
            self._shared_model.check_open()
            _resolve_ended(batch)
        _resolve_ended(batch)

    def _fail_or_retry(self, unfinished: list[_BatchMember], error: Exception, was_shared: bool) -> None:
        """One request may be to blame for a batch's failure, so each that has sent nothing is tried alone."""
        for queued in reversed(unfinished):
            has_streamed = queued.asker.stream is not None and any(sample.tokens for sample in queued.samples)
            if was_shared and not has_streamed:
                queued.may_share_batch = False
                queued.samples = []
                with self._lock:
                    self._waiting.appendleft(queued)
            else:
                queued.result.set_exception(error)


def _resolve_ended(batch: list[_BatchMember]) -> None:
    for queued in batch:
        if queued.result.done() or not all(sample.is_over for sample in queued.samples):
            continue
        if queued.asker.is_cancelled:
            queued.result.set_exception(EngineError("the request was cancelled"))
        else:
            queued.result.set_result([sample.rollout() for sample in queued.samples])
