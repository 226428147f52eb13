"""The sparse codec, which codes only the lanes that changed, with the old exponents as context.

Encoding has three steps, and decoding undoes the last two:

1. `changes.find_lanes` gives the positions and new values of the lanes that differ.
2. `ranks` groups them by the old lane's level, and describes each by a gap and a step.
3. `_write` puts the base, each level's count, each level's lists and a sign bit for each change into a `rice` stream.

The small codec picks a base that spreads the lanes over 16 levels. The fast codec puts them all at one level.

The plain functions take a segment's bytes. The kernels beneath them take its lanes, and write into scratch buffers.
"""

import numpy as np

from p2psync.codec import rice
from p2psync.codec.changes import Change, find_lanes, scratch_for_lanes
from p2psync.codec.dtypes import ByteArray, LaneArray, Layout, PositionArray, as_bytes
from p2psync.codec.jit import helper, kernel, wide
from p2psync.codec.ranks import (
    DOWN,
    FLAT_BASE,
    ROWS,
    LevelStarts,
    RankRows,
    choose_base,
    compare_and_rank,
    flat_rows,
    from_ranks,
    group_by_level,
    rank_changes,
)
from p2psync.codec.rice import (
    BitStream,
    get_bits,
    get_count,
    get_flags,
    get_list,
    put_bits,
    put_count,
    put_flags,
    put_list,
)
from p2psync.codec.scratch import keep, scratch
from p2psync.codec.simd import LEVELS
from p2psync.errors import FormatError, MismatchError

_MAX_BYTES_PER_CHANGE = 3 * rice.MAX_BITS_PER_NUMBER // 8 + 2
_MAX_HEADER_BYTES = 1024
_SIGN_SAMPLE = 512

DAMAGED = "a sparse frame is damaged"
NAMES_OTHER_WEIGHTS = "a sparse frame names weights that the segment does not have"


def encode(old: ByteArray, positions: PositionArray, values: LaneArray, layout: Layout, is_fast: bool = False) -> bytes:
    """Returns the payload for a known change. `is_fast` selects the fast codec.

    `positions` must ascend, and each value must differ from the lane that it replaces.
    """
    lanes = layout.read(old)
    stream = scratch_for_stream(len(positions))
    length = encode_lanes(
        lanes,
        np.require(positions, requirements="W"),
        np.require(values, requirements="W"),
        layout.exponent_shift,
        layout.exponent_mask,
        is_fast,
        stream,
    )
    return stream[:length].tobytes()


def decode(old: ByteArray, payload: bytes | memoryview, layout: Layout) -> tuple[Change, ByteArray]:
    """Returns the change and the new segment. The segment is a scratch buffer, valid until this thread's next call."""
    new = scratch("applied", len(old))
    lanes = layout.read(old)
    positions, values = scratch_for_lanes(lanes.dtype)
    is_readable, fits, count = decode_lanes(_padded(payload), lanes, *layout[1:], positions, values, layout.lanes(new))
    if not is_readable:
        raise FormatError(DAMAGED)
    if not fits:
        raise MismatchError(NAMES_OTHER_WEIGHTS)
    return Change(keep(positions[:count]), keep(values[:count])), new


def count_changes(payload: bytes | memoryview, lanes: int) -> int:
    count = _count(_padded(payload), lanes)
    if count < 0:
        raise FormatError(DAMAGED)
    return count


def scratch_for_stream(changes: int) -> BitStream:
    """A buffer for the longest possible stream. Only the pages that get written take memory."""
    return scratch("stream", _MAX_HEADER_BYTES + _MAX_BYTES_PER_CHANGE * changes)


def _padded(payload: bytes | memoryview) -> BitStream:
    return as_bytes(b"".join((payload, bytes(rice.PADDING))))


