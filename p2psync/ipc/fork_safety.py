"""Descriptors that a forked child, such as a data loader, must not keep.

A node learns that a client has died when its socket or pipe closes, which it would not while a child held a copy.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Closable(Protocol):
    """A socket or a pipe."""

    def close(self) -> None: ...


_kept: weakref.WeakSet[Closable] = weakref.WeakSet()
_forking = threading.RLock()


@contextmanager
def kept_from_children() -> Iterator[weakref.WeakSet[Closable]]:
    """Yield a set whose members are closed in every later child. No thread forks during the block."""
    with _forking:
        yield _kept


def _close_in_child() -> None:
    _forking.release()
    for closable in list(_kept):
        closable.close()


os.register_at_fork(before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_close_in_child)
