"""Making requests to the mirror from the network loop: in threads, within the rate limits, and counted."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import trio

from p2psync.errors import FormatError
from p2psync.node.mirror.concurrency import BLOCKS_AT_ONCE
from p2psync.node.mirror.encrypted_bucket import EncryptedBucket, index_name
from p2psync.protocol.mirror.cipher import OVERHEAD
from p2psync.protocol.mirror.object_bodies import MAX_HEAD_BYTES, MAX_INDEX_BYTES, Head, Index, open_head, open_index
from p2psync.protocol.mirror.object_names import HEAD
from p2psync.swarm.events import Direction, Event, Mirrored, MirrorTraffic
from p2psync.swarm.swarm import Swarm

T = TypeVar("T")

_THREADS = 2 * BLOCKS_AT_ONCE + 2  # a snapshot, a patch beside it, and reads of the head
_QUOTA_POLL_SECONDS = 0.02
_HUNG_SECONDS = 15.0


class AsyncBucket:
    """Runs an `EncryptedBucket`'s blocking requests in threads, and keeps them within the user's rate limits.

    It owns the mirror's threads, the counts of its traffic, and the last known head. The reader and the writer share
    one, and call it on the network loop.
    """

    def __init__(self, bucket: EncryptedBucket, swarm: Swarm, report: Callable[[Event], None]) -> None:
        self.location = bucket.location
        self.invite = bucket.invite
        self.poll_seconds = bucket.poll_seconds
        self.head: Head | None = None  # as last read or written
        self.bytes_sent = 0
        self.bytes_received = 0
        self._bucket = bucket
        self._swarm = swarm
        self._report = report
        self._threads = trio.CapacityLimiter(_THREADS)  # of its own, so that calls that hang starve nothing else
        self._head_reads_started_at: list[float] = []  # of those that are under way, oldest first

    @property
    def is_hung(self) -> bool:
        """Whether a read of the head has gone unanswered for too long."""
        if not self._head_reads_started_at:
            return False
        return trio.current_time() > self._head_reads_started_at[0] + _HUNG_SECONDS

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run blocking work in one of the mirror's threads. A cancelled caller does not wait for it."""
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)  # type: ignore[call-arg]

    async def read(self, name: str, max_bytes: int, decode: Callable[[bytes], T]) -> T:
        """Download an object, and return what `decode` makes of its body. That runs in a thread too."""
        body = await self.in_thread(partial(self._bucket.read, name, max_bytes))
        self.bytes_received += len(body) + OVERHEAD
        if name != HEAD:
            await self._wait_for_quota(Direction.DOWN, len(body))
        return await self.in_thread(partial(decode, body))

    async def write(self, name: str, body: bytes, format_: int = 1) -> None:
        """Upload an object, once the rate limit allows it."""
        if name != HEAD:  # a new head must not wait, since the writer has just checked the old one
            await self._wait_for_quota(Direction.UP, len(body))
        await self.in_thread(partial(self._bucket.write, name, body, format_))
        self.bytes_sent += len(body) + OVERHEAD

    async def list_sizes(self) -> dict[str, int]:
        """Return the size of each object's body, by the object's name."""
        return await self.in_thread(self._bucket.list_sizes)

    async def remove(self, name: str) -> None:
        """Delete an object, if it exists."""
        await self.in_thread(partial(self._bucket.remove, name))

    async def read_head(self) -> Head:
        """Download the head, and report its seal to the swarm, which judges it as it would a peer's.

        The result becomes `head`, unless that has changed meanwhile, as when this node has written a newer one.
        """
        started_at = trio.current_time()
        self._head_reads_started_at.append(started_at)
        known_before = self.head
        try:
            head = await self.read(HEAD, MAX_HEAD_BYTES, partial(open_head, root_key=self.invite.root_key))
        except FormatError:
            if self.head is known_before:
                self.head = None
            raise
        finally:
            self._head_reads_started_at.remove(started_at)
        if self.head is known_before:
            self.head = head
        self._report(Mirrored((head.seal,)))
        return head

    async def read_index(self, head: Head) -> Index:
        """Download and verify the index to which a head points."""
        decode = partial(open_index, head=head.seal, root_key=self.invite.root_key)
        return await self.read(index_name(self.invite, head), MAX_INDEX_BYTES, decode)

    async def _wait_for_quota(self, direction: Direction, size: float) -> None:
        """Wait until the user's rate limit has allowed `size` bytes.

        An object goes at the link's own speed, so the limit holds on average.
        """
        while size > 0:
            quota = self._swarm.mirror_quota(direction, trio.current_time())
            allowed = min(quota, size)
            if allowed:
                self._report(MirrorTraffic(direction, allowed))
                size -= allowed
            else:
                await trio.sleep(_QUOTA_POLL_SECONDS)
