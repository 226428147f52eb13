"""Frames: making one from a segment, opening it again, and reading a patch's body.

A frame carries one segment to the next version. It is a header, with the hash of the new segment, and a payload from
`sparse` or from `dense`. A patch's body is the table, if that changed, and then a frame for each segment that changed.
"""

import struct
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import BinaryIO, NamedTuple

from p2psync.codec import dense, sparse
from p2psync.codec.dtypes import ByteArray, Layout
from p2psync.codec.limits import MAX_PAYLOAD_BYTES, MAX_TABLE_BYTES
from p2psync.codec.manifest import hash_segment
from p2psync.codec.table import Segment, Table
from p2psync.errors import FormatError, MismatchError

HEADER = struct.Struct("<IBI32s")  # segment, codec, payload length, hash of the new segment
_TABLE_LENGTH = struct.Struct("<I")


class Codec(IntEnum):
    """The byte in a frame's header that says how its payload is coded. The small and fast codecs are both `SPARSE`."""

    DENSE = 0
    SPARSE = 1


class Frame(NamedTuple):
    """One segment's coded content. `segment` is its index in the table, and `digest` is the hash of its new bytes."""

    segment: int
    codec: Codec
    digest: bytes
    payload: bytes

    def encode(self) -> bytes:
        return HEADER.pack(self.segment, self.codec, len(self.payload), self.digest) + self.payload


def smaller_frame(index: int, layout: Layout, new: ByteArray, digest: bytes, sparse_payload: bytes | None) -> Frame:
    """Makes a dense frame for a segment's new bytes, unless there is a sparse payload and that is smaller."""
    whole = dense.encode(new, layout)
    if sparse_payload is None or len(whole) <= len(sparse_payload):
        return Frame(index, Codec.DENSE, digest, whole)
    return Frame(index, Codec.SPARSE, digest, sparse_payload)


def open_dense_frame(frame: Frame, segment: Segment) -> ByteArray:
    """Decodes a frame that needs no old segment, checks its hash, and returns the new segment."""
    if frame.codec is not Codec.DENSE:
        raise MismatchError("a sparse frame has no old segment to start from")
    new = dense.decode(frame.payload, segment.size)
    if hash_segment(new) != frame.digest:
        raise MismatchError("a segment does not match its hash")
    return new


def count_changes(frame: Frame, segment: Segment) -> int:
    """Counts the lanes that a frame writes."""
    lanes = segment.size // segment.layout.width
    return lanes if frame.codec is Codec.DENSE else sparse.count_changes(frame.payload, lanes)


def encode_table(table: Table | None) -> bytes:
    """Returns the block with which a patch's body starts. None stands for the table of the version before."""
    block = b"" if table is None else table.compressed
    return _TABLE_LENGTH.pack(len(block)) + block


def read_table(body: BinaryIO, end: int, parse: Callable[[bytes], Table] = Table.from_compressed) -> Table | None:
    (length,) = _TABLE_LENGTH.unpack(_read(body, _TABLE_LENGTH.size, end))
    if length > MAX_TABLE_BYTES:
        raise FormatError("the tensor table is damaged: it states an impossible size")
    return parse(_read(body, length, end)) if length else None


def read_frames(body: BinaryIO, end: int, segments: int, after: int = -1) -> Iterator[Frame]:
    """Reads frames up to offset `end`. They must name ascending segments, above `after` and below `segments`."""
    while body.tell() < end:
        frame = read_frame(body, end)
        if not after < frame.segment < segments:
            raise FormatError(f"a frame names segment {frame.segment}, which is out of order or not in the table")
        after = frame.segment
        yield frame


def read_frame(body: BinaryIO, end: int) -> Frame:
    index, codec, length, digest = HEADER.unpack(_read(body, HEADER.size, end))
    if codec >= len(Codec):
        raise FormatError(f"a frame uses codec {codec}, which this p2psync does not know: upgrade p2psync")
    if length > MAX_PAYLOAD_BYTES:
        raise FormatError("a frame is damaged: it is longer than any segment")
    return Frame(index, Codec(codec), digest, _read(body, length, end))


def _read(body: BinaryIO, length: int, end: int) -> bytes:
    data = body.read(length) if body.tell() + length <= end else b""
    if len(data) != length:
        raise FormatError("the patch is cut short")
    return data
