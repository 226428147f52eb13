"""Putting one patch or one snapshot into the mirror."""

import math
from functools import partial
from typing import Final

import trio

from p2psync.codec.manifest import Manifest
from p2psync.errors import Error, MismatchError, NotReadyError
from p2psync.node.mirror.access import Access, Trouble, for_each
from p2psync.protocol.mirror.object_bodies import ChunkPlace, IndexItem, encode_items, patch_blocks, snapshot_blocks
from p2psync.protocol.mirror.object_names import name_of
from p2psync.protocol.records import NOTHING, Seal, open_seal
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.pins import Pins
from p2psync.store.store import Store

_HOLDER: Final = "mirror"


async def upload_patch(access: Access, store: Store, seal: Seal) -> IndexItem:
    """Raises `MismatchError` if the log cannot give it."""
    patch = await access.in_thread(partial(store.log.find, seal.attempt))
    if patch is None:
        raise MismatchError(f"the patch of version {seal.position.version} is no longer in the log")
    blocks = patch_blocks(patch.parts)

    async def upload(number: int | None) -> None:
        if number is None:
            body = encode_items(part.raw for part in patch.parts)
        else:
            body = await access.in_thread(partial(_read_block, patch, blocks[number]))
        await access.write(name_of(access.invite, seal, "patch", number), body)

    await for_each(upload, [None, *range(len(blocks))])
    return IndexItem(seal, len(blocks), seal.patch_bytes)


def _read_block(patch: StoredPatch, places: list[ChunkPlace]) -> bytes:
    chunks = [patch.read_chunk(index) for _, index in places]
    if None in chunks:
        raise MismatchError(f"the patch of version {places[0][0].position.version} is damaged in the log")
    return b"".join(filter(None, chunks))


class SnapshotUpload:
    """Of the version that the store holds at its making, which stays pinned while later ones are published."""

    def __init__(self, access: Access, store: Store) -> None:
        """It blocks, on the home's disk only."""
        self._access = access
        root_key = access.invite.root_key
        self._pins = Pins(store, root_key, _HOLDER)
        if (pinned := self._pins.serve_manifest(_HOLDER, False, NOTHING, 0.0)) is None:
            raise NotReadyError("the node holds no version to write")
        self.seal = open_seal(pinned.seal, root_key)
        self._manifest = pinned.manifest
        table = Manifest.decode(pinned.manifest, self.seal.root).table
        self._table = table.digest
        self._blocks = snapshot_blocks(it.size for it in table.segments)
        self.name = name_of(access.invite, self.seal, "snapshot")  # which its blocks' names start with
        self.trouble = Trouble(access.vault)
        self.stored: IndexItem | None = None
        self._is_limited = store.limits.max_disk is not None
        self.is_lost = False  # the home's files no longer give this version
        self._sizes: dict[int, int] = {}  # of the blocks that are there
        self._encoders = trio.CapacityLimiter(max(store.threads // 2, 1))  # the rest are for the trainer's patches
        self._scope = trio.CancelScope()

    async def run(self) -> None:
        with self._scope:
            while self.stored is None and not self.is_lost:
                try:
                    await self._upload_the_rest()
                except (Error, OSError) as error:
                    self.trouble.note(error)
                    await self.trouble.pause()
                    self.is_lost = isinstance(error, MismatchError)
        await trio.to_thread.run_sync(self._pins.expire, math.inf)

    def abandon(self) -> None:
        self._scope.cancel()

    async def _upload_the_rest(self) -> None:
        access = self._access
        present = await access.in_thread(access.vault.sizes)  # an earlier run may have got some of the way

        async def upload(number: int) -> None:
            async with self._encoders:
                body = await access.in_thread(partial(self._encode, number))
            if present.get(name := f"{self.name}.{number}") != len(body):
                await access.write(name, body)
            self._sizes[number] = len(body)
            self.trouble.clear()

        await for_each(upload, [number for number in range(len(self._blocks)) if number not in self._sizes])
        await access.write(self.name, self._manifest)
        self.stored = IndexItem(self.seal, len(self._blocks), sum(self._sizes.values()))
        self.trouble.clear()

    def _encode(self, number: int) -> bytes:
        segments = [self._pins.serve_segment(_HOLDER, self._table, index, 0.0) for index in self._blocks[number]]
        if any(segment.position != self.seal.position for segment in segments):
            advice = ": raise max_disk by the size of the model" if self._is_limited else ""
            raise MismatchError(f"the home could not keep a version still while its snapshot was written{advice}")
        return encode_items(segment.payload for segment in segments)
