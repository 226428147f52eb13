"""Turning a trainer's changes into a signed patch."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.codec import sparse
from p2psync.codec.changes import find_change
from p2psync.codec.choice import CodecName, cheapest, measure_codecs
from p2psync.codec.frames import encode_table, make_frame
from p2psync.codec.pool import ordered_map
from p2psync.errors import MismatchError
from p2psync.protocol.parts import PartCutter, chunk_size_for
from p2psync.protocol.records import Header, Part, Seal
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.draft import Draft, SegmentUpdate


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
        slots = self._changes.slots
        comparable = sorted((index for index in slots if draft.old(index) is not None), key=self._density)
        if not comparable:
            return
        # The segment in the middle, by bytes, stands for the patch.
        bytes_up_to = list(accumulate(draft.table.segments[index].size for index in comparable))
        index = comparable[bisect_left(bytes_up_to, bytes_up_to[-1] / 2)]
        old = draft.old(index)
        assert old is not None
        layout = draft.table.segments[index].layout
        positions, values = find_change(old, self._changes.read(index).applied_to(old), layout)
        assert positions is not None
        costs = measure_codecs(old, positions, values, layout)
        self.codec = cheapest(costs, bytes_per_second, min(self._threads, len(slots)))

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
        slots = self._changes.slots
        all_changes = sum(slot.length for slot in slots.values())
        cutter = PartCutter(header, key, chunk_size_for(all_changes))

        def store(cut: tuple[Part, bytes] | None) -> None:
            if cut is not None:
                part, data = cut
                self._patch.write(part, part.offset, data)
                announce(part)

        store(cutter.add(encode_table(None if draft.is_in_place else draft.table)))
        changed = 0
        changes_done = 0
        encoded = 0
        for update, frame, lanes in ordered_map(self._encode_segment, sorted(slots), self._threads):
            draft.add(update)
            changes_done += slots[update.segment].length
            encoded += len(frame)
            cutter.chunk_bytes = chunk_size_for(all_changes * encoded // max(changes_done, 1))
            store(cutter.add(frame))
            changed += lanes
        store(cutter.flush())
        manifest = draft.manifest()
        return SealedManifest(cutter.seal(manifest.root, parent, changed, step), manifest)

    def _density(self, index: int) -> float:
        return self._changes.slots[index].length / self._draft.table.segments[index].size

    def _encode_segment(self, index: int) -> tuple[SegmentUpdate, bytes, int]:
        """Return a segment's update, its encoded frame, and the number of lanes that changed."""
        segment = self._draft.table.segments[index]
        old = self._draft.old(index)
        given = self._changes.read(index)
        if old is not None and not self._draft.is_intact(index):  # or the damage would be hashed and signed
            raise MismatchError(f"{segment.entry.name!r} was damaged in the node's memory; publish again")
        new = given.applied_to(old)
        payload = None
        lanes = len(new) // segment.layout.width
        is_fast = self.codec == "fast"
        if old is not None and given.positions is not None:
            payload = sparse.encode(old, given.positions, given.values, segment.layout, is_fast)
            lanes = len(given.values)
        elif old is not None and sparse.is_hopeless(old, new, segment.layout):
            lanes = int(np.count_nonzero(segment.layout.lanes(old) != segment.layout.lanes(new)))
        elif old is not None:
            payload, lanes = sparse.encode_difference(old, new, segment.layout, is_fast)
        frame = make_frame(index, segment, new, payload)
        return self._draft.prepare(index, frame.digest, given, new), frame.encode(), lanes
