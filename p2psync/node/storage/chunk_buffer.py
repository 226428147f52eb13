"""The chunks in memory: those on their way to disk, and those that neighbours may ask for next."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import trio

from p2psync.errors import Error
from p2psync.node.storage.disk_queue import DiskQueue
from p2psync.node.storage.threads import in_thread
from p2psync.protocol.parts import part_holding
from p2psync.protocol.records import NOTHING, Header, Seal
from p2psync.store.store import Store
from p2psync.swarm.actions import KeepChunk

MAX_UNWRITTEN_BYTES = 32 << 20
MAX_CACHED_BYTES = 32 << 20
_MIN_CACHED_BYTES = 8 << 20
_CACHES_PER_MODEL = 32  # a thirty-second of the model is several usual patches

_READ_AHEAD_BYTES = 1 << 20
_IDLE_SECONDS = 5.0

_ChunkKey: TypeAlias = tuple[bytes, int]  # the attempt and the index


class _FailedPatch(NamedTuple):
    """A patch that could not be written, and why."""

    header: Header
    error: Error | OSError


class ChunkBuffer:
    """Keeps verified chunks and serves them, without making the network loop wait for the disk.

    A chunk is *unwritten* from `keep` until the disk queue has written it, and is never evicted in that time. Whoever
    brings chunks first calls `wait_for_space`, so a slow disk slows the senders down. A chunk is then *cached*, like
    those that `read` brings from disk, until newer ones push it out or the cache falls idle.

    `StoreExecutor` owns it. `give_up_on` hears, on the loop, of each patch that could not be written.
    """

    def __init__(self, store: Store, disk: DiskQueue, give_up_on: Callable[[Header, Error | OSError], None]) -> None:
        self._store = store
        self._disk = disk
        self._give_up_on = give_up_on
        self._unwritten: dict[_ChunkKey, bytes] = {}
        self._unwritten_bytes = 0
        self._has_space = trio.lowlevel.ParkingLot()
        self._cached: OrderedDict[_ChunkKey, bytes] = OrderedDict()  # the oldest first
        self._cached_bytes = 0
        self._model_bytes = 0  # by the last patch that was written or read
        self._is_idle = True
        self._reading = trio.Lock()  # so that links which want the same chunks read them once
        self._failed: dict[bytes, _FailedPatch] = {}  # by attempt, until it is discarded; the disk queue's thread's own

    async def wait_for_space(self) -> None:
        """Wait until the unwritten chunks are below their limit. Bring the next ones with no `await` in between."""
        while self._unwritten_bytes >= MAX_UNWRITTEN_BYTES:
            await self._has_space.park()

    def keep(self, chunk: KeepChunk, seal: Seal | None) -> None:
        """Make a chunk servable at once, and queue its write. `seal` is that of its position, if one is known."""
        size = len(chunk.data)
        self._model_bytes = chunk.part.header.model_bytes
        self._unwritten[chunk.part.attempt, chunk.index] = chunk.data
        self._unwritten_bytes += size
        self._disk.submit(partial(self._write, chunk, seal), partial(self._note_written, chunk), size)

    def discard(self, attempt: bytes) -> None:
        """Queue the removal of an attempt's file. Its chunks in memory are as signed, and may still be served."""
        self._disk.submit(partial(self._remove, attempt))

    async def read(self, attempt: bytes, index: int) -> bytes | None:
        """Return a chunk, or None if the node lacks it or it is damaged on disk."""
        data = self._in_memory((attempt, index))
        if data is not None:
            return data
        async with self._reading:
            data = self._in_memory((attempt, index))
            if data is not None:
                return data
            found = await in_thread(partial(self._read_around, attempt, index))
            for other, data in found.items():
                self._cache((attempt, other), data)
            return found.get(index)

    async def empty_when_idle(self) -> None:
        while True:
            self._is_idle = True
            await trio.sleep(_IDLE_SECONDS)
            if self._is_idle:
                self._cached.clear()
                self._cached_bytes = 0

    def _in_memory(self, key: _ChunkKey) -> bytes | None:
        return self._unwritten.get(key) or self._cached.get(key)

    def _cache(self, key: _ChunkKey, data: bytes) -> None:
        self._is_idle = False
        if key in self._cached:
            return
        self._cached[key] = data
        self._cached_bytes += len(data)
        limit = min(max(self._model_bytes // _CACHES_PER_MODEL, _MIN_CACHED_BYTES), MAX_CACHED_BYTES)
        while self._cached_bytes > limit:
            _, oldest = self._cached.popitem(last=False)
            self._cached_bytes -= len(oldest)

    def _note_written(self, chunk: KeepChunk, error: Error | OSError | None) -> None:
        key = (chunk.part.attempt, chunk.index)
        self._unwritten.pop(key, None)
        self._unwritten_bytes -= len(chunk.data)
        self._has_space.unpark_all()
        if error is None:
            self._cache(key, chunk.data)
        else:
            self._give_up_on(chunk.part.header, error)

    # In a thread

    def _write(self, chunk: KeepChunk, seal: Seal | None) -> Error | OSError | None:
        """Write a chunk, and return the error if its patch has just failed.

        The swarm hears of a failure only after the batch. So the patch's file is removed here, before a job can take it
        for whole, and the queued chunks of later patches, which would take the space that it needs, fail with it.
        """
        header = chunk.part.header
        if header.attempt in self._failed:
            return None
        error = next((it.error for it in self._failed.values() if it.header.position < header.position), None)
        if error is None:
            try:
                self._admit_and_write(chunk, seal)
                return None
            except (Error, OSError) as raised:
                error = raised
        self._failed[header.attempt] = _FailedPatch(header, error)
        self._store.log.discard(header.attempt)
        return error

    def _admit_and_write(self, chunk: KeepChunk, seal: Seal | None) -> None:
        """Write a chunk. A patch that will not fit in memory or on disk is refused now, not after its download."""
        store = self._store
        part = chunk.part
        is_first_version = part.header.parent == NOTHING and store.tip is None and store.share is None
        if is_first_version and not store.log.is_arriving(part.attempt):
            store.require_memory(part.header.model_bytes)
        if seal is not None and seal.attempt == part.attempt:
            store.admit_whole_patch(seal)
        offset, _ = part.extent_of(chunk.index)
        store.log.arriving(part.attempt).write(part, offset, chunk.data)

    def _remove(self, attempt: bytes) -> None:
        self._failed.pop(attempt, None)
        self._store.log.discard(attempt)

    def _read_around(self, attempt: bytes, index: int) -> dict[int, bytes]:
        """Read a chunk with those beside it in its part, and return the ones that match their hashes, by index."""
        patch = self._store.log.find_chunk(attempt, index)
        part = None if patch is None else part_holding(patch.parts, index)
        if patch is None or part is None:
            return {}
        self._model_bytes = part.header.model_bytes
        count = max(_READ_AHEAD_BYTES // part.chunk_bytes, 1)
        first = (index - part.first_chunk) // count * count
        chunks = {
            other: patch.read_chunk(other) for other in part.chunks[first : first + count] if patch.have >> other & 1
        }
        return {other: data for other, data in chunks.items() if data is not None}
