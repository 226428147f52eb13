"""Starts a node: settings come as a line on stdin, and one reply on stdout says that it is up, or why not."""

import logging
import logging.handlers
import os
import sys
from contextlib import suppress
from typing import NoReturn

import msgspec

from p2psync.errors import Error
from p2psync.node import ipc
from p2psync.node.premises import Premises, take_premises
from p2psync.node.settings import Settings
from p2psync.node.starter import end_with_starter
from p2psync.store.home import Home

logger = logging.getLogger("p2psync.node")


class _Process:
    def __init__(self) -> None:
        self._premises: Premises | None = None
        self._reply_to: int | None = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def run(self, settings: Settings) -> None:
        try:
            self._premises = take_premises(settings)
            from p2psync.node.service import run_node  # slow to import, so mistakes in the settings are told first

            _log_to(self._premises.home)
            run_node(settings, self._premises, on_ready=lambda: self._reply(None), on_stop=lambda: self._exit(0))
        except Exception as error:
            if self._reply_to is None or not isinstance(error, Error | OSError):
                logger.exception("the node failed")
            self._reply(ipc.Failure.of(error))
            self._exit(1)

    def _reply(self, failure: ipc.Failure | None) -> None:
        if self._reply_to is not None:
            with suppress(BrokenPipeError), open(self._reply_to, "wb") as starter:
                starter.write(ipc.framed(ipc.Reply(failure)))
            self._reply_to = None

    def _exit(self, status: int) -> NoReturn:
        """At once: a thread may be deep in a kernel, and the home is written to survive any sudden end."""
        if self._premises is not None:
            with suppress(OSError):
                os.unlink(self._premises.control.getsockname())
        os._exit(status)


def _log_to(home: Home) -> None:
    handler = logging.handlers.RotatingFileHandler(home / "node.log", "a", 4 << 20, 1, "utf-8")
    # Importing libp2p adds a root handler, which `force` removes.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler], force=True)
    logging.getLogger("p2psync").setLevel(logging.INFO)
    if "LIBP2P_DEBUG" not in os.environ:
        logging.getLogger("libp2p").setLevel(logging.CRITICAL)  # it logs every closed connection as an error


def main() -> None:
    os.umask(0o077)  # for files that libraries open, like the log after its rotation
    settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=Settings)
    end_with_starter()
    _Process().run(settings)
