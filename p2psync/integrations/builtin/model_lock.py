"""The lock by which requests and updates take turns with the model."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


class ModelLock:
    """A lock that is granted in order of arrival, except that an urgent taker goes straight after the holder.

    `SharedModel` owns it. Urgent takers all come from one thread, so a waiting request runs between any two of them.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue = deque[object]()  # the first holds the lock

    @contextmanager
    def take(self, is_urgent: bool = False) -> Iterator[None]:
        ticket = object()
        try:
            with self._changed:
                self._queue.insert(1 if is_urgent else len(self._queue), ticket)
                self._changed.wait_for(lambda: self._queue[0] is ticket)
            yield
        finally:
            with self._changed:
                if ticket in self._queue:
                    self._queue.remove(ticket)
                self._changed.notify_all()
