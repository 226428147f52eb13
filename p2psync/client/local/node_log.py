"""A node's warnings and errors, passed on to the logging of the process that started it."""

import io
import json
import logging
import os
import threading

from p2psync.ipc.logs import level_number, words_of

logger = logging.getLogger("p2psync.node")

_DRAIN_SECONDS = 1.0


class NodeLogForwarder:
    """Logs each line of JSON that the node writes to `pipe`, to the logger `p2psync.node`.

    It owns the thread that reads them. `NodeProcess` makes one, and closes its own copy of `pipe` once the node has it.
    """

    def __init__(self) -> None:
        source, sink = os.pipe()
        self.pipe = io.FileIO(sink, "w")
        self._thread = threading.Thread(target=_pass_on, args=[source], name="p2psync node log", daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Wait briefly for the last lines of a node that has ended, since they may say why."""
        if self._thread is not threading.current_thread():  # a finalizer may run in any thread
            self._thread.join(_DRAIN_SECONDS)


def _pass_on(source: int) -> None:
    with open(source, "rb", buffering=0) as pipe:  # a buffer's lock would not survive a fork
        for line in pipe:
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            logger.log(level_number(entry["level"]), "%s", words_of(entry), extra={"p2psync": entry})
