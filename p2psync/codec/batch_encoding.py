"""Making the frames for a batch of segments.

One kernel call compares and codes them all without the GIL. Python then only hashes each segment and puts a header on
its payload, unless the segment may be better off in a dense frame.
"""

from typing import NamedTuple

import numpy as np

from p2psync.codec import dense, sparse
from p2psync.codec.changes import scratch_for_lanes
from p2psync.codec.checksum import WORD_KEYS, sum_bytes
from p2psync.codec.dtypes import Array, ByteArray, LaneArray, PositionArray
from p2psync.codec.frames import HEADER, Codec, smaller_frame
from p2psync.codec.jit import brief_kernel, helper, kernel, kernel_part, unsigned, wide
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.manifest import hash_spans
from p2psync.codec.rice import BitStream
from p2psync.codec.rows import (
    ADDRESS,
    COUNT,
    EXPONENT_MASK,
    EXPONENT_SHIFT,
    LANE_WIDTH,
    MEMORY,
    NOWHERE,
    POSITIONS,
    SIZE,
    START,
    VALUES,
    WIDTH,
    ChangeRows,
    SegmentRows,
    lane_types_in,
    layout_in,
    read_only,
)
from p2psync.codec.scratch import scratch
from p2psync.codec.simd import array_at, copy_lanes
from p2psync.errors import FormatError

# The columns of the kernel's results: what to do with a segment, the addresses between which its new bytes and its
# sparse payload lie, and how many lanes changed.
_VERDICT, _NEW, _NEW_END, _PAYLOAD, _PAYLOAD_END, _LANES = range(6)
_SPARSE, _UNCHANGED, _TRY_DENSE, _DENSE, _MISFIT = range(5)

_CACHE_LINE = 64
_DENSE_OVERHEAD = 512  # with a sixteenth of the segment, more than a dense payload ever adds to it
_SPARSE_CODEC = int(Codec.SPARSE)


class EncodeOptions(NamedTuple):
    """How to code a batch."""

    is_fast: bool = False  # selects the fast codec
    skips_unrelated: bool = False  # goes straight to a dense frame where a sample shows unrelated weights
    takes_checksums: bool = False


class EncodedBatch(NamedTuple):
    """What a batch of segments becomes. Each field has an element for each segment."""

    frames: list[bytes]  # encoded; empty for a segment that has not changed
    digests: list[bytes]  # of the new bytes
    lanes_changed: Array  # int64; all of them where there was no old segment
    addresses: Array  # int64, of the new bytes, which are valid until this thread's next batch
    old_checksums: Array  # uint64, if they were asked for; 0 where there was no old segment
    new_checksums: Array


def encode_batch(indices: Array, old: SegmentRows, changes: ChangeRows, options: EncodeOptions) -> EncodedBatch:
    """Codes a change to each old segment. `indices` are the segments' in the new table.

    A change may be all the new bytes, which are then compared with the old ones. Nothing is written to either.
    """
    results = np.empty((len(old), 6), np.int64)
    sums = np.zeros((2, len(old)), np.uint64)
    space = scratch("batch", _space_needed(old))
    stream = sparse.scratch_for_stream(SEGMENT_BYTES)
    for lane_type in lane_types_in(old):
        positions, values = scratch_for_lanes(lane_type)
        _encode_rows(old, changes, *options, WORD_KEYS, positions, values, stream, space, results, sums)
    outcomes = results.tolist()
    if any(outcome[_VERDICT] == _MISFIT for outcome in outcomes):
        raise FormatError("a change lies outside its segment")
    digests = hash_spans(results[:, _NEW : _NEW_END + 1])
    frames: list[bytes] = []
    for index, digest, outcome in zip(indices.tolist(), digests, outcomes, strict=True):
        verdict, new, new_end, payload, payload_end, _ = outcome
        if verdict == _SPARSE:
            frame = HEADER.pack(index, _SPARSE_CODEC, payload_end - payload, digest) + MEMORY[payload:payload_end]
        elif verdict == _UNCHANGED:
            frame = b""
        else:
            rival = bytes(MEMORY[payload:payload_end]) if verdict == _TRY_DENSE else None
            content = np.frombuffer(MEMORY[new:new_end], np.uint8)
            frame = smaller_frame(index, layout_in(old[len(frames)]), content, digest, rival).encode()
        frames.append(frame)
    return EncodedBatch(frames, digests, results[:, _LANES], results[:, _NEW], sums[0], sums[1])


@helper
def _longest_useful_payload(size: int) -> int:
    return size + size // 16 + _DENSE_OVERHEAD


