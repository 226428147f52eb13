"""Sharing one lease among vLLM's workers. With a lease each, a commit could come between them."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from p2psync.errors import Error
from p2psync.integrations.vllm.messages import ControlEnvelope, Offer, Outcome, receive, send
from p2psync.system.files import RawFile


class Lender:
    def __init__(self, path: Path, secret: str) -> None:
        self._secret = secret
        self._loan: tuple[Offer, list[RawFile], list[Outcome]] | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def lending(self, offer: Offer, files: list[RawFile]) -> Iterator[list[Outcome]]:
        """A worker's outcome is in the list before that worker tells vLLM that it is done."""
        outcomes: list[Outcome] = []
        self._loan = offer, files, outcomes
        try:
            yield outcomes
        finally:
            self._loan = None

    def close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `_accept`

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._lend, args=[self._listener.accept()[0]], daemon=True).start()

    def _lend(self, worker: socket.socket) -> None:
        with worker, suppress(OSError, EOFError, Error):  # the missing outcome fails the update
            receive(worker, ControlEnvelope)[0].check(self._secret)
            if (loan := self._loan) is not None:
                offer, files, outcomes = loan
                send(worker, offer, files)
                outcomes.append(receive(worker, Outcome)[0])
