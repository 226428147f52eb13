"""Several processes that use one home, like the ranks of a model on one host."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from p2psync.ipc.socket_path import socket_path
from p2psync.store.home.home import Home


@contextmanager
def turn_to_start(home: Home) -> Iterator[None]:
    """Hold a lock under which to look for the node and start it, so that clients made at once start only one.

    This only spares them a failed start. The home's own lock is what keeps two nodes apart.
    """
    folder = os.open(home.path, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a folder
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_UN)  # closing would not do, if a child was forked meanwhile
        os.close(folder)


def mark(home: Home, is_shared: bool) -> None:
    """Record whether a rank started the node. One that a command or a service runs is not a rank's to start again."""
    with suppress(OSError):
        if is_shared:
            _marker(home).touch()
        else:
            _marker(home).unlink(missing_ok=True)


def is_marked(home: Home) -> bool:
    return _marker(home).exists()


def _marker(home: Home) -> Path:
    return socket_path(home).with_suffix(".shared")
