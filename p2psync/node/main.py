"""The entry point of the node process.

The client that starts it writes the settings as one line on stdin. One reply on stdout says that the node is up, or why
it is not. `sys.argv[2]` is the descriptor of a pipe, on which that client reads warnings.
"""

import gc
import logging
import os
import sys
from contextlib import suppress
from typing import NoReturn

import msgspec

from p2psync.errors import Error
from p2psync.ipc.framing import framed
from p2psync.ipc.logs import event, log_only_to, start_node_log
from p2psync.ipc.requests import NodeReply
from p2psync.ipc.status import Failure
from p2psync.node.log_queue import LogQueue
from p2psync.node.resources import NodeResources, acquire_resources
from p2psync.node.starter import end_with_starter
from p2psync.options.node_settings import Settings
from p2psync.store.home.home import Home
from p2psync.system.closing import close_in_background

logger = logging.getLogger("p2psync.node")


class _NodeMain:
    """Starts the node, replies once to the client that started it, and ends the process.

    It keeps the real stdout for that reply, and sends anything that libraries print to stderr.
    """

    def __init__(self) -> None:
        self._resources: NodeResources | None = None
        self._log: LogQueue | None = None
        self._reply_to: int | None = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def run(self, settings: Settings, log_pipe: int) -> None:
        try:
            options = settings.options
            home = Home(settings.home)
            log = start_node_log(home / "node.log", options.log_format, options.log_level, log_pipe)
            self._resources = acquire_resources(settings)
            metrics_server = None
            if options.metrics is not None:
                from p2psync.node.monitoring.metrics_server import MetricsServer

                metrics_server = MetricsServer(options.metrics)
            # Modules live as long as the node. Walking their objects would slow its start, and later stall its loop.
            gc.disable()
            from p2psync.node.service import run_node  # slow to import, so mistakes in the settings are told first

            gc.freeze()
            gc.enable()
            self._log = LogQueue(log)
            log_only_to(self._log)
            close_in_background()
            run_node(
                settings, self._resources, metrics_server, lambda: self._reply(None), on_stop=lambda: self._exit(0)
            )
        except Exception as error:
            if self._reply_to is None or not isinstance(error, Error | OSError):
                logger.exception("the node failed", extra=event("crashed"))
            self._drain_log()  # the starter ends this process as soon as it has the reply
            self._reply(Failure.of(error))
            self._exit(1)

    def _reply(self, failure: Failure | None) -> None:
        if self._reply_to is not None:
            with suppress(BrokenPipeError), open(self._reply_to, "wb") as starter:
                starter.write(framed(NodeReply(failure)))
            self._reply_to = None

    def _exit(self, status: int) -> NoReturn:
        """Ends the process at once: a thread may be deep in a kernel, and the home survives any sudden end."""
        if self._resources is not None:
            with suppress(OSError):
                os.unlink(self._resources.control.getsockname())
        self._drain_log()
        os._exit(status)

    def _drain_log(self) -> None:
        if self._log is not None:
            self._log.drain()


def main() -> None:
    os.umask(0o077)  # for files that libraries open, like the log after its rotation
    line = sys.stdin.buffer.readline()
    if not line:
        return  # the client was stopped while it started this process
    end_with_starter()
    _NodeMain().run(msgspec.json.decode(line, type=Settings), log_pipe=int(sys.argv[2]))
