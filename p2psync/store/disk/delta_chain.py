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


class Frames(Protocol):
    def read_frame(self, position: Position, offset: int) -> Frame: ...


class FrameIndex(NamedTuple):
    """Of one patch, with a number for each segment. Tuples would take 100 MB for a 16 GB model's log."""

    position: Position
    offsets: Array  # of its frame, or 0
    parents: Array | None = None  # its index in the table before, or NO_PARENT; None if the table stayed

    @classmethod
    def of(
        cls, position: Position, segments: int, frames: dict[int, int], parents: Array | None = None
    ) -> "FrameIndex":
        offsets = np.zeros(segments, np.int64)
        offsets[list(frames)] = list(frames.values())
        return cls(position, offsets, parents)


@dataclass(frozen=True)
class DeltaChain:
    """It never changes, so any thread may follow it. A frame that cannot be read is a `FormatError`."""

    log: Frames
    first_hashes: Sequence[bytes]  # of the version before the first patch
    patches: tuple[FrameIndex, ...] = ()

    def then(self, patch: FrameIndex) -> "DeltaChain":
        return replace(self, patches=(*self.patches, patch))

    def since(self, position: Position, hashes: Sequence[bytes]) -> "DeltaChain":
        return DeltaChain(self.log, hashes, tuple(patch for patch in self.patches if patch.position > position))

    def frames_after(self, index: int, position: Position) -> list[Frame]:
        """Oldest first."""
        places = takewhile(lambda place: place[0] > position, self._places(index))
        return [self.log.read_frame(*place) for place in places][::-1]

    def hash_at(self, index: int, position: Position) -> bytes | None:
        earlier = (place for place in self._places(index) if place[0] <= position)
        return self.log.read_frame(*place).digest if (place := next(earlier, None)) else self.first_hash(index)

    def frames_backward(self, index: int) -> Iterator[Frame]:
        return (self.log.read_frame(*place) for place in self._places(index))

    def first_hash(self, index: int) -> bytes | None:
        """None for a segment that one of the patches brought in."""
        for patch in reversed(self.patches):
            if (index := _parent_of(patch, index)) == NO_PARENT:
                return None
        return self.first_hashes[index]

    def _places(self, index: int) -> Iterator[tuple[Position, int]]:
        """Newest first."""
        for patch in reversed(self.patches):
            if offset := int(patch.offsets[index]):
                yield patch.position, offset
            if (index := _parent_of(patch, index)) == NO_PARENT:
                return


def _parent_of(patch: FrameIndex, index: int) -> int:
    return index if patch.parents is None else int(patch.parents[index])


def roll(content: Array | None, frames: Iterable[Frame], segment: Segment, digest: bytes) -> Array | None:
    """The segment after these frames, if it then has this hash. A fault on the way fails that one hash too."""
    content = None if content is None else content.copy()
    try:
        for frame in frames:
            if frame.codec is Codec.DENSE:
                content = dense.decode(frame.payload, segment.size).copy()
            elif content is not None:
                sparse.decode(content, frame.payload, segment.layout)[0].write_to(content)
    except (FormatError, MismatchError):
        return None
    return content if content is not None and hash_segment(content) == digest else None
