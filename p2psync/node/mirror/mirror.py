"""All that a node does with its mirror. A trainer's node reads it too, to take over from it or to mend its home."""

from collections.abc import Awaitable, Callable

import trio

from p2psync.ipc.status import MirrorInfo
from p2psync.node.mirror.access import Access
from p2psync.node.mirror.reader import Reader
from p2psync.node.mirror.vault import Vault, describe_trouble
from p2psync.node.mirror.writer import Writer
from p2psync.node.storage.executor import StoreExecutor
from p2psync.node.storage.version_writer import VersionWriter
from p2psync.protocol.records import NOTHING, Position
from p2psync.swarm.actions import MirrorVerdict
from p2psync.swarm.events import Event
from p2psync.swarm.status import SwarmStatus
from p2psync.swarm.swarm import Swarm


class Mirror:
    def __init__(
        self,
        vault: Vault,
        swarm: Swarm,
        worker: StoreExecutor,
        author: VersionWriter | None,
        report: Callable[[Event], None],
        news: Callable[[], Awaitable[None]],
        nursery: trio.Nursery,
    ) -> None:
        """`news` returns when the node's state has changed, or after a moment."""
        self._access = Access(vault, swarm, report)
        self._swarm = swarm
        self._nursery = nursery
        self._reader = Reader(self._access, swarm, worker, report, news)
        self._writer = None if author is None else Writer(self._access, worker.store, author, news, nursery)

    def start(self) -> None:
        for task in filter(None, [self._reader, self._writer]):
            self._nursery.start_soon(task.run)

    def note_verdict(self, verdict: MirrorVerdict) -> None:
        self._reader.verdict = verdict

    @property
    def traffic(self) -> tuple[int, int]:
        return self._access.bytes_sent, self._access.bytes_received

    def info(self) -> MirrorInfo:
        access = self._access
        position = self._position
        version = 0 if self._swarm.is_superseded(position) else position.version
        return MirrorInfo(str(access.vault.location), version, access.bytes_sent, access.bytes_received, self._problem)

    def node_problem(self, status: SwarmStatus, with_peers: str | None) -> str | None:
        """A node that the mirror serves can do without peers, and a follower that peers serve, without the mirror."""
        problem = self._problem
        has_swarm = status.neighbours and not status.is_cut_off
        is_needed = self._writer is not None or not has_swarm or status.held < self._position
        return ", and ".join(filter(None, [with_peers, problem])) if problem and is_needed else None

    @property
    def _position(self) -> Position:
        return NOTHING if self._access.head is None else self._access.head.seal.position

    @property
    def _problem(self) -> str | None:
        if self._access.is_hung:
            cause: str | None = "it does not answer"
        elif self._writer is None:
            cause = self._reader.trouble
        else:  # the writer has the later word on a head that the reader could not use
            reader = self._reader
            cause = self._writer.trouble or reader.outage or (reader.trouble if reader.is_stuck else None)
        return None if cause is None else describe_trouble(self._access.vault.location, cause)
