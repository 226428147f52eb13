"""A client's session with the node in its home, which it started or found running."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import NoneType
from typing import TypeVar

from p2psync.client.arguments import check_timeout
from p2psync.client.local import shared_home
from p2psync.client.local.checked_weights import CheckedWeights, damage_in
from p2psync.client.local.process import NodeProcess
from p2psync.codec.checksum import checksum
from p2psync.codec.segment_set import SegmentSet
from p2psync.codec.table import Entry, Table
from p2psync.errors import HomeInUseError, InviteError, UsageError, WaitTimeoutError
from p2psync.ipc.connection import (
    NodeConnection,
    NodeGoneError,
    NodeSilentError,
    ask,
    ask_options,
    ask_status,
    deadline_for,
    status_if_running,
)
from p2psync.ipc.lease import Checksums, Lease
from p2psync.ipc.requests import Borrow, Loan, Purpose, Suspect
from p2psync.ipc.status import NodeStatus
from p2psync.options.checks import listens_on_ports, unmet_options
from p2psync.options.node_settings import Settings
from p2psync.protocol.invite import Invite
from p2psync.protocol.records import NOTHING
from p2psync.store.home.home import Home
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.weights import MappedWeights
from p2psync.system.files import RawFile

logger = logging.getLogger("p2psync")

_RACE_SECONDS = 3.0  # between a node's locking its home and its opening the socket
_WARN_AFTER_SECONDS = 2.0
_MAX_RESTARTS = 16  # within one request, as the other ranks of a host leave in turn

T = TypeVar("T")


class Session:
    """Starts the home's node or attaches to it, and makes each request to it on a new connection.

    It owns the node's process if it started one, and this process's mapping of the node's weights. Every client has
    one, and so have the commands that run a node.
    """

    def __init__(
        self,
        home: Home,
        settings: Settings,
        may_attach: bool = True,
        is_shared: bool = False,
        deadline: float | None = None,
        may_start: bool = True,
    ) -> None:
        """Start a node with `settings`, or attach to one that runs and agrees with them.

        With `is_shared`, the ranks on this host use one node, and when its starter leaves another starts it again.
        `deadline` is for the answer of a node that already runs. Without `may_start`, any node in the home will do.
        """
        self.home = home
        self.is_shared = is_shared
        self._settings = settings
        self.node_pid = 0  # as of the last status
        self._restarting = threading.Lock()
        self.seen = NOTHING  # the latest version that the node is known to have held
        self.has_lost_node = False  # whether a call has failed for that reason
        self._process: NodeProcess | None = None
        self._owner = os.getpid()
        self._mapped: tuple[bytes, MappedWeights] | None = None  # the name of the node's memory, and its mapping
        self._is_closed = False
        self._warned_globs: list[str] = []
        if not may_start:
            self.status(deadline=deadline)
            return
        home.create()
        running = self._find_or_start(settings, deadline)
        if running is not None:
            self._attach(running, may_attach, deadline)

    def _attach(self, running: NodeStatus, may_attach: bool, deadline: float | None) -> None:
        """Raise if the running node will not do, and warn of the options in which it differs."""
        home = self.home
        settings = self._settings
        needs_own_node = (
            not may_attach or settings.trainer.takeover or settings.trainer.key or settings.trainer.has_owners
        )
        if needs_own_node or not listens_on_ports(running.addresses, settings.options):
            raise home.in_use()
        _check_membership(running, settings, home)
        _check_share(running, settings, home)
        if self._may_restart_node:
            return
        if unmet := unmet_options(settings.options, ask_options(home, deadline)):
            names = ", ".join(unmet)
            logger.warning("a node already runs in %s, and keeps the options that it was started with: %s", home, names)

    def _find_or_start(self, settings: Settings, deadline: float | None = None) -> NodeStatus | None:
        """Return the status of the node that runs, or start one and return None."""
        with shared_home.turn_to_start(self.home):
            give_up_at = time.monotonic() + _RACE_SECONDS
            while (running := status_if_running(self.home, deadline)) is None:
                try:
                    self._process = NodeProcess(self.home, settings)
                except HomeInUseError:
                    if time.monotonic() > give_up_at:
                        raise
                else:
                    shared_home.mark(self.home, self.is_shared)
                    break
        return running

    @property
    def _may_restart_node(self) -> bool:
        """Whether this is a rank that uses a node which another rank started."""
        return self.is_shared and self.is_open and not self.started_node and shared_home.is_marked(self.home)

    def _restarting_if_gone(self, request: Callable[[], T]) -> T:
        """Make a request. A rank whose node has left with another rank starts it again, unless a third has done so."""
        was_attached = not self.started_node
        for _ in range(_MAX_RESTARTS):
            try:
                return request()
            except NodeGoneError:
                with self._restarting:
                    if self._may_restart_node:
                        self._find_or_start(replace(self._settings, base=None))
                    elif not (was_attached and self.started_node):  # or another thread has just started it
                        raise
                    was_attached = not self.started_node
        return request()

    @property
    def started_node(self) -> bool:
        return self._process is not None

    @property
    def is_open(self) -> bool:
        """False in a forked child too: the node is its parent's to stop."""
        return not self._is_closed and os.getpid() == self._owner

    def close(self) -> None:
        if self.is_open and self._process is not None:
            self._process.stop()
        self._is_closed = True
        self._mapped = None

    def status(self, unless_serial: int = -1, deadline: float | None = None) -> NodeStatus:
        """Return the node's status. If it still has the serial `unless_serial`, wait briefly for a change first."""
        self.check_open()
        with self._noting_loss():
            status = self._restarting_if_gone(lambda: ask_status(self.home, unless_serial, deadline))
        self.node_pid = status.pid
        self.seen = max(self.seen, status.position or NOTHING)
        if not status.version:
            self._mapped = None  # the node may have let go of that memory to make space
        return status

    def ask(self, request: object, schema: type[T], deadline: float | None = None) -> T:
        with self._noting_loss():
            return ask(self.home, request, schema, deadline)

    @contextmanager
    def connect(self) -> Iterator[NodeConnection]:
        """Hold a connection for a request that has several steps."""
        self.check_open()
        with self._noting_loss(), NodeConnection(self.home) as connection:
            yield connection

    def check_globs(self, status: NodeStatus) -> None:
        """Raise if a partial node's globs match no tensor of its version, and warn once of any that matches none."""
        unmatched = status.unmatched_globs
        problem = (
            f"no tensor of version {status.version} matches {', '.join(map(repr, unmatched))} in only (--only): "
            "give each glob by itself, and for a whole name, as in '*.layers.[0-3].*'"
        )
        if unmatched and unmatched == [glob for glob in status.only or [] if not glob.startswith("!")]:
            raise UsageError(problem)
        if unmatched and unmatched != self._warned_globs:
            self._warned_globs = unmatched
            logger.warning("%s", problem)

    def forget_mapping(self) -> None:
        self._mapped = None

    def resume_node(self) -> None:
        """Resume the node, if this client started it and it has been suspended, as by SIGSTOP."""
        if self.is_open and self._process is not None:
            self._process.resume()

    def checked(self, lease: Lease) -> CheckedWeights:
        """Return the leased weights for a reader that copies. After damage, the node mends them from its peers."""
        assert lease.weights is not None
        return CheckedWeights(lease.weights, lease.checksums, self.report_damage)

    def check_copy(self, lease: Lease, entries: Iterable[Entry] | None = None) -> None:
        """Check the leased weights, or some, for a reader that uses them in place. The node mends any damage."""
        assert lease.weights is not None
        for entry in lease.checksums if entries is None else entries:
            if entry.size and checksum(lease.weights.read_whole(entry), 0) != lease.checksums[entry]:
                self.report_damage()
                raise damage_in(entry)

    def report_damage(self) -> None:
        """Ask the node to check its memory against the hashes."""
        with suppress(NodeSilentError):  # the caller is about to raise, and the node also scrubs by itself
            self.ask(Suspect(), NoneType, deadline_for(0))

    def watch(self, timeout: float | None) -> Iterator[NodeStatus]:
        """Yield the status now, then at each change and a few times a second, until the time is up."""
        check_timeout(timeout)
        started = time.monotonic()
        deadline = deadline_for(timeout)
        status = self.status(deadline=deadline)
        yield status
        while timeout is None or time.monotonic() - started < timeout:
            status = self.status(status.serial, deadline)
            yield status

    def wait_until(
        self, is_done: Callable[[NodeStatus], bool], timeout: float | None, explain: Callable[[NodeStatus], str]
    ) -> NodeStatus:
        """Return the first status for which `is_done` holds, or raise the node's failure.

        A wait that is held up says why, in a warning as it happens and in the error when it runs out.
        """
        started = time.monotonic()
        warned = set()
        for status in self.watch(timeout):
            if is_done(status):
                return status
            if status.failure is not None:
                raise status.failure.as_error()
            has_lasted = time.monotonic() - started > _WARN_AFTER_SECONDS
            if has_lasted and status.problem and status.problem not in warned:
                warned.add(status.problem)
                logger.warning("p2psync is still waiting: %s", status.problem)
        raise WaitTimeoutError(f"timed out after {timeout:g} s: {explain(status)}")

    @contextmanager
    def lease(self, purpose: Purpose = "read", root: bytes = b"", deadline: float | None = None) -> Iterator[Lease]:
        """Hold the node's weights still for the block.

        `root` is what the caller holds already, and so where the lease's changes start.
        """
        self.check_open()
        name, weights = self._mapped or (b"", None)

        def take_lease() -> tuple[NodeConnection, Loan, list[RawFile]]:
            if self.is_shared:
                self.status(deadline=deadline)  # which notices a node that another rank has started again
            connection = held.enter_context(NodeConnection(self.home, deadline))
            return connection, *connection.call(Borrow(name, root, purpose), Loan, deadline=deadline)

        with self._noting_loss(), ExitStack() as held:
            connection, reply, files = self._restarting_if_gone(take_lease)
            self.seen = max(self.seen, reply.position)
            if reply.table:
                weights = MappedWeights(Table.from_compressed(reply.table), files.pop(0), writable=False)
                self._mapped = reply.memory, weights
            elif not reply.memory:
                weights = None
            table = Table([]) if weights is None else weights.table
            checksums = Checksums.decode(table, reply.checksums)
            kept = zip(files, reply.changes or [], strict=True)
            changes = [ChangeSet.decode(file, slots, len(table.segments)) for file, slots in kept]
            kept_changes = None if reply.changes is None else changes
            yield Lease(
                connection, reply.position, reply.root, weights, checksums, kept_changes, SegmentSet(reply.present)
            )

    @contextmanager
    def _noting_loss(self) -> Iterator[None]:
        """Record that the node has gone, and add its exit status to the error."""
        try:
            yield
        except NodeGoneError as error:
            if error.home is not self.home:  # another client's, used by the caller's iterator
                raise
            self.has_lost_node = True
            exit_status = None
            if self._process is not None and self.is_open:
                exit_status = self._process.exit_status()
            raise NodeGoneError(self.home, exit_status) from None

    def check_open(self) -> None:
        if self._is_closed:
            raise UsageError("this client is closed")


def _check_membership(running: NodeStatus, settings: Settings, home: Home) -> None:
    """Raise unless the running node is in the invite's swarm, with the invite's secret."""
    text = settings.invite or settings.trainer.invite
    if text is None:
        return
    invite = Invite.decode(text)
    if running.swarm != invite.swarm.hex():
        raise InviteError(f"the invite is for another swarm than that of the node in {home}: use another home")
    if running.secret_generation != invite.secret_generation:
        raise InviteError(f"the node in {home} runs with another secret than the invite's: restart it with the newer")


def _check_share(running: NodeStatus, settings: Settings, home: Home) -> None:
    """Raise unless the running node holds the tensors that were asked for. With none named, any will do."""
    held = None if running.only is None else tuple(running.only)
    if settings.only not in (None, held):
        has = "every tensor" if held is None else f"only {', '.join(held)}"
        raise UsageError(f"the node in {home} holds {has}: give each share of the weights a home of its own")
    if settings.only != held:
        logger.warning("the node in %s holds only %s, and so does this client", home, ", ".join(held or ()))
