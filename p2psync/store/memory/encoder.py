"""Turning a trainer's changes into a signed patch."""

from collections.abc import Callable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.codec.batch_encoding import EncodedBatch, EncodeOptions, encode_batch
from p2psync.codec.changes import find_change
from p2psync.codec.choice import CodecName, CodecSetting, cheapest, measure_codecs
from p2psync.codec.frames import encode_table
from p2psync.codec.pool import pipeline
from p2psync.codec.rows import ADDRESS, COUNT, NOWHERE, SIZE, cut_into_batches
from p2psync.errors import MismatchError
from p2psync.protocol.parts import PartCutter, PartPlan, PartSigner, UnsignedPart, chunk_size_for
from p2psync.protocol.records import MIN_CHUNK_BYTES, Header, IndexedHeader, Part, Seal
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.indexed_parts import FrameChunker, hash_parts, table_part
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.draft import BatchUpdate, Draft


class PatchEncoder:
    """Encodes one version's changes into frames, cuts those into signed parts, and seals the version.

    It writes the patch's file and fills the draft as it goes, and commits nothing. The trainer's node makes one for
    each version, and calls it off the network loop.
    """

    def __init__(self, draft: Draft, changes: ChangeSet, patch: StoredPatch, threads: int) -> None:
        self._draft = draft
        self._changes = changes
        self._patch = patch
        self._threads = threads
        self.codec: CodecName = "small"

    def set_codec(self, setting: CodecSetting, bytes_per_second: float | None) -> None:
        if setting != "auto":
            self.codec = setting
        elif bytes_per_second:
            self.choose_codec(bytes_per_second)

    def choose_codec(self, bytes_per_second: float) -> None:
        """Take the codec that gets this patch to a node with such a link soonest."""
        draft = self._draft
        indices = self._changes.segments
        rows = draft.old_rows(indices)
        by_density = np.argsort(self._changes.slots[:, COUNT] / rows[:, SIZE], kind="stable")
        comparable = by_density[rows[by_density, ADDRESS] != NOWHERE]
        if not len(comparable):
            return
        # The segment in the middle, by bytes, stands for the patch.
        bytes_up_to = np.cumsum(rows[comparable, SIZE])
        index = int(indices[comparable[bytes_up_to.searchsorted(bytes_up_to[-1] / 2)]])
        old = draft.old(index)
        assert old is not None
        layout = draft.table.segments[index].layout
        positions, values = find_change(old, self._changes.read(index).applied_to(old), layout)
        assert positions is not None
        costs = measure_codecs(old, positions, values, layout)
        self.codec = cheapest(costs, bytes_per_second, min(self._threads, len(indices)))

    def encode(
        self,
        header: Header,
        parent: Seal | None,
        step: int | None,
        key: Ed25519PrivateKey,
        announce: Callable[[Part], object],
    ) -> SealedManifest:
        """Fill the draft and the stored patch. Each part is announced as soon as its chunks can be read back."""
        draft = self._draft
        table_block = encode_table(None if draft.is_in_place else draft.table)

        def store(part: Part, data: bytes) -> None:
            self._patch.write(part, part.offset, data)
            announce(part)

        signer: PartSigner
        if isinstance(header, IndexedHeader):
            signer = PartSigner(header, key)
            lanes_changed = self._encode_indexed(table_block, lambda plan, data: store(signer.sign_plan(plan), data))
        else:
            signer = PartCutter(header, key, MIN_CHUNK_BYTES)
            lanes_changed = self._encode_plain(table_block, signer, store)
        manifest = draft.manifest()
        return SealedManifest(signer.seal(manifest.root, parent, lanes_changed, step), manifest)

    def encode_share(self, emit: Callable[[UnsignedPart], object], owners: int = 1) -> int:
        """Fill the draft, give `emit` its frames as indexed parts, and return how many lanes changed.

        `owners` says among how many nodes the patch is shared, since chunks are sized for the whole.
        """
        chunker = FrameChunker(self._draft.table, MIN_CHUNK_BYTES)

        def take(frames: list[bytes], expected_bytes: int) -> None:
            chunker.chunk_bytes = chunk_size_for(owners * expected_bytes)
            for part in filter(None, map(chunker.add, filter(None, frames))):
                emit(part)

        lanes_changed = self._encode_frames(take)
        if last := chunker.flush():
            emit(last)
        return lanes_changed

    def _encode_indexed(self, table_block: bytes, store: Callable[[PartPlan, bytes], None]) -> int:
        hashes = bytearray()

        def emit(part: UnsignedPart) -> None:
            hashes.extend(part.hashes)
            store(part.plan, part.data)

        emit(table_part(table_block))
        lanes_changed = self.encode_share(emit)
        for part in hash_parts(bytes(hashes)):
            emit(part)
        return lanes_changed

    def _encode_plain(self, table_block: bytes, cutter: PartCutter, store: Callable[[Part, bytes], None]) -> int:
        def take(frames: list[bytes], expected_bytes: int) -> None:
            cutter.chunk_bytes = chunk_size_for(expected_bytes)
            for cut in filter(None, map(cutter.add, frames)):
                store(*cut)

        take([table_block], int(self._changes.slots[:, COUNT].sum()))
        lanes_changed = self._encode_frames(take)
        if last := cutter.flush():
            store(*last)
        return lanes_changed

    def _encode_frames(self, take: Callable[[list[bytes], int], None]) -> int:
        """Fill the draft, and give `take` each batch of frames, with the bytes that all are now expected to come to."""
        changes_up_to = np.cumsum(self._changes.slots[:, COUNT])
        encoded_bytes = 0
        lanes_changed = 0

        def take_batch(batch: slice, encoded: EncodedBatch, update: BatchUpdate) -> None:
            nonlocal encoded_bytes, lanes_changed
            self._draft.add(update)
            encoded_bytes += sum(map(len, encoded.frames))
            lanes_changed += sum(encoded.lanes_changed.tolist())
            changes_done = int(changes_up_to[batch.stop - 1])
            take(encoded.frames, int(changes_up_to[-1]) * encoded_bytes // max(changes_done, 1))

        self._encode_batches(take_batch)
        self._draft.keep(self._changes.batch)
        return lanes_changed

    def _encode_batches(self, take: Callable[[slice, EncodedBatch, BatchUpdate], None]) -> None:
        """Code every change on the pool's threads, and give `take` each batch of them in order."""
        draft = self._draft
        indices = self._changes.segments
        old = draft.old_rows(indices)
        expected = draft.old_checksums(indices)
        changes = self._changes.batch.rows()
        options = EncodeOptions(is_fast=self.codec == "fast", skips_unrelated=True, takes_checksums=True)

        def encode(batch: slice) -> tuple[slice, EncodedBatch, BatchUpdate]:
            encoded = encode_batch(indices[batch], old[batch], changes[batch], options)
            if encoded.old_checksums.tobytes() != expected[batch].tobytes():  # or the damage would be signed
                damaged = indices[batch][encoded.old_checksums != expected[batch]][0]
                name = draft.table.segments[damaged].entry.name
                raise MismatchError(f"{name!r} was damaged in the node's memory; publish again")
            update = draft.prepare(indices[batch], encoded.digests, encoded.addresses, encoded.new_checksums)
            if not draft.is_in_place:  # so nothing reads these changes again
                self._changes.unmap_pages(batch)
            return batch, encoded, update

        pipeline(encode, cut_into_batches(old[:, SIZE]), lambda result: take(*result), self._threads)
