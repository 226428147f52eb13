"""Decoding a stored patch into a draft, part by part."""

import io
from collections.abc import Callable

import numpy as np

from p2psync.codec.change_batch import OFFSET, SEGMENT
from p2psync.codec.frame_index import CODEC, DIGEST_AT, FrameRows, ends_of, index_frames
from p2psync.codec.frames import HEADER, Codec, read_table
from p2psync.codec.pool import pipeline
from p2psync.codec.rows import SIZE, cut_into_batches
from p2psync.codec.table import Table
from p2psync.errors import MismatchError
from p2psync.protocol.records import IndexedPart, Part, PartKind, Seal
from p2psync.store.disk.delta_chain import FrameIndex
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.memory.draft import Draft


class PatchDecoder:
    """Decodes one patch into a draft, so that its first parts are done while the rest arrive.

    `Store` owns it until the patch is verified. After an error it is of no further use.
    """

    def __init__(
        self, patch: StoredPatch, base_table: Table | None, make_draft: Callable[[Table], Draft], threads: int
    ) -> None:
        self.patch = patch
        self._base_table = base_table
        self._make_draft = make_draft
        self._threads = threads
        self._skipped: dict[int, tuple[int, int]] = {}  # where the frames of segments that the base lacks are
        self._absent: dict[int, int] = {}  # the stand-ins for frames that this node has not fetched
        self._draft: Draft | None = None
        self._next_part = 0
        self._last_segment = -1

    def decode_through(self, last_part: int) -> None:
        for part in self.patch.parts:
            if self._next_part <= part.index <= last_part:
                self._decode(part)
                self._next_part = part.index + 1

    def finish(self, seal: Seal) -> tuple[Draft, SealedManifest]:
        """Decode the remaining parts, and check the result against the signed root."""
        self.decode_through(seal.parts - 1)
        draft = self._draft
        if draft is None:
            raise MismatchError(f"the patch of version {seal.position.version} is empty")
        self._decode_skipped(draft)
        absent = take_hash_list(draft, self.patch)
        self._absent = {index: offset for index, offset in absent.items() if index not in self._skipped}
        return draft, sealed_by(seal, draft)

    def skipped_frames(self, sealed: SealedManifest) -> FrameIndex:
        """Return the frames that were passed over, with which their segments are rolled forward once they arrive."""
        offsets = {index: offset for index, (offset, _) in self._skipped.items()}
        return FrameIndex.of(sealed.seal.position, len(sealed.manifest.hashes), offsets | self._absent)

    def _decode_skipped(self, draft: Draft) -> None:
        """Decode the frames that were passed over, where the base has gained their segments since."""
        for index, (offset, length) in list(self._skipped.items()):
            if draft.old(index) is not None:
                data = self.patch.file.read(offset, length)
                frames = index_frames(io.BytesIO(data), length, index + 1, after=index - 1)
                self._decode_frames(draft, data, frames)
                del self._skipped[index]

    def _decode(self, part: Part) -> None:
        if isinstance(part, IndexedPart):
            if part.kind is PartKind.HASHES:
                return
            self._last_segment = -1  # its frames ascend only within the part
        for offset, length in self.patch.runs_in(part):
            self._decode_run(offset, self.patch.file.read(offset, length), length)

    def _decode_run(self, offset: int, data: bytes, length: int) -> None:
        """Decode whole frames that lie at `offset` in the patch, after the table if that is where the patch starts."""
        body = io.BytesIO(data)
        if self._draft is None:
            table = read_table(body, length) or self._base_table
            if table is None:
                raise MismatchError("a patch names no tensors, and there is no version before it")
            self._draft = self._make_draft(table)
        draft = self._draft
        frames = index_frames(body, length, len(draft.table.segments), self._last_segment)
        if not len(frames):
            return
        self._last_segment = int(frames[-1, SEGMENT])
        is_wanted = draft.selection.mask[frames[:, SEGMENT]]
        must_wait = is_wanted & draft.is_awaited(frames[:, SEGMENT]) & (frames[:, CODEC] != Codec.DENSE)
        is_passed = must_wait | ~is_wanted
        digests = [data[at + DIGEST_AT : at + HEADER.size] for at in frames[is_passed, OFFSET].tolist()]
        draft.pass_over(frames[is_passed, SEGMENT], digests)
        waiting = frames[must_wait]
        for index, start, end in np.stack([waiting[:, SEGMENT], waiting[:, OFFSET], ends_of(waiting)], 1).tolist():
            self._skipped[index] = (offset + start, end - start)
        self._decode_frames(draft, data, frames[~is_passed])

    def _decode_frames(self, draft: Draft, data: bytes, frames: FrameRows) -> None:
        old = draft.old_rows(frames[:, SEGMENT])
        batches = cut_into_batches(old[:, SIZE])
        pipeline(lambda batch: draft.decode(data, 0, frames[batch], old[batch]), batches, draft.add, self._threads)


def take_hash_list(draft: Draft, patch: StoredPatch) -> dict[int, int]:
    """Give a draft the hashes of the segments for which it has had no frame.

    Returns, for those of them that it is meant to hold, the offsets of their frames' stand-ins.
    """
    listed, stand_ins = patch.read_hash_list(len(draft.table.segments))
    is_needed = draft.pass_over(*listed)
    return dict(zip(listed.segments[is_needed].tolist(), stand_ins[is_needed].tolist(), strict=True))


def sealed_by(seal: Seal, draft: Draft) -> SealedManifest:
    """Return a finished draft's manifest, or raise `MismatchError` unless it has the seal's root."""
    manifest = draft.manifest()
    if manifest.root != seal.root:
        raise MismatchError(f"the patch of version {seal.position.version} does not lead to its signed root")
    return SealedManifest(seal, manifest)
