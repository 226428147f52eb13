"""Writing the node's log in a thread, so that logging never waits for the disk."""

import logging
import queue
import threading

_MAX_QUEUED_LINES = 10_000
_DRAIN_SECONDS = 1.0


class LogQueue(logging.Handler):
    """Passes each record to another handler, in order, in a thread that it owns. `main` makes it the only handler.

    While the disk is stalled, lines past the queue's limit are dropped.
    """

    def __init__(self, target: logging.Handler) -> None:
        super().__init__(target.level)
        self._target = target
        self._queue: queue.SimpleQueue[logging.LogRecord | threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="p2psync log", daemon=True).start()

    def handle(self, record: logging.LogRecord) -> bool:
        """Queue a record. Unlike the base class this takes no lock."""
        has_space = self._queue.qsize() < _MAX_QUEUED_LINES
        if has_space:
            self._queue.put(record)
        return has_space

    def drain(self) -> None:
        """Wait briefly until the lines so far are written."""
        reached = threading.Event()
        self._queue.put(reached)
        reached.wait(_DRAIN_SECONDS)

    def _run(self) -> None:
        while True:
            self._write(self._queue.get())  # in no variable, since a record's traceback may hold a whole model

    def _write(self, item: logging.LogRecord | threading.Event) -> None:
        if isinstance(item, threading.Event):
            item.set()
            return
        try:
            self._target.handle(item)
        except Exception:  # a line that cannot be formatted must not end the log
            self._target.handleError(item)
