"""Running the trainer's requests on a worker's engine, as many at once as that has room for."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from p2psync.client.rollouts.asker import Asker, Generate
from p2psync.errors import Error, UsageError
from p2psync.protocol.request_checks import check_request
from p2psync.protocol.rollouts import Reply, Request

logger = logging.getLogger("p2psync")

_IDLE_SECONDS = 30.0  # after which a thread ends


class _WaitingTask(NamedTuple):
    """A request, and where its reply goes."""

    request: Request
    asker: Asker
    on_reply: Callable[[Reply], None]


class TaskRunner:
    """Gives each request a thread on which to call the engine, in the order of arrival. `EngineSession` owns it."""

    def __init__(self, generate: Generate, capacity: int) -> None:
        self.capacity = capacity  # in samples
        self._generate = generate
        self._lock = threading.Lock()
        self._waiting: deque[_WaitingTask] = deque()
        self._admitted = queue.SimpleQueue[_WaitingTask]()
        self._running = 0  # samples
        self._idle_threads = 0

    def add(self, request: Request, asker: Asker, on_reply: Callable[[Reply], None]) -> None:
        """`on_reply` is called on the request's own thread, unless the asker has cancelled by then."""
        with self._lock:
            self._waiting.append(_WaitingTask(request, asker, on_reply))
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self._running < self.capacity:
            task = self._waiting.popleft()
            self._running += task.request.sample_count
            self._admitted.put(task)
            if self._idle_threads:
                self._idle_threads -= 1
            else:  # a daemon, which `ThreadPoolExecutor` has not: a hung engine must not keep the process alive
                threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            with suppress(queue.Empty):
                self._run(self._admitted.get(timeout=_IDLE_SECONDS))
                continue
            with self._lock:
                if self._idle_threads:  # or else a task has just been admitted for it
                    self._idle_threads -= 1
                    return

    def _run(self, task: _WaitingTask) -> None:
        reply = None if task.asker.is_cancelled else self._reply_to(task)
        with self._lock:
            self._running -= task.request.sample_count
            self._idle_threads += 1
            self._admit()
        if reply is not None and not task.asker.is_cancelled:
            task.on_reply(reply)

    def _reply_to(self, task: _WaitingTask) -> Reply:
        try:
            check_request(task.request)
            return Reply(self._generate(task.request, task.asker))
        except Exception as error:  # whatever an engine raises, the trainer must hear of it
            if not (isinstance(error, UsageError) or task.asker.is_cancelled):
                logger.error("a request for rollouts failed: %s", error, exc_info=not isinstance(error, Error))
            return Reply.of_error(error)
