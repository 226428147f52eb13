"""Turning a trainer's changes into a signed patch."""

from collections.abc import Callable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.codec.batch_encoding import EncodedBatch, EncodeOptions, encode_batch
from p2psync.codec.changes import find_change
from p2psync.codec.choice import CodecName, cheapest, measure_codecs
from p2psync.codec.frames import encode_table
from p2psync.codec.pool import pipeline
from p2psync.codec.rows import ADDRESS, COUNT, NOWHERE, SIZE, cut_into_batches
from p2psync.errors import MismatchError
from p2psync.protocol.parts import PartCutter, chunk_size_for
from p2psync.protocol.records import Header, Part, Seal
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.disk.snapshot import SealedManifest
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
        changes_up_to = np.cumsum(self._changes.slots[:, COUNT])
        all_changes = int(changes_up_to[-1]) if len(changes_up_to) else 0
        cutter = PartCutter(header, key, chunk_size_for(all_changes))
        encoded_bytes = 0
        lanes_changed = 0

        def store(cut: tuple[Part, bytes]) -> None:
            part, data = cut
            self._patch.write(part, part.offset, data)
            announce(part)

        def take(batch: slice, encoded: EncodedBatch, update: BatchUpdate) -> None:
            nonlocal encoded_bytes, lanes_changed
            draft.add(update)
            encoded_bytes += sum(map(len, encoded.frames))
            lanes_changed += sum(encoded.lanes_changed.tolist())
            changes_done = int(changes_up_to[batch.stop - 1])
            cutter.chunk_bytes = chunk_size_for(all_changes * encoded_bytes // max(changes_done, 1))
            for cut in filter(None, map(cutter.add, encoded.frames)):
                store(cut)

        if first := cutter.add(encode_table(None if draft.is_in_place else draft.table)):
            store(first)
        self._encode_batches(take)
        if last := cutter.flush():
            store(last)
        draft.keep(self._changes.batch)
        manifest = draft.manifest()
        return SealedManifest(cutter.seal(manifest.root, parent, lanes_changed, step), manifest)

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
