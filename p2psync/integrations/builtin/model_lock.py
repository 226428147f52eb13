"""Who has the model."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


class ModelLock:
    """One at a time, in order of arrival, except that an urgent turn comes straight after the one in progress.

    Urgent turns all come from one thread, so a request that waits gets its turn between any two of them.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line = deque[object]()

    @contextmanager
    def take(self, is_urgent: bool = False) -> Iterator[None]:
        ticket = object()
        try:
            with self._changed:
                self._line.insert(1 if is_urgent else len(self._line), ticket)
                self._changed.wait_for(lambda: self._line[0] is ticket)
            yield
        finally:
            with self._changed:
                if ticket in self._line:
                    self._line.remove(ticket)
                self._changed.notify_all()
