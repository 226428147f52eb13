"""Sharing one lease on the node's weights among all the worker processes of vLLM or SGLang.

If each worker took its own lease, the node could commit a version between two of them. So `serve` holds the only one:

1. `serve` offers the lease on a private socket, with a task, and asks the engine to update its weights.
2. The engine calls p2psync's code in each worker, which connects and gets the node's memory and the task.
3. Each worker does the task, and reports its outcome on the same connection.
4. Once the engine has answered, `serve` checks that every worker has succeeded.

Nothing travels in the engine's own request or reply. Others may be able to send that request, with any arguments, and
neither engine passes on the replies of all its workers.
"""

import hmac
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

import msgspec

from p2psync.codec.packing import conform
from p2psync.codec.table import Table
from p2psync.errors import EngineError, Error
from p2psync.integrations.serving.messaging import receive, send
from p2psync.ipc.lease import Checksums, Lease
from p2psync.ipc.socket_path import socket_path
from p2psync.store.home.home import Home
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.weights import MappedWeights
from p2psync.system.files import RawFile

T = TypeVar("T")

SOCKET_VARIABLE = "P2PSYNC_LEASE_SOCKET"
SECRET_VARIABLE = "P2PSYNC_LEASE_SECRET"

# Most versions have the table of the one before, and parsing it would lengthen the engine's pause.
_parse_table = lru_cache(maxsize=1)(Table.from_compressed)


class NoOfferError(EngineError):
    """A worker was asked to update while `serve` was offering no lease."""


class _LeaseOffer(msgspec.Struct, frozen=True):
    """From `serve` to a worker. The node's memory is attached, and then one file for each of `changes`."""

    table: bytes
    checksums: bytes  # a uint64 for each entry, in the order of the table's entries
    changes: list[bytes] | None  # the slots of each
    task: object


class _WorkerOutcome(msgspec.Struct, frozen=True):
    """From a worker to `serve`: the task's result, or why it failed."""

    pid: int
    result: object = None
    error: str | None = None


@dataclass(frozen=True)
class LentVersion:
    """The leased version, as a worker sees it. The weights may change once the worker's task has returned."""

    weights: MappedWeights
    checksums: Checksums
    changes: list[ChangeSet] | None  # one for each version since the engine's last, or None if they are not known


@dataclass(frozen=True)
class LeaseLoan:
    """One offer of a lease, and the outcomes that workers have reported for it. `SharedLease.offering` makes it."""

    engine_name: str
    version: int
    offer: _LeaseOffer
    files: list[RawFile]
    outcomes: list[_WorkerOutcome] = field(default_factory=list)

    def results(self, workers: int, schema: type[T]) -> list[T]:
        """Returns each worker's result. Raises `EngineError` unless exactly that many reported, all with success."""
        results = self.each_result(schema)
        if len(results) != workers:
            raise EngineError(f"{len(results)} of {self.engine_name}'s {workers} workers took version {self.version}")
        return results

    def each_result(self, schema: type[T]) -> list[T]:
        """Like `results`, for however many workers have reported."""
        for outcome in self.outcomes:
            if outcome.error is not None:
                raise EngineError(f"{self.engine_name} cannot take version {self.version}: {outcome.error}")
        by_worker = {outcome.pid: outcome.result for outcome in self.outcomes}
        return [conform(result, schema, "a worker's result") for result in by_worker.values()]


class SharedLease:
    """`serve`'s end: lends its lease to the workers of one engine, which call `run_offered_task`.

    It owns a listening socket beside the node's own, and a thread for each connection. `VllmProcess` and
    `SglangEngine` each make one, and start their engine with its `environment`.
    """

    def __init__(self, home: Home, engine_name: str) -> None:
        self._engine_name = engine_name
        self._secret = secrets.token_hex(32)
        self._loan: LeaseLoan | None = None
        # No longer than the path of the node's socket, which is known to fit.
        self._path = socket_path(home).with_suffix(".lend").absolute()
        self._path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._path))
        self._listener.listen()
        self.environment = {SOCKET_VARIABLE: str(self._path), SECRET_VARIABLE: self._secret}
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def offering(self, lease: Lease, task: object) -> Iterator[LeaseLoan]:
        """Gives the lease and the task to every worker that connects during the block.

        A worker's outcome is in the loan before that worker returns to its engine.
        """
        assert lease.weights is not None
        table = lease.weights.table
        checksums = lease.checksums.in_order.tobytes()
        slots = None if lease.changes is None else [changes.encode_slots() for changes in lease.changes]
        offer = _LeaseOffer(table.compressed, checksums, slots, task)
        files = [lease.weights.file, *(changes.file for changes in lease.changes or [])]
        self._loan = LeaseLoan(self._engine_name, lease.position.version, offer, files)
        try:
            yield self._loan
        finally:
            self._loan = None

    def close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `_accept`
        self._path.unlink(missing_ok=True)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                worker, _ = self._listener.accept()
                threading.Thread(target=self._lend, args=[worker], daemon=True).start()

    def _lend(self, worker: socket.socket) -> None:
        with worker, suppress(OSError, EOFError, Error):  # the missing outcome fails the update
            secret, _ = receive(worker, str)
            loan = self._loan
            if loan is not None and hmac.compare_digest(secret.encode(), self._secret.encode()):
                send(worker, loan.offer, loan.files)
                loan.outcomes.append(receive(worker, _WorkerOutcome)[0])


def run_offered_task(perform: Callable[[LentVersion, T], object], schema: type[T], logger: logging.Logger) -> None:
    """A worker's end: calls `perform` with the version and the task on offer, and reports the outcome to `serve`.

    It raises only `NoOfferError`. A failed task is not raised, because SGLang would exit, and vLLM would stop reading
    its other workers' replies.
    """
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.environ[SOCKET_VARIABLE])
            send(connection, os.environ[SECRET_VARIABLE])
            offer, files = receive(connection, _LeaseOffer)
        except (KeyError, OSError, EOFError, Error) as error:
            raise NoOfferError("'p2psync serve' has no version on offer") from error
        try:
            result = perform(_open_version(offer, files), conform(offer.task, schema, "a worker's task"))
            outcome = _WorkerOutcome(os.getpid(), result)
        except Exception as error:  # a model's own `load_weights` may raise anything
            is_expected = isinstance(error, Error)
            cause = str(error) if is_expected else repr(error)
            logger.error("p2psync could not load the weights: %s", cause, exc_info=not is_expected)
            outcome = _WorkerOutcome(os.getpid(), error=cause)
        with suppress(OSError):  # `serve` has gone
            send(connection, outcome)
            connection.recv(1)  # `serve` closes the connection once it has counted the outcome


def _open_version(offer: _LeaseOffer, files: list[RawFile]) -> LentVersion:
    memory, *change_files = files
    table = _parse_table(offer.table)
    checksums = Checksums.decode(table, offer.checksums)
    changes = None
    if offer.changes is not None:
        kept = zip(change_files, offer.changes, strict=True)
        changes = [ChangeSet.decode(file, slots, len(table.segments)) for file, slots in kept]
    return LentVersion(MappedWeights(table, memory, writable=False), checksums, changes)
