"""One version as a home's files hold it: each segment's newest dense form, and the frames since."""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.frames import Codec, Frame
from p2psync.codec.manifest import Manifest
from p2psync.codec.shares import Share, select
from p2psync.errors import FormatError, MismatchError
from p2psync.store.disk.contents import Contents
from p2psync.store.disk.delta_chain import DeltaChain, FrameReader, roll
from p2psync.store.disk.patch_outline import PatchOutline
from p2psync.store.disk.snapshot import Packs


class DiskWeights(Contents):
    """A version that is rebuilt from the snapshot and the log one segment at a time, whenever it is read.

    A relay's store and a `HomeReader` make these, and any thread may read them. A later version gets an object of its
    own, so this one can be read for as long as its files are kept.
    """

    def __init__(
        self,
        manifest: Manifest,
        chain: DeltaChain,
        snapshot: Packs,
        share: Share | None,
        missing: set[int] | None = None,
    ) -> None:
        """`missing` are the segments that the chain does not lead to, by default all. The snapshot may have some."""
        self.table = manifest.table
        self.hashes = list(manifest.hashes)
        self.selection = select(manifest.table, share)
        self.chain = chain
        self._snapshot = snapshot
        candidates = self.selection.indices if missing is None else np.fromiter(missing, np.int64, len(missing))
        wanted = candidates[self.selection.mask[candidates]].tolist()
        self.missing = {index for index in wanted if not snapshot.has(self.hashes[index])}

    @classmethod
    def at_base(cls, manifest: Manifest, log: FrameReader, snapshot: Packs, share: Share | None) -> "DiskWeights":
        """Return a version that has only the segments which the snapshot holds."""
        return cls(manifest, DeltaChain(log, manifest.hashes), snapshot, share)

    @classmethod
    def after_patch(
        cls, outline: PatchOutline, parent: "DiskWeights | None", log: FrameReader, snapshot: Packs, share: Share | None
    ) -> "DiskWeights":
        """Return the version that a logged patch makes of its parent."""
        chain = DeltaChain(log, ()) if parent is None else parent.chain
        return cls(outline.manifest, chain.then(outline.frames), snapshot, share, outline.missing)

    def read(self, index: int) -> Array:
        """Rebuild a segment. Raises `MismatchError` unless the files lead to its hash."""
        segment = self.table.segments[index]
        digest = self.hashes[index]
        content = self._snapshot.read(digest, segment)
        if content is None:
            try:
                content = roll(*self._dense_form_and_frames(index), segment, digest)
            except FormatError:
                content = None
        if content is None:
            raise MismatchError(f"{segment.entry.name!r} is damaged on disk")
        return content

    def read_checked(self, index: int) -> Array:
        return self.read(index)

    def prepare_read(self, index: int) -> Callable[[], Array]:
        return partial(self.read, index)

    def fill(self, index: int, verified: Array) -> None:
        """Count a segment as present. The snapshot already has a form of it from which the chain leads on."""
        self.missing.discard(index)

    def _dense_form_and_frames(self, index: int) -> tuple[Array | None, deque[Frame]]:
        """Go back to the newest whole form of a segment. Returns it, unless it is a frame, and the frames to apply."""
        segment = self.table.segments[index]
        chain = self.chain
        frames = deque[Frame]()
        for frame in chain.frames_backward(index):
            if (content := self._snapshot.read(frame.digest, segment)) is not None:
                return content, frames
            frames.appendleft(frame)
            if frame.codec is Codec.DENSE:
                return None, frames
        first_hash = chain.first_hash(index)
        if first_hash is None:
            return None, frames
        return self._snapshot.read(first_hash, segment), frames
