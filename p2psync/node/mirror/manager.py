"""Starting the mirror's reader and writer, and describing them for the node's status."""

from collections.abc import Awaitable, Callable

import trio

from p2psync.ipc.status import MirrorInfo
from p2psync.node.mirror.async_bucket import AsyncBucket
from p2psync.node.mirror.encrypted_bucket import EncryptedBucket, describe_problem
from p2psync.node.mirror.reader import MirrorReader
from p2psync.node.mirror.writer import MirrorWriter
from p2psync.node.storage.executor import StoreExecutor
from p2psync.node.storage.version_writer import VersionWriter
from p2psync.protocol.records import NOTHING, Position
from p2psync.swarm.actions import MirrorVerdict
from p2psync.swarm.events import Event
from p2psync.swarm.status import SwarmStatus
from p2psync.swarm.swarm import Swarm


class MirrorManager:
    """Runs a node's work on its mirror, and says how that work is going.

    It owns the reader, a trainer's writer, and the bucket that they share. A trainer reads the mirror too, to take over
    from it or to repair its home. The driver makes and starts it, and the monitoring reads it.
    """

    def __init__(
        self,
        bucket: EncryptedBucket,
        swarm: Swarm,
        executor: StoreExecutor,
        version_writer: VersionWriter | None,
        report: Callable[[Event], None],
        wait_for_change: Callable[[], Awaitable[None]],
        nursery: trio.Nursery,
    ) -> None:
        """Make the parts. Only a trainer has a `version_writer`.

        `wait_for_change` must return when the node's state has changed, or after a moment.
        """
        self._bucket = AsyncBucket(bucket, swarm, report)
        self._swarm = swarm
        self._nursery = nursery
        self._reader = MirrorReader(self._bucket, swarm, executor, report, wait_for_change)
        self._writer: MirrorWriter | None = None
        if version_writer is not None:
            self._writer = MirrorWriter(self._bucket, executor.store, version_writer, wait_for_change, nursery)

    def start(self) -> None:
        """Start the reader and the writer, which run until the node ends."""
        self._nursery.start_soon(self._reader.run)
        if self._writer is not None:
            self._nursery.start_soon(self._writer.run)

    def note_verdict(self, verdict: MirrorVerdict) -> None:
        """Give the reader the swarm's answer to whether it should download."""
        self._reader.verdict = verdict

    @property
    def traffic(self) -> tuple[int, int]:
        """The bytes sent to the mirror, and the bytes received from it."""
        return self._bucket.bytes_sent, self._bucket.bytes_received

    def info(self) -> MirrorInfo:
        """Describe the mirror for the node's status."""
        bucket = self._bucket
        position = self._head_position
        version = 0 if self._swarm.is_superseded(position) else position.version
        return MirrorInfo(str(bucket.location), version, bucket.bytes_sent, bucket.bytes_received, self._problem)

    def node_problem(self, status: SwarmStatus, with_peers: str | None) -> str | None:
        """Return the problem that the node should show, given `with_peers`, its problem with its peers if it has one.

        There is none while the mirror works, or while the node does not depend on the mirror.
        """
        problem = self._problem
        if not problem or not self._node_depends_on_mirror(status):
            return None
        if with_peers:
            return f"{with_peers}, and {problem}"
        return problem

    def _node_depends_on_mirror(self, status: SwarmStatus) -> bool:
        is_trainer = self._writer is not None
        is_isolated = not status.neighbours or status.is_cut_off
        is_behind_mirror = status.held < self._head_position
        return is_trainer or is_isolated or is_behind_mirror

    @property
    def _head_position(self) -> Position:
        head = self._bucket.head
        return NOTHING if head is None else head.seal.position

    @property
    def _problem(self) -> str | None:
        cause = self._cause_of_problem()
        return None if cause is None else describe_problem(self._bucket.location, cause)

    def _cause_of_problem(self) -> str | None:
        reader = self._reader
        if self._bucket.is_hung:
            return "it does not answer"
        if self._writer is None:
            return reader.problem
        # A missing or damaged head is left for the writer to judge, since it may be about to replace that head.
        if self._writer.problem:
            return self._writer.problem
        if reader.outage:
            return reader.outage
        if reader.is_stuck:
            return reader.problem
        return None