@helper
def _space_for(size: int) -> int:
    """The scratch bytes for one segment: its new bytes, and then its payload."""
    return (size + _longest_useful_payload(size) + _CACHE_LINE) // _CACHE_LINE * _CACHE_LINE


@brief_kernel
def _space_needed(segments: SegmentRows) -> int:
    total = 0
    for row in range(len(segments)):
        total += _space_for(segments[row, SIZE])
    return total


@kernel
def _encode_rows(
    segments: SegmentRows,
    changes: ChangeRows,
    is_fast: bool,
    skips_unrelated: bool,
    takes_checksums: bool,
    keys: Array,
    positions: PositionArray,
    values: LaneArray,
    stream: BitStream,
    space: ByteArray,
    results: Array,
    sums: Array,
) -> None:
    """Fills `results`, and the old and new rows of `sums`, for the segments whose lanes have the type of `values`."""
    own_space = wide(space.ctypes.data)
    for row in range(len(segments)):
        segment = segments[row]
        size = segment[SIZE]
        if segment[LANE_WIDTH] == values.itemsize:
            result = results[row]
            if takes_checksums and segment[ADDRESS] != NOWHERE:
                sums[0, row] = sum_bytes(read_only(array_at(segment[ADDRESS], size, np.uint8)), segment[START], keys)
            _encode_row(segment, changes[row], is_fast, skips_unrelated, positions, values, stream, own_space, result)
            if takes_checksums and result[_VERDICT] != _MISFIT:
                sums[1, row] = sum_bytes(read_only(array_at(result[_NEW], size, np.uint8)), segment[START], keys)
        own_space += _space_for(size)


@kernel_part
def _encode_row(
    segment: Array,
    change: Array,
    is_fast: bool,
    skips_unrelated: bool,
    positions: PositionArray,
    values: LaneArray,
    stream: BitStream,
    own_space: int,
    result: Array,
) -> None:
    size = segment[SIZE]
    lanes = size // values.itemsize
    is_whole = change[WIDTH] == 0
    has_old = segment[ADDRESS] != NOWHERE
    result[_NEW] = change[VALUES] if is_whole else own_space
    result[_NEW_END] = result[_NEW] + size
    result[_VERDICT] = _MISFIT
    old = read_only(array_at(segment[ADDRESS], lanes, values.dtype))
    new = read_only(array_at(result[_NEW], lanes, values.dtype))
    shift = segment[EXPONENT_SHIFT]
    mask = segment[EXPONENT_MASK]
    if not is_whole:
        if not has_old or change[WIDTH] != values.itemsize:
            return
        count = _apply_change(old, change, array_at(own_space, lanes, values.dtype), positions, values)
        if count < 0:
            return
        length = sparse.encode_lanes(old, positions[:count], values[:count], shift, mask, is_fast, stream)
    elif change[COUNT] != size:
        return
    elif not has_old or (skips_unrelated and sparse.are_unrelated(old, new)):
        result[_VERDICT] = _DENSE
        result[_LANES] = _count_differing(old, new) if has_old else lanes
        return
    else:
        length, count = sparse.encode_lane_difference(old, new, positions, values, shift, mask, is_fast, stream)
    result[_LANES] = count
    if count == 0:
        result[_VERDICT] = _UNCHANGED
    elif length > _longest_useful_payload(size):
        result[_VERDICT] = _DENSE
    else:
        result[_VERDICT] = _TRY_DENSE if dense.may_beat(length, new) else _SPARSE
        result[_PAYLOAD] = own_space + size
        result[_PAYLOAD_END] = own_space + size + length
        copy_lanes(array_at(own_space + size, length, np.uint8), stream, 0, length)


@helper
def _apply_change(old: LaneArray, change: Array, new: LaneArray, positions: PositionArray, values: LaneArray) -> int:
    """Fills `new`, and copies the lanes that really change to `positions` and `values`.

    Returns their number, or -1 unless the change's positions ascend within the segment.
    """
    given_positions = array_at(change[POSITIONS], change[COUNT], np.uint32)
    given_values = array_at(change[VALUES], change[COUNT], values.dtype)
    copy_lanes(new, old, 0, len(old))
    count = 0
    last = -1
    for index in range(len(given_positions)):
        position = wide(given_positions[index])
        if position <= last or position >= len(old):
            return -1
        last = position
        value = given_values[index]
        positions[unsigned(count)] = position
        values[unsigned(count)] = value
        count += new[unsigned(position)] != value
        new[unsigned(position)] = value
    return count


@helper
def _count_differing(old: LaneArray, new: LaneArray) -> int:
    count = 0
    for index in range(len(old)):
        count += old[index] != new[index]
    return count