@kernel
def are_unrelated(old: LaneArray, new: LaneArray) -> bool:
    """Whether a sample shows unrelated weights: training flips few signs. Coding those sparsely is slow, and larger."""
    samples = 0
    flips = 0
    for at in range(0, len(old), len(old) // _SIGN_SAMPLE | 1):
        samples += 1
        flips += wide(old[at] ^ new[at]) >> (8 * old.itemsize - 1)
    return samples >= _SIGN_SAMPLE // 2 and 3 * flips > samples


@kernel
def decode_lanes(
    stream: BitStream,
    old: LaneArray,
    shift: int,
    mask: int,
    positions: PositionArray,
    values: LaneArray,
    new: LaneArray,
) -> tuple[bool, bool, int]:
    """Returns whether the stream is readable, whether it fits `old`, and how many positions and values it wrote."""
    if len(old) > min(len(positions), len(values)):
        raise ValueError("only a segment can be decoded")
    base, starts, rows = _read(stream, len(old))
    count = starts[LEVELS]
    fits = base >= 0 and from_ranks(old, (shift, mask, base), starts, rows, positions[:count], values[:count], new)
    return base >= 0, fits, count


@kernel
def _count(stream: BitStream, lanes: int) -> int:
    """Returns the number of changes in a stream, or -1 for a bad stream."""
    base, starts, _ = _read(stream, lanes)
    return starts[LEVELS] if base >= 0 else -1


@kernel
def encode_lane_difference(
    old: LaneArray,
    new: LaneArray,
    positions: PositionArray,
    values: LaneArray,
    shift: int,
    mask: int,
    is_fast: bool,
    stream: BitStream,
) -> tuple[int, int]:
    """Returns the stream's length, and how many lanes differ."""
    base = _base_for(old, shift, mask, is_fast)
    scale = (shift, mask, base)
    if base == FLAT_BASE:
        count = find_lanes(old, new, positions, values)
        starts, rows = flat_rows(old, positions[:count], values[:count], scale)
    else:
        count, notes = compare_and_rank(old, new, positions, values, scale)
        starts, rows = group_by_level(notes, values[:count], scale)
    return _write(base, starts, rows, stream), count


@kernel
def encode_lanes(
    old: LaneArray, positions: PositionArray, values: LaneArray, shift: int, mask: int, is_fast: bool, stream: BitStream
) -> int:
    """Returns the stream's length."""
    base = _base_for(old, shift, mask, is_fast)
    scale = (shift, mask, base)
    if base == FLAT_BASE:
        starts, rows = flat_rows(old, positions, values, scale)
    else:
        starts, rows = group_by_level(rank_changes(old, positions, scale), values, scale)
    return _write(base, starts, rows, stream)


@helper
def _base_for(old: LaneArray, shift: int, mask: int, is_fast: bool) -> int:
    return FLAT_BASE if is_fast or not mask else choose_base(old, shift, mask)


@kernel
def _write(base: int, starts: LevelStarts, rows: RankRows, stream: BitStream) -> int:
    """Writes the payload into `stream`, and returns its length in bytes."""
    spare = np.empty((2, rows.shape[1]), np.uint32)
    stream[0] = 0
    place = put_bits(stream, 0, base, 8)
    for level in range(LEVELS):
        place = put_count(stream, place, starts[level + 1] - starts[level])
    for level in range(LEVELS):
        first = starts[level]
        stop = starts[level + 1]
        if stop > first:
            for row in range(DOWN):
                place = put_list(stream, place, rows[row][first:stop], spare)
    place = put_flags(stream, place, rows[DOWN])
    return (place + 7) // 8


@kernel
def _read(stream: BitStream, lanes: int) -> tuple[int, LevelStarts, RankRows]:
    """Returns the base, or -1 for a bad stream, and the starts and rows. Only kernels may call it."""
    starts = np.zeros(LEVELS + 1, np.int64)
    end = 8 * (len(stream) - rice.PADDING)
    base, place = get_bits(stream, 0, end, 8)
    most = min(lanes, end)  # each change takes at least a bit, so a short frame cannot ask for much memory
    for level in range(LEVELS):
        count, place = get_count(stream, place, end, most - starts[level])
        starts[level + 1] = starts[level] + count
    rows = np.empty((ROWS, starts[LEVELS]), np.uint32)
    spare = np.empty((2, starts[LEVELS]), np.uint32)
    for level in range(LEVELS):
        first = starts[level]
        stop = starts[level + 1]
        if stop > first:
            for row in range(DOWN):
                place = get_list(stream, place, end, rows[row][first:stop], spare)
    place = get_flags(stream, place, end, rows[DOWN])
    ends_in_last_byte = end - 8 < place <= end
    return (base if ends_in_last_byte else -1), starts, rows
