"""The dense codec: a whole segment, with the bytes of its lanes in separate planes, each through zstandard.

Lanes are first rotated left by a bit, which gives a bf16 or fp32 exponent a plane to itself. That plane is
where nearly all the saving lies.
"""

import struct

import numpy as np

from p2psync.codec.compression import compress_plane, decompress
from p2psync.codec.dtypes import LANE_TYPES, Array, ByteArray, LaneArray, Layout, as_bytes
from p2psync.codec.jit import helper, kernel, unsigned, wide
from p2psync.codec.scratch import scratch
from p2psync.errors import FormatError

_LENGTH = struct.Struct("<I")
_REPEAT_REACH = 1 << 14


def encode(segment: ByteArray, layout: Layout) -> bytes:
    """Returns the payload for a whole segment."""
    planes = segment.reshape(1, -1)
    if layout.width > 1:
        planes = scratch("planes", len(segment)).reshape(layout.width, -1)
        _split(layout.read(segment), planes)
    pieces = [bytes([layout.width])]
    for plane in planes:
        packed = compress_plane(plane.data)
        pieces += [_LENGTH.pack(len(packed)), packed]
    return b"".join(pieces)


def decode(payload: bytes | memoryview, size: int) -> ByteArray:
    """Returns the segment's `size` bytes, in memory of their own."""
    width = payload[0] if payload else 0
    if width not in LANE_TYPES or size % width:
        raise FormatError("a dense frame is damaged: its lane width is impossible")
    planes = []
    rest = memoryview(payload)[1:]
    for _ in range(width):
        stop = _LENGTH.size + int.from_bytes(rest[: _LENGTH.size], "little")
        if stop > len(rest):
            raise FormatError("a dense frame is cut short")
        planes.append(as_bytes(decompress(rest[_LENGTH.size : stop], size // width, size // width, "a dense frame")))
        rest = rest[stop:]
    if rest:
        raise FormatError("a dense frame is damaged: bytes follow its last plane")
    if width == 1:
        return planes[0]
    lanes = np.empty(size // width, LANE_TYPES[width])
    _join(tuple(planes), lanes)
    return lanes.view(np.uint8)


@kernel
def may_beat(sparse_bytes: int, lanes: LaneArray) -> bool:
    """Whether a dense payload for these lanes might be no longer than their sparse one.

    Trained weights never shrink to an eighth, so the usual segment is not worth compressing to compare.
    """
    return 8 * sparse_bytes > lanes.nbytes or _is_repetitive(lanes)


@helper
def _is_repetitive(lanes: LaneArray) -> bool:
    """Whether a sample suggests that the segment would shrink far more than trained weights do."""
    sample = lanes[:: len(lanes) // 32 | 1].copy()
    equal_pairs = 0
    for first in range(len(sample)):
        for second in range(first):
            equal_pairs += sample[first] == sample[second]
    if 16 * equal_pairs >= len(sample) * (len(sample) - 1):
        return True
    # Or rows repeat: the first few lanes come again, within the reach of the compressor's short memory.
    if len(lanes) < 5:
        return False
    first = lanes[0]
    second = lanes[1]
    third = lanes[2]
    fourth = lanes[3]
    recurrences = np.uint16(0)
    for at in range(min(len(lanes), _REPEAT_REACH) - 4):
        starts_alike = (lanes[unsigned(at + 1)] == first) & (lanes[unsigned(at + 2)] == second)
        ends_alike = (lanes[unsigned(at + 3)] == third) & (lanes[unsigned(at + 4)] == fourth)
        recurrences = np.uint16(recurrences + (starts_alike & ends_alike))
    return bool(recurrences)


@kernel
def _split(lanes: LaneArray, planes: Array) -> None:
    """Rotates each lane, and writes its byte k to `planes[k]`. `planes` is uint8, of shape (lane width, lanes)."""
    top_bit = 8 * lanes.itemsize - 1
    for byte in range(lanes.itemsize):
        plane = planes[byte]
        for index in range(len(lanes)):
            plane[index] = (lanes[index] << 1 | lanes[index] >> top_bit) >> 8 * byte


@kernel
def _join(planes: tuple[ByteArray, ...], lanes: LaneArray) -> None:
    """Undoes `_split`, from two or four planes."""
    top_bit = 8 * len(planes) - 1
    first = planes[0]
    second = planes[1]
    third = planes[-2]
    fourth = planes[-1]
    for index in range(len(lanes)):
        rotated = wide(first[index]) | wide(second[index]) << 8
        if len(planes) == 4:
            rotated |= wide(third[index]) << 16 | wide(fourth[index]) << 24
        lanes[index] = rotated >> 1 | (rotated & 1) << top_bit
