"""A node's way to its mirror: off the network's thread, within the rate limits, and counted."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TypeVar

import trio

from p2psync.errors import Error, FormatError
from p2psync.node.mirror.vault import Vault, describe_trouble
from p2psync.protocol.mirror.cipher import OVERHEAD
from p2psync.protocol.mirror.object_bodies import MAX_HEAD_BYTES, MAX_INDEX_BYTES, Head, Index, open_head, open_index
from p2psync.protocol.mirror.object_names import HEAD
from p2psync.swarm.events import Direction, Event, Mirrored, MirrorTraffic
from p2psync.swarm.swarm import Swarm
from p2psync.throttling import Backoff

logger = logging.getLogger(__name__)

T = TypeVar("T")

BLOCKS_AT_ONCE = 8

_THREADS = 2 * BLOCKS_AT_ONCE + 2  # a snapshot, a patch beside it, and looks at the head
_QUOTA_POLL_SECONDS = 0.02
_HUNG_SECONDS = 15.0
_FIRST_PAUSE_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 8.0


class Access:
    def __init__(self, vault: Vault, swarm: Swarm, report: Callable[[Event], None]) -> None:
        self.vault = vault
        self.invite = vault.invite
        self._swarm = swarm
        self._report = report
        self.head: Head | None = None  # as last read or written
        self.bytes_sent = 0
        self.bytes_received = 0
        self._threads = trio.CapacityLimiter(_THREADS)  # of its own, so that calls that hang starve nothing else
        self._asked_at: list[float] = []  # for the head

    @property
    def is_hung(self) -> bool:
        return bool(self._asked_at) and trio.current_time() > self._asked_at[0] + _HUNG_SECONDS

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)  # type: ignore[call-arg]

    async def read(self, name: str, most: int, open_body: Callable[[bytes], T]) -> T:
        body = await self.in_thread(partial(self.vault.read, name, most))
        self.bytes_received += len(body) + OVERHEAD
        if name != HEAD:
            await self._pay(Direction.DOWN, len(body))
        return await self.in_thread(partial(open_body, body))

    async def write(self, name: str, body: bytes) -> None:
        if name != HEAD:  # which must follow the look at the last one at once
            await self._pay(Direction.UP, len(body))
        await self.in_thread(partial(self.vault.write, name, body))
        self.bytes_sent += len(body) + OVERHEAD

    async def read_head(self) -> Head:
        """The protocol hears of its seal, and judges it as it would a peer's."""
        self._asked_at.append(asked_at := trio.current_time())
        before = self.head
        try:
            head = await self.read(HEAD, MAX_HEAD_BYTES, partial(open_head, root_key=self.invite.root_key))
        except FormatError:
            self.head = None if self.head is before else self.head
            raise
        finally:
            self._asked_at.remove(asked_at)
        self.head = head if self.head is before else self.head  # or this node has written a newer one meanwhile
        self._report(Mirrored((head.seal,)))
        return head

    async def read_index(self, head: Head) -> Index:
        open_body = partial(open_index, head=head.seal, root_key=self.invite.root_key)
        return await self.read(self.vault.index_name(head), MAX_INDEX_BYTES, open_body)

    async def _pay(self, direction: Direction, size: float) -> None:
        """Waits until the user's rate limit has allowed `size` bytes.

        An object goes at the link's own speed, so the limit holds on average.
        """
        while size > 0:
            allowed = min(self._swarm.mirror_quota(direction, trio.current_time()), size)
            if allowed:
                self._report(MirrorTraffic(direction, allowed))
                size -= allowed
            else:
                await trio.sleep(_QUOTA_POLL_SECONDS)


class Trouble:
    """What keeps one task from its work. It is logged once, and each failure in a row doubles the pause."""

    def __init__(self, vault: Vault) -> None:
        self.cause: str | None = None
        self._location = vault.location
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS)

    def note(self, cause: object, level: int = logging.INFO) -> None:
        """By default quietly, since whatever holds the node up gets a warning as its problem."""
        if str(cause) != self.cause:
            self.cause = str(cause)
            logger.log(level, "%s", describe_trouble(self._location, cause))

    async def keep_stepping(self, step: Callable[[], Awaitable[bool]], news: Callable[[], Awaitable[None]]) -> None:
        """`step` says whether there is more to do at once. If not, the next waits for `news`."""
        while True:
            try:
                has_more = await step()
            except (Error, OSError) as error:
                self.note(error)
                await self.pause()
            else:
                await (trio.lowlevel.checkpoint() if has_more else news())

    async def pause(self) -> None:
        await trio.sleep(self._backoff.fail())

    def clear(self) -> None:
        self.cause = None
        self._backoff.reset()


async def for_each(work: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    """A few at a time, which bounds the memory. After an error none is begun, and the first one is raised."""
    remaining = iter(items)
    errors = list[Error | OSError]()

    async def take_turns() -> None:
        try:
            for item in remaining:
                if errors:
                    return
                await work(item)
        except (Error, OSError) as error:
            errors.append(error)

    async with trio.open_nursery() as nursery:
        for _ in range(BLOCKS_AT_ONCE):
            nursery.start_soon(take_turns)
    if errors:
        raise errors[0]
