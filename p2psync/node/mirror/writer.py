"""A trainer's node keeping the mirror up to date. It only reads the store, and nothing waits for it."""

import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import trio

from p2psync.errors import Error, FormatError, MismatchError, ReplacedError
from p2psync.node.mirror.access import Access, Trouble, for_each
from p2psync.node.mirror.uploading import SnapshotUpload, upload_patch
from p2psync.node.storage.threads import in_thread
from p2psync.node.storage.version_writer import VersionWriter
from p2psync.protocol.mirror.cipher import SupersededError
from p2psync.protocol.mirror.object_bodies import Head, Index, encode_head, encode_index
from p2psync.protocol.mirror.object_names import HEAD
from p2psync.protocol.mirror.writer_plan import MirrorChain
from p2psync.protocol.records import NOTHING, Seal
from p2psync.store.store import Store

logger = logging.getLogger(__name__)

_POLLS_PER_LOOK = 5  # so soon is a head mended that was removed, damaged or put back
_POLLS_PER_SWEEP = 30
_BATCH_SECONDS = 5.0  # of patches before a head, while catching up
_REMOVALS_AT_ONCE = 256  # and then any patch goes first


class Writer:
    def __init__(
        self,
        access: Access,
        store: Store,
        author: VersionWriter,
        news: Callable[[], Awaitable[None]],
        nursery: trio.Nursery,
    ) -> None:
        self._access = access
        self._store = store
        self._author = author
        self._news = news
        self._nursery = nursery
        self._trouble = Trouble(access.vault)
        self._sweep_trouble = Trouble(access.vault)
        self._why_lost: str | None = None  # of the last snapshot, until one is whole
        self._has_resumed = False
        self._line: MirrorChain | None = None
        self._is_cut_off = True  # the log does not lead on from the line
        self._snapshot: SnapshotUpload | None = None
        self._indexed: tuple[Head, Index] | None = None  # the index that was last written, and the head that names it
        self._shown: list[Head] = []  # the last two; a reader may just have read the older
        self._look_at = 0.0
        self._sweep_at = 0.0

    @property
    def trouble(self) -> str | None:
        of_snapshot = (self._snapshot and self._snapshot.trouble.cause) or self._why_lost
        return self._trouble.cause or of_snapshot or self._sweep_trouble.cause

    async def run(self) -> None:
        await self._pin_first_version()
        await self._trouble.keep_stepping(self._step_and_clear, self._news)

    async def _step_and_clear(self) -> bool:
        has_more = await self._step()
        self._trouble.clear()
        return has_more

    async def _pin_first_version(self) -> None:
        """Before the next is published, however slow the bucket is: it is the one that base models match."""
        if self._author.term.reserved == NOTHING:
            while self._store.held is None:
                await self._news()
            with suppress(Error, OSError):  # the first step meets it again
                if (held := self._own_version()) is not None and held.header.parent == NOTHING:
                    await self._start_snapshot_if_due()
                    self._has_resumed = True

    def _own_version(self) -> Seal | None:
        """What the store holds, if this home published it. Raises once the home may publish no more."""
        held = self._store.held
        term = self._author.term
        if term.obstacle is not None:
            self._drop_snapshot()
            raise ReplacedError("this trainer does not write to it, since it may not publish")
        is_own = held is not None and held.position.term == term.reserved.term and held.position <= term.reserved
        return held if is_own and term.is_active else None

    async def _step(self) -> bool:
        """Whether there is more to do at once."""
        if (held := self._own_version()) is None:
            return False
        if not self._has_resumed:
            await self._resume(held)
            return True
        way = None if self._line is None else self._line.patches_to(held, self._store.log.run_ending_at(held))
        self._is_cut_off |= way is None
        if way and not self._is_cut_off:
            await self._extend(way)
        self._collect_snapshot()
        await self._show()
        await self._start_snapshot_if_due()
        if trio.current_time() >= self._sweep_at:
            await self._sweep()
        return bool(way) and not self._is_cut_off

    async def _resume(self, held: Seal) -> None:
        """Go on from what an earlier run or trainer has written, as far as that is whole and led to this version."""
        access = self._access
        if (head := await self._look()) is not None:
            with suppress(FormatError):
                index = await access.read_index(head)
                listed = await access.in_thread(access.vault.sizes)
                line = MirrorChain.resumed(index, held, self._store.log.run_ending_at(held))
                if line is not None and line.is_whole_in(access.invite, listed):
                    self._line = line
                    self._is_cut_off = False
                    self._indexed = (head, index)
                    self._shown = [head]
        self._has_resumed = True

    async def _look(self) -> Head | None:
        """None if there is no head worth keeping. A successor's shows in `_own_version` from now on."""
        try:
            return await self._access.read_head()
        except SupersededError:
            self._drop_snapshot()
            raise
        except FormatError:
            return None

    async def _extend(self, way: Sequence[Seal]) -> None:
        assert self._line is not None
        stop_at = trio.current_time() + _BATCH_SECONDS
        for seal in way:
            try:
                self._line.add_patch(await upload_patch(self._access, self._store, seal))
            except MismatchError as error:
                logger.info("the mirror must start from a new snapshot: %s", error)
                self._is_cut_off = True
            if self._is_cut_off or trio.current_time() > stop_at:
                return

    def _collect_snapshot(self) -> None:
        snapshot = self._snapshot
        line = self._line
        if snapshot is None or line is None:
            return
        if snapshot.is_lost or snapshot.stored is not None:
            self._why_lost = snapshot.trouble.cause
        if self._is_cut_off and snapshot.seal.position > line.last.position:
            self._line = MirrorChain(snapshot.seal, Index())
            self._is_cut_off = False
        elif snapshot.stored is not None and snapshot.seal.position <= line.last.position:
            line.add_snapshot(snapshot.stored)
            self._snapshot = None
            self._sweep_at = 0.0
        # One that is getting somewhere is finished, however old: a slow bucket would otherwise never get any.
        elif snapshot.is_lost or (self._is_cut_off and snapshot.trouble.cause is not None):
            self._drop_snapshot()

    async def _start_snapshot_if_due(self) -> None:
        if self._own_version() is None or self._snapshot is not None:
            return
        if self._line is None or self._is_cut_off or self._line.is_snapshot_due:
            self._snapshot = await in_thread(partial(SnapshotUpload, self._access, self._store))
            self._nursery.start_soon(self._snapshot.run)
            if self._is_cut_off:
                self._line = MirrorChain(self._snapshot.seal, Index())
                self._is_cut_off = False

    def _drop_snapshot(self) -> None:
        if self._snapshot is not None:
            self._snapshot.abandon()
            self._snapshot = None

    async def _show(self) -> None:
        """The head goes last. No back end can replace it only if it is unchanged, so it is looked at just before."""
        access = self._access
        line = self._line
        if line is None or not line.index.snapshots:
            return
        if self._indexed is None or self._indexed[1] != line.index:
            head = Head(line.last, secrets.randbits(48))
            await access.write(access.vault.index_name(head), encode_index(line.index))
            self._indexed = (head, line.index)
            self._look_at = 0.0
        if trio.current_time() < self._look_at:
            return
        head = self._indexed[0]
        found = await self._look()
        if self._own_version() is None:
            return
        if found not in self._shown[-1:]:
            self._sweep_at = 0.0  # whatever happened to the head may have happened to the rest
        if found != head and (found is None or found.seal.position <= head.seal.position):
            await access.write(HEAD, encode_head(head))
            access.head = head
            found = head
        if found == head and head not in self._shown:
            self._shown = [*self._shown[-1:], head]
        self._look_at = trio.current_time() + _POLLS_PER_LOOK * access.vault.poll_seconds

    async def _sweep(self) -> None:
        """Prune, and see that nothing is missing. A bucket that refuses this still gets each version."""
        access = self._access
        line = self._line
        if line is None or self._indexed is None or self._indexed != (access.head, line.index):
            return
        self._sweep_at = trio.current_time() + _POLLS_PER_SWEEP * access.vault.poll_seconds
        try:
            listed = await access.in_thread(access.vault.sizes)
            if not line.is_whole_in(access.invite, listed):
                logger.warning("objects have gone from the mirror, so it gets a new snapshot")
                self._is_cut_off = True
                self._indexed = None
            elif access.vault.index_name(self._indexed[0]) not in listed:
                self._indexed = None
            elif await self._look() == self._indexed[0] and self._own_version() is not None:
                indexes = [access.vault.index_name(head) for head in (*self._shown, self._indexed[0])]
                surplus = line.surplus(
                    access.invite, listed, indexes + ([self._snapshot.name] if self._snapshot else [])
                )
                await for_each(self._remove, surplus[:_REMOVALS_AT_ONCE])
                self._sweep_at = 0.0 if len(surplus) > _REMOVALS_AT_ONCE else self._sweep_at
            self._sweep_trouble.clear()
        except Error as error:
            self._sweep_trouble.note(error)

    async def _remove(self, name: str) -> None:
        await self._access.in_thread(partial(self._access.vault.remove, name))
