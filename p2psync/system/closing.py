"""Closing files without holding up a thread that must not wait.

The last close of a removed file frees its blocks or its memory, which can take seconds. A `RawFile` is closed wherever
its last reference goes, and in a node that may be on the network loop.
"""

import os
import threading
from contextlib import suppress
from queue import SimpleQueue

_own = threading.local()


def close_in_background() -> None:
    """From now on, have another thread close the descriptors that this thread gives to `close_descriptor`."""
    descriptors: SimpleQueue[int] = SimpleQueue()  # its `put` is safe in a finalizer

    def close_all() -> None:
        while True:
            with suppress(OSError):  # the descriptor is freed even then
                os.close(descriptors.get())

    threading.Thread(target=close_all, name="p2psync closer", daemon=True).start()
    _own.close = descriptors.put


def close_descriptor(descriptor: int) -> None:
    getattr(_own, "close", os.close)(descriptor)
