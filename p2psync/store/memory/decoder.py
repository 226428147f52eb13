"""Decoding a stored patch into a draft, part by part."""

import io
from pathlib import Path

import numpy as np

from p2psync.codec.change_batch import OFFSET, SEGMENT
from p2psync.codec.frame_index import CODEC, DIGEST_AT, FrameRows, ends_of, index_frames
from p2psync.codec.frames import HEADER, Codec, read_table
from p2psync.codec.pool import pipeline
from p2psync.codec.rows import SIZE, cut_into_batches
from p2psync.errors import MismatchError
from p2psync.protocol.records import Part, Seal
from p2psync.store.disk.delta_chain import FrameIndex
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.memory.draft import Draft, ReserveSpill
from p2psync.store.memory.weights import Weights


class PatchDecoder:
    """Decodes one patch into a draft, so that its first parts are done while the rest arrive.

    `Store` owns it until the patch is verified. After an error it is of no further use.
    """

    def __init__(
        self, patch: StoredPatch, base: Weights | None, spill_folder: Path, reserve: ReserveSpill, threads: int
    ) -> None:
        self.patch = patch
        self._base = base
        self._spill_folder = spill_folder
        self._threads = threads
        self._reserve = reserve
        self._skipped: dict[int, tuple[int, int]] = {}  # where the frames of segments that the base lacks are
        self._draft: Draft | None = None
        self._parts_done = 0
        self._last_segment = -1

    def decode_through(self, last_part: int) -> None:
        for part in self.patch.parts[self._parts_done : last_part + 1]:
            self._decode(part)
            self._parts_done += 1

    def finish(self, seal: Seal) -> tuple[Draft, SealedManifest]:
        """Decode the remaining parts, and check the result against the signed root."""
        self.decode_through(seal.parts - 1)
        self._decode_skipped()
        manifest = None if self._draft is None else self._draft.manifest()
        if self._draft is None or manifest is None or manifest.root != seal.root:
            raise MismatchError(f"the patch of version {seal.position.version} does not lead to its signed root")
        return self._draft, SealedManifest(seal, manifest)

    def skipped_frames(self, sealed: SealedManifest) -> FrameIndex:
        """Return the frames that were passed over, with which their segments are rolled forward once they arrive."""
        offsets = {index: offset for index, (offset, _) in self._skipped.items()}
        return FrameIndex.of(sealed.seal.position, len(sealed.manifest.hashes), offsets)

    def _decode_skipped(self) -> None:
        """Decode the frames that were passed over, where the base has gained their segments since."""
        for index, (offset, length) in list(self._skipped.items()):
            if self._draft is not None and self._draft.old(index) is not None:
                data = self.patch.file.read(offset, length)
                frames = index_frames(io.BytesIO(data), length, index + 1, after=index - 1)
                self._decode_frames(self._draft, data, frames)
                del self._skipped[index]

    def _decode(self, part: Part) -> None:
        data = self.patch.read_part(part)
        body = io.BytesIO(data)
        if self._draft is None:
            table = read_table(body, part.length)
            if table is None and self._base is not None:
                table = self._base.table
            if table is None:
                raise MismatchError("a patch names no tensors, and there is no version before it")
            self._draft = Draft(self._base, table, self._spill_folder, reserve=self._reserve)
        draft = self._draft
        frames = index_frames(body, part.length, len(draft.table.segments), self._last_segment)
        if not len(frames):
            return
        self._last_segment = int(frames[-1, SEGMENT])
        must_wait = draft.is_awaited(frames[:, SEGMENT]) & (frames[:, CODEC] != Codec.DENSE)
        waiting = frames[must_wait]
        for index, start, end in np.stack([waiting[:, SEGMENT], waiting[:, OFFSET], ends_of(waiting)], 1).tolist():
            draft.pass_over(index, data[start + DIGEST_AT : start + HEADER.size])
            self._skipped[index] = (part.offset + start, end - start)
        self._decode_frames(draft, data, frames[~must_wait])

    def _decode_frames(self, draft: Draft, data: bytes, frames: FrameRows) -> None:
        old = draft.old_rows(frames[:, SEGMENT])
        batches = cut_into_batches(old[:, SIZE])
        pipeline(lambda batch: draft.decode(data, 0, frames[batch], old[batch]), batches, draft.add, self._threads)
