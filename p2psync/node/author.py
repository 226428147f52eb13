"""A trainer's node making the next version."""

import logging
import secrets
from collections.abc import Awaitable, Callable

import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.codec.choice import CodecName, CodecSetting
from p2psync.codec.table import Table
from p2psync.errors import Error, MismatchError
from p2psync.node.ipc import Failure
from p2psync.node.worker import Worker, in_thread
from p2psync.protocol.events import Event, Lost, Produced
from p2psync.protocol.records import NOTHING, Header, Part, Position
from p2psync.protocol.swarm import Swarm
from p2psync.store.changeset import ChangeSet
from p2psync.store.draft import Draft
from p2psync.store.encoder import PatchEncoder
from p2psync.store.replica import Replica

logger = logging.getLogger(__name__)


class Author:
    def __init__(
        self, worker: Worker, replica: Replica, swarm: Swarm, key: Ed25519PrivateKey, report: Callable[[Event], None]
    ) -> None:
        self._worker, self._replica, self._swarm, self._key, self._report = worker, replica, swarm, key, report
        self.codec: CodecName | None = None  # of the last version
        self.reserved = replica.home.position("reserved")
        self.failure: Failure | None = None  # why the last reserved version was never sealed

    async def publish(
        self,
        table: Table,
        changes: ChangeSet,
        step: int | None,
        codec: CodecSetting,
        accepted: Callable[[Position], Awaitable[None]],
    ) -> None:
        """With the worker's turn held. Errors before `accepted` are raised; later ones end up in `failure`."""
        replica = self._replica
        parent, base = replica.current or (None, None)
        # The client will write over its file, so changes that others on this host may ask for are copied.
        draft = Draft(base, table, replica.home.scratch, None if replica.has_readers else changes)
        last = max(self.reserved, replica.floor, self._swarm.history.head_position)
        position = last._replace(version=last.version + 1)
        await in_thread(lambda: replica.home.save_position("reserved", position))
        self.reserved, self.failure = position, None
        await accepted(position)

        ancestry = (NOTHING, b"") if parent is None else (parent.position, parent.root)
        header = Header(self._swarm.swarm_id, secrets.token_bytes(16), position, *ancestry, table.size)
        token = trio.lowlevel.current_trio_token()

        def announce(part: Part) -> None:
            token.run_sync_soon(self._report, Produced(part))

        try:
            patch = replica.log.arriving(header.attempt)
            encoder = PatchEncoder(draft, changes, patch, replica.threads)
            if codec != "auto":
                encoder.codec = codec
            elif rate := self._swarm.reporter.swarm_throughput():
                await in_thread(lambda: encoder.follow_link(rate))
            self.codec = encoder.codec
            sealed = await in_thread(lambda: encoder.encode(header, parent, step, self._key, announce))
            await in_thread(lambda: replica.record(sealed, patch))
        except (Error, OSError, EOFError) as error:
            cause = Failure.of(error)
            self.failure = Failure(cause.kind, f"version {position.version} could not be published: {cause.message}")
            logger.error("%s", self.failure.message)
            self._report(Lost(header.attempt))
            replica.log.discard(header.attempt)
            if isinstance(error, MismatchError):
                replica.is_suspect = True
                await self._worker.perform(self._worker.jobs.tidy)  # before the next publish can meet the same damage
            return
        self._report(Produced(sealed.seal))
        await self._worker.perform(lambda: self._worker.jobs.commit(draft, sealed))
