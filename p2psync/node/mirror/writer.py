"""Keeping the mirror up to date with the versions that a trainer publishes."""

import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio

from p2psync.errors import Error, FormatError, MismatchError, ReplacedError
from p2psync.node.mirror.async_bucket import AsyncBucket
from p2psync.node.mirror.concurrency import for_each_concurrently
from p2psync.node.mirror.encrypted_bucket import index_name
from p2psync.node.mirror.retrying import Retrier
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

# These two times are multiples of the bucket's `poll_seconds`.
_POLLS_PER_HEAD_CHECK = 5  # a head that was removed, damaged or rolled back is repaired this soon
_POLLS_PER_SWEEP = 30

_BATCH_SECONDS = 5.0  # while catching up, upload patches for this long between one head and the next
_REMOVALS_PER_SWEEP = 256  # so that a new patch does not wait for a long pruning
_AT_ONCE = 0.0  # a deadline that has always passed


class _WrittenIndex(NamedTuple):
    """An index that is in the mirror, and the head that points to it. That head may not be written yet."""

    head: Head
    contents: Index


class MirrorWriter:
    """Uploads a trainer's versions to the mirror, and prunes the old ones.

    Each step does what is due of these, in order:

    1. Upload the patches that lead from the end of the mirror's chain to the trainer's version.
    2. Add a finished snapshot to the chain.
    3. Write the index and then the head, which makes the new objects visible to readers.
    4. Start the upload of a snapshot, which runs in the background.
    5. Sweep: list the mirror, check that nothing is missing, and prune it.

    The chain is *broken* when patches cannot extend it, as when the log has dropped the next one. A new chain then
    starts from a new snapshot.

    It owns the chain and the snapshot upload that is under way. It only reads the store, and publishing never waits for
    it. `MirrorManager` runs one on a trainer's node.
    """

    def __init__(
        self,
        bucket: AsyncBucket,
        store: Store,
        version_writer: VersionWriter,
        wait_for_change: Callable[[], Awaitable[None]],
        nursery: trio.Nursery,
    ) -> None:
        self._bucket = bucket
        self._invite = bucket.invite
        self._store = store
        self._version_writer = version_writer
        self._wait_for_change = wait_for_change
        self._nursery = nursery
        self._step_retrier = Retrier(bucket.location)
        self._sweep_retrier = Retrier(bucket.location)
        self._has_resumed = False
        self._chain: MirrorChain | None = None
        self._is_chain_broken = True
        self._snapshot: SnapshotUpload | None = None
        self._last_snapshot_problem: str | None = None  # why the last one failed for good, until another is whole
        self._written: _WrittenIndex | None = None
        self._recent_heads: list[Head] = []  # the last two in the mirror; a reader may just have read the older
        self._check_head_at = _AT_ONCE
        self._sweep_at = _AT_ONCE

    @property
    def problem(self) -> str | None:
        """Why the writer fails. A failed step comes first, then a failed snapshot, and then a failed sweep."""
        if self._step_retrier.problem:
            return self._step_retrier.problem
        if self._snapshot is not None and self._snapshot.problem:
            return self._snapshot.problem
        return self._last_snapshot_problem or self._sweep_retrier.problem

    async def run(self) -> None:
        """Write to the mirror until the node ends."""
        await self._pin_first_version()
        await self._step_retrier.run_forever(self._step_and_note_success, self._wait_for_change)

    async def _step_and_note_success(self) -> bool:
        has_more = await self._step()
        self._step_retrier.note_success()
        return has_more

    async def _step(self) -> bool:
        """Do the work that is due, and return whether there is more to do at once."""
        held = self._own_version()
        if held is None:
            return False
        if not self._has_resumed:
            await self._resume_chain(held)
            self._has_resumed = True
            return True
        patches = self._patches_to_upload(held)
        if patches is None:
            self._is_chain_broken = True
        elif patches and not self._is_chain_broken:
            await self._upload_patches(patches)
        self._collect_snapshot()
        await self._publish_chain()
        await self._start_snapshot_if_due()
        if trio.current_time() >= self._sweep_at:
            await self._sweep()
        return bool(patches) and not self._is_chain_broken

    def _own_version(self) -> Seal | None:
        """Return the version that the store holds, if this home published it in a term that is still active.

        Once the home may publish no more, this cancels the snapshot's upload and raises `ReplacedError`.
        """
        held = self._store.held
        term = self._version_writer.term
        if term.obstacle is not None:
            self._cancel_snapshot()
            raise ReplacedError("this trainer does not write to it, since it may not publish")
        if held is None or not term.is_active:
            return None
        is_own = held.position.term == term.reserved.term and held.position <= term.reserved
        return held if is_own else None

    # Starting

    async def _pin_first_version(self) -> None:
        """Start the snapshot of a new swarm's first version, before any request to the bucket.

        That version is the one that workers' base models match, so a slow bucket must not let the next replace it.
        """
        if self._version_writer.term.reserved != NOTHING:
            return
        while self._store.held is None:
            await self._wait_for_change()
        with suppress(Error, OSError):  # the first step meets the same error again
            held = self._own_version()
            if held is not None and held.header.parent == NOTHING:
                await self._start_snapshot_if_due()
                self._has_resumed = True

    async def _resume_chain(self, held: Seal) -> None:
        """Adopt the chain that an earlier run or trainer wrote, as far as it is whole and led to this version."""
        head = await self._read_head()
        if head is None:
            return
        try:
            index = await self._bucket.read_index(head)
        except FormatError:
            return
        listed = await self._bucket.list_sizes()
        chain = MirrorChain.resumed(index, held, self._store.log.run_ending_at(held))
        if chain is None or not chain.is_whole_in(self._invite, listed):
            return
        self._chain = chain
        self._is_chain_broken = False
        self._written = _WrittenIndex(head, index)
        self._recent_heads = [head]

    # Patches

    def _patches_to_upload(self, held: Seal) -> Sequence[Seal] | None:
        """Return the next patches from the chain's end toward `held`, or None if patches cannot extend the chain."""
        if self._chain is None:
            return None
        return self._chain.patches_to(held, self._store.log.run_ending_at(held))

    async def _upload_patches(self, patches: Sequence[Seal]) -> None:
        """Upload patches and add them to the chain, for about `_BATCH_SECONDS` at most."""
        assert self._chain is not None
        stop_at = trio.current_time() + _BATCH_SECONDS
        for seal in patches:
            try:
                uploaded = await upload_patch(self._bucket, self._store, seal)
            except MismatchError as error:
                logger.info("the mirror must start from a new snapshot: %s", error)
                self._is_chain_broken = True
                return
            self._chain.add_patch(uploaded)
            if trio.current_time() > stop_at:
                return

    # Snapshots

    async def _start_snapshot_if_due(self) -> None:
        if self._own_version() is None or self._snapshot is not None:
            return
        is_due = self._chain is None or self._is_chain_broken or self._chain.is_snapshot_due
        if not is_due:
            return
        self._snapshot = await in_thread(partial(SnapshotUpload, self._bucket, self._store))
        self._nursery.start_soon(self._snapshot.run)
        if self._is_chain_broken:
            self._start_chain_at(self._snapshot.seal)

    def _collect_snapshot(self) -> None:
        """Add the snapshot to the chain if its upload has finished, or cancel an upload that is of no use."""
        snapshot = self._snapshot
        chain = self._chain
        if snapshot is None or chain is None:
            return
        if snapshot.has_failed or snapshot.uploaded is not None:
            self._last_snapshot_problem = snapshot.problem
        is_past_chain = snapshot.seal.position > chain.last.position
        if self._is_chain_broken and is_past_chain:
            self._start_chain_at(snapshot.seal)
        elif snapshot.uploaded is not None and not is_past_chain:
            chain.add_snapshot(snapshot.uploaded)
            self._snapshot = None
            self._sweep_at = _AT_ONCE
        elif snapshot.has_failed:
            self._cancel_snapshot()
        elif self._is_chain_broken and snapshot.problem is not None:
            # An upload that makes progress is left to finish, however old: a slow bucket would otherwise never get one.
            self._cancel_snapshot()

    def _cancel_snapshot(self) -> None:
        if self._snapshot is not None:
            self._snapshot.cancel()
            self._snapshot = None

    def _start_chain_at(self, seal: Seal) -> None:
        """Replace the chain with an empty one, which starts at the version whose snapshot is being uploaded."""
        self._chain = MirrorChain(seal, Index())
        self._is_chain_broken = False

    # The index and the head

    async def _publish_chain(self) -> None:
        """Make the chain visible to readers, once it has a snapshot: write its index, and then the head."""
        chain = self._chain
        if chain is None or not chain.index.snapshots:
            return
        if self._written is None or self._written.contents != chain.index:
            head = Head(chain.last, secrets.randbits(48))
            await self._bucket.write(index_name(self._invite, head), encode_index(chain.index))
            self._written = _WrittenIndex(head, chain.index)
            self._check_head_at = _AT_ONCE
        if trio.current_time() >= self._check_head_at:
            await self._update_head(self._written.head, max(seal.FORMAT for seal in chain.index.seals))

    async def _update_head(self, head: Head, format_: int) -> None:
        """Write the head, unless the mirror has it already or has a later one.

        No back end offers a compare-and-swap, so the stored head is read just before it is replaced.
        """
        stored = await self._read_head()
        if self._own_version() is None:
            return
        is_as_left = bool(self._recent_heads) and stored == self._recent_heads[-1]
        if not is_as_left:
            self._sweep_at = _AT_ONCE  # whatever happened to the head may have happened to the other objects
        is_later = stored is not None and stored.seal.position > head.seal.position
        if stored != head and not is_later:
            await self._bucket.write(HEAD, encode_head(head), format_)
            self._bucket.head = head
            stored = head
        if stored == head and head not in self._recent_heads:
            self._recent_heads = [*self._recent_heads[-1:], head]
        self._check_head_at = trio.current_time() + _POLLS_PER_HEAD_CHECK * self._bucket.poll_seconds

    async def _read_head(self) -> Head | None:
        """Return the stored head, or None if it is missing, damaged or of an earlier secret, and so may be replaced.

        The swarm hears of the head. If a later trainer wrote it, `_own_version` raises from now on.
        """
        try:
            return await self._bucket.read_head()
        except SupersededError:
            self._cancel_snapshot()
            raise
        except FormatError:
            return None

    # Sweeping

    async def _sweep(self) -> None:
        """Check and prune the mirror, if its head and index are up to date.

        A failure does not fail the step, so a bucket that refuses to list or delete still gets each version.
        """
        chain = self._chain
        written = self._written
        if chain is None or written is None:
            return
        if written.head != self._bucket.head or written.contents != chain.index:
            return
        self._sweep_at = trio.current_time() + _POLLS_PER_SWEEP * self._bucket.poll_seconds
        try:
            await self._check_and_prune(chain, written.head)
        except Error as error:
            self._sweep_retrier.note_failure(error)
        else:
            self._sweep_retrier.note_success()

    async def _check_and_prune(self, chain: MirrorChain, head: Head) -> None:
        """List the mirror. Have the next step replace what is missing, or else remove what is no longer needed."""
        listed = await self._bucket.list_sizes()
        if not chain.is_whole_in(self._invite, listed):
            logger.warning("objects have gone from the mirror, so it gets a new snapshot")
            self._is_chain_broken = True
            self._written = None
            return
        if index_name(self._invite, head) not in listed:
            self._written = None
            return
        stored = await self._read_head()
        if stored != head or self._own_version() is None:
            return  # another trainer may have taken over
        in_use = [index_name(self._invite, recent) for recent in (*self._recent_heads, head)]
        if self._snapshot is not None:
            in_use.append(self._snapshot.name)
        surplus = chain.surplus(self._invite, listed, in_use)
        await for_each_concurrently(self._bucket.remove, surplus[:_REMOVALS_PER_SWEEP])
        if len(surplus) > _REMOVALS_PER_SWEEP:
            self._sweep_at = _AT_ONCE
