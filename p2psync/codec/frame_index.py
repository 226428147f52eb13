"""Finding where a patch's frames lie, without building an object for each."""

from typing import BinaryIO, TypeAlias

import numpy as np

from p2psync.codec.change_batch import OFFSET, SEGMENT, joined_slots
from p2psync.codec.dtypes import Array, ByteArray, as_bytes
from p2psync.codec.frames import HEADER, Codec, read_frames
from p2psync.codec.jit import helper, kernel, wide
from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.errors import FormatError

# int64, of shape (frames, 4): the SEGMENT's index, the OFFSET of the frame's header, and two of the header's fields.
FrameRows: TypeAlias = Array
PAYLOAD_LENGTH, CODEC = range(2, 4)
NO_FRAME = -1  # as the codec of a segment that the patch leaves unchanged

# Where the fields of `frames.HEADER` are.
HEADER_BYTES = HEADER.size
_CODEC_AT = 4
_LENGTH_AT = 5
DIGEST_AT = 9

_CODECS = len(Codec)
_BLOCK_BYTES = 1 << 18  # read at a time; most of a long payload is passed over


def index_frames(body: BinaryIO, end: int, segments: int, after: int = -1) -> FrameRows:
    """Returns the places of the frames that `read_frames` would yield, and raises what it would."""
    runs = []
    offset = body.tell()
    found = np.empty((_BLOCK_BYTES // HEADER_BYTES, 4), np.int64)
    while offset < end:
        body.seek(offset)
        block = as_bytes(body.read(min(_BLOCK_BYTES, end - offset)))
        count, next_offset = _index_block(block, offset, end, segments, after, found)
        if not count:
            body.seek(offset)
            next(read_frames(body, end, segments, after))  # says what is wrong with this frame
            raise FormatError("the patch changed while it was being read")
        runs.append(found[:count].copy())
        after = int(found[count - 1, SEGMENT])
        offset = next_offset
    return joined_slots(runs)


def ends_of(frames: FrameRows) -> Array:
    """Returns the offset after each frame."""
    ends: Array = frames[:, OFFSET] + HEADER_BYTES + frames[:, PAYLOAD_LENGTH]
    return ends


@helper
def _uint32_at(block: ByteArray, at: int) -> int:
    return wide(block[at]) | wide(block[at + 1]) << 8 | wide(block[at + 2]) << 16 | wide(block[at + 3]) << 24


@kernel
def _index_block(
    block: ByteArray, offset: int, end: int, segments: int, after: int, found: FrameRows
) -> tuple[int, int]:
    """Lists the frames whose headers are in the block, up to a bad one. Returns their number, and the next offset."""
    count = 0
    at = 0
    while at + HEADER_BYTES <= len(block):
        segment = _uint32_at(block, at)
        codec = block[at + _CODEC_AT]
        length = _uint32_at(block, at + _LENGTH_AT)
        stop = at + HEADER_BYTES + length
        if not after < segment < segments or codec >= _CODECS or length > MAX_PAYLOAD_BYTES or offset + stop > end:
            break
        found[count, SEGMENT] = segment
        found[count, OFFSET] = offset + at
        found[count, PAYLOAD_LENGTH] = length
        found[count, CODEC] = codec
        count += 1
        after = segment
        at = stop
    return count, offset + at
