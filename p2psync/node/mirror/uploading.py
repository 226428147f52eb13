"""Uploading one patch or one snapshot to the mirror."""

import math
from functools import partial
from typing import Final

import trio

from p2psync.codec.manifest import Manifest
from p2psync.errors import Error, MismatchError, NotReadyError
from p2psync.node.mirror.async_bucket import AsyncBucket
from p2psync.node.mirror.concurrency import for_each_concurrently
from p2psync.node.mirror.retrying import Retrier
from p2psync.protocol.mirror.object_bodies import ChunkPlace, IndexItem, encode_items, patch_blocks, snapshot_blocks
from p2psync.protocol.mirror.object_names import name_of
from p2psync.protocol.records import NOTHING, Seal, open_seal
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.pins import Pins
from p2psync.store.store import Store

_PIN_HOLDER: Final = "mirror"  # in place of a peer's id


async def upload_patch(bucket: AsyncBucket, store: Store, seal: Seal) -> IndexItem:
    """Upload a patch from the store's log, and return its item for the index.

    Raises `MismatchError` if the patch has left the log, or is damaged there.
    """
    patch = await bucket.in_thread(partial(store.log.find, seal.attempt))
    if patch is None:
        raise MismatchError(f"the patch of version {seal.position.version} is no longer in the log")
    blocks = patch_blocks(patch.parts)

    async def upload_object(block_number: int | None) -> None:
        if block_number is None:  # the object with no number lists the parts
            body = encode_items(part.raw for part in patch.parts)
        else:
            body = await bucket.in_thread(partial(_read_block, patch, blocks[block_number]))
        await bucket.write(name_of(bucket.invite, seal, "patch", block_number), body)

    await for_each_concurrently(upload_object, [None, *range(len(blocks))])
    return IndexItem(seal, len(blocks), seal.patch_bytes)


def _read_block(patch: StoredPatch, places: list[ChunkPlace]) -> bytes:
    """Read a block's chunks from the disk, and join them."""
    chunks = []
    for part, index in places:
        chunk = patch.read_chunk(index)
        if chunk is None:
            raise MismatchError(f"the patch of version {part.position.version} is damaged in the log")
        chunks.append(chunk)
    return b"".join(chunks)


class SnapshotUpload:
    """Uploads a snapshot of one version in the background, while later versions are published.

    It owns a pin, which keeps that version's files on disk until the upload ends. `MirrorWriter` starts `run` as a
    task, and later finds the outcome in `uploaded` or `has_failed`.
    """

    def __init__(self, bucket: AsyncBucket, store: Store) -> None:
        """Pin the version that the store holds now. This blocks on the home's disk, so call it in a thread."""
        self._bucket = bucket
        root_key = bucket.invite.root_key
        self._pins = Pins(store, root_key, _PIN_HOLDER)
        pinned = self._pins.serve_manifest(_PIN_HOLDER, origin=False, pin_after=NOTHING, now=0.0)
        if pinned is None:
            raise NotReadyError("the node holds no version to write")
        self.seal = open_seal(pinned.seal, root_key)
        self.name = name_of(bucket.invite, self.seal, "snapshot")  # its blocks' names start with this
        self.uploaded: IndexItem | None = None  # set once the whole snapshot is in the mirror
        self.has_failed = False  # for good, because the home's files no longer give this version
        self._manifest = pinned.manifest
        table = Manifest.decode(pinned.manifest, self.seal.root).table
        self._table_digest = table.digest
        self._blocks = snapshot_blocks(segment.size for segment in table.segments)
        self._uploaded_sizes: dict[int, int] = {}  # of the blocks that are in the mirror, by number
        self._has_disk_limit = store.limits.max_disk is not None
        self._retrier = Retrier(bucket.location)
        self._encoders = trio.CapacityLimiter(max(store.threads // 2, 1))  # the rest are for the trainer's patches
        self._scope = trio.CancelScope()

    @property
    def problem(self) -> str | None:
        """Why the last try failed, or None if the upload has made progress since."""
        return self._retrier.problem

    async def run(self) -> None:
        """Upload and retry until the snapshot is whole, has failed for good or is cancelled. Then release the pin."""
        with self._scope:
            while self.uploaded is None and not self.has_failed:
                try:
                    await self._upload_remaining()
                except (Error, OSError) as error:
                    self._retrier.note_failure(error)
                    await self._retrier.back_off()
                    self.has_failed = isinstance(error, MismatchError)
        await trio.to_thread.run_sync(self._pins.expire, math.inf)

    def cancel(self) -> None:
        """Stop the upload. The writer later prunes the blocks that it leaves."""
        self._scope.cancel()

    async def _upload_remaining(self) -> None:
        """Upload the blocks that the mirror lacks, and then the manifest."""
        bucket = self._bucket
        listed_sizes = await bucket.list_sizes()  # an earlier run may have uploaded some blocks

        async def upload_block(number: int) -> None:
            async with self._encoders:
                body = await bucket.in_thread(partial(self._encode_block, number))
            name = f"{self.name}.{number}"
            if listed_sizes.get(name) != len(body):
                await bucket.write(name, body)
            self._uploaded_sizes[number] = len(body)
            self._retrier.note_success()

        remaining = [number for number in range(len(self._blocks)) if number not in self._uploaded_sizes]
        await for_each_concurrently(upload_block, remaining)
        await bucket.write(self.name, self._manifest)
        self.uploaded = IndexItem(self.seal, len(self._blocks), sum(self._uploaded_sizes.values()))
        self._retrier.note_success()

    def _encode_block(self, number: int) -> bytes:
        """Read and compress a block's segments. Raises `MismatchError` if the pinned version is gone."""
        indexes = self._blocks[number]
        segments = [self._pins.serve_segment(_PIN_HOLDER, self._table_digest, index, now=0.0) for index in indexes]
        if any(segment.position != self.seal.position for segment in segments):
            advice = ": raise max_disk by the size of the model" if self._has_disk_limit else ""
            raise MismatchError(f"the home could not keep a version still while its snapshot was written{advice}")
        return encode_items(segment.payload for segment in segments)
