"""Where each segment's frames are in a run of logged patches, and rolling one segment forward through them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple, Protocol

import numpy as np

from p2psync.codec import dense, sparse
from p2psync.codec.dtypes import Array
from p2psync.codec.frames import Codec, Frame
from p2psync.codec.manifest import hash_segment
from p2psync.codec.table import Segment
from p2psync.errors import FormatError, MismatchError
from p2psync.protocol.records import Position

NO_PARENT = -1


class FrameReader(Protocol):
    """Reads a frame of a logged patch, as `PatchLog` and `HomeReader` do."""

    def read_frame(self, position: Position, offset: int) -> Frame: ...


class FrameIndex(NamedTuple):
    """Where one patch's frames are, by segment.

    It uses arrays, since tuples would take 100 MB for a 16 GB model's log.
    """

    position: Position
    offsets: Array  # int64[segments]: the offset of each segment's frame, or 0 if it has none. See `frame_in`
    # int32[segments]: each segment's index in the table before, or NO_PARENT. None if the table did not change.
    parents: Array | None = None

    @classmethod
    def of(
        cls, position: Position, segments: int, frames: dict[int, int], parents: Array | None = None
    ) -> "FrameIndex":
        offsets = np.zeros(segments, np.int64)
        offsets[list(frames)] = list(frames.values())
        return cls(position, offsets, parents)


@dataclass(frozen=True)
class DeltaChain:
    """Finds each segment's frames in a run of logged patches, across changes of the table.

    Segments are named by their index in the newest table. A chain never changes, so any thread may follow it. A frame
    that cannot be read raises `FormatError`.
    """

    log: FrameReader
    first_hashes: Sequence[bytes]  # of the version before the first patch
    patches: tuple[FrameIndex, ...] = ()

    def then(self, patch: FrameIndex) -> "DeltaChain":
        """Return this chain with one more patch at its end."""
        return replace(self, patches=(*self.patches, patch))

    def since(self, position: Position, hashes: Sequence[bytes]) -> "DeltaChain":
        """Return the part of this chain after `position`, whose version has these hashes."""
        return DeltaChain(self.log, hashes, tuple(patch for patch in self.patches if patch.position > position))

    def frames_after(self, index: int, position: Position) -> list[Frame]:
        """Read a segment's frames in the patches after `position`, oldest first."""
        places = takewhile(lambda place: place[0] > position, self._places(index))
        return [self.log.read_frame(*place) for place in places][::-1]

    def hash_at(self, index: int, position: Position) -> bytes | None:
        """Return the hash that a segment had at `position`, or None if it did not exist."""
        for patch_position, offset in self._places(index):
            if patch_position <= position:
                return self.log.read_frame(patch_position, offset).digest
        return self.first_hash(index)

    def frames_backward(self, index: int) -> Iterator[Frame]:
        return (self.log.read_frame(*place) for place in self._places(index))

    def first_hash(self, index: int) -> bytes | None:
        """Return a segment's hash before the first patch, or None if one of the patches brought it in."""
        for patch in reversed(self.patches):
            index = _parent_of(patch, index)
            if index == NO_PARENT:
                return None
        return self.first_hashes[index]

    def _places(self, index: int) -> Iterator[tuple[Position, int]]:
        """Yield the patch and the offset of each of a segment's frames, newest first."""
        for patch in reversed(self.patches):
            if offset := int(patch.offsets[index]):
                yield patch.position, offset
            index = _parent_of(patch, index)
            if index == NO_PARENT:
                return


def _parent_of(patch: FrameIndex, index: int) -> int:
    return index if patch.parents is None else int(patch.parents[index])


def roll(content: Array | None, frames: Iterable[Frame], segment: Segment, digest: bytes) -> Array | None:
    """Apply frames to a copy of a segment. Returns None if one fails, or if the result does not have this hash."""
    content = None if content is None else content.copy()
    try:
        for frame in frames:
            if frame.codec is Codec.DENSE:
                content = dense.decode(frame.payload, segment.size).copy()
            elif content is not None:
                sparse.decode(content, frame.payload, segment.layout)[0].write_to(content)
    except (FormatError, MismatchError):
        return None
    if content is None or hash_segment(content) != digest:
        return None
    return content
