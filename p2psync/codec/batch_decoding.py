"""Opening the frames for a batch of segments.

One kernel call decodes all the sparse frames without the GIL. Python then decompresses any dense ones, and checks each
segment's hash.
"""

from typing import NamedTuple

import numpy as np

from p2psync.codec import dense, rice, sparse
from p2psync.codec.change_batch import OFFSET, SEGMENT, ChangeBatch, Slots
from p2psync.codec.changes import POSITION_BYTES, scratch_for_lanes
from p2psync.codec.checksum import WORD_KEYS, checksum, sum_bytes
from p2psync.codec.dtypes import Array, ByteArray, LaneArray, PositionArray, as_bytes
from p2psync.codec.frame_index import CODEC, DIGEST_AT, HEADER_BYTES, NO_FRAME, PAYLOAD_LENGTH, FrameRows
from p2psync.codec.frames import Codec
from p2psync.codec.jit import brief_kernel, helper, kernel, kernel_part, wide
from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.codec.manifest import DIGEST_BYTES, hash_spans
from p2psync.codec.rice import BitStream
from p2psync.codec.rows import (
    ADDRESS,
    COUNT,
    EXPONENT_MASK,
    EXPONENT_SHIFT,
    LANE_WIDTH,
    MEMORY,
    NOWHERE,
    SIZE,
    START,
    WIDTH,
    SegmentRows,
    lane_types_in,
    read_only,
)
from p2psync.codec.scratch import scratch
from p2psync.codec.simd import array_at, copy_lanes
from p2psync.errors import FormatError, MismatchError

# The columns of the kernel's results: what became of a segment, the addresses between which its new bytes lie, and
# where in the frames' bytes its header is.
_VERDICT, _NEW, _NEW_END, _HEADER = range(4)
_DECODED, _UNCHANGED, _DENSE, _DAMAGED, _NO_OLD, _OTHER_OLD = range(6)

_CACHE_LINE = 64
_DENSE_CODEC = int(Codec.DENSE)


class SegmentMismatchError(MismatchError):
    """A frame does not lead from the old segment to its hash. `segment` is its index in the table."""

    def __init__(self, message: str, segment: int = -1) -> None:
        super().__init__(message)
        self.segment = segment


class DecodedBatch(NamedTuple):
    """A batch of verified segments. `changes.data` and the new bytes are valid until this thread's next batch."""

    changes: ChangeBatch
    digests: list[bytes]  # this and the rest have an element for each segment
    addresses: Array  # int64, of the new bytes
    checksums: Array  # uint64, of the new bytes, if they were asked for


def decode_batch(
    data: bytes, data_offset: int, frames: FrameRows, old: SegmentRows, takes_checksums: bool = False
) -> DecodedBatch:
    """Decodes a frame for each old segment, and checks its hash. A segment with `NO_FRAME` is only hashed.

    `data` holds the frames, and is the patch's bytes from `data_offset` on. The old segments are left as they are.
    """
    results = np.empty((len(old), 4), np.int64)
    slots = np.empty((len(old), 4), np.int64)
    sums = np.zeros(len(old), np.uint64)
    size = _space_needed(old)
    space = scratch("batch", size)
    changes = scratch("batch changes", size)
    stream = scratch("padded", MAX_PAYLOAD_BYTES + rice.PADDING)
    inputs = as_bytes(data), data_offset, frames, old, takes_checksums, WORD_KEYS
    used = 0
    for lane_type in lane_types_in(old):
        positions, values = scratch_for_lanes(lane_type)
        used = _decode_rows(*inputs, positions, values, stream, space, changes, used, slots, results, sums)
    outcomes = results.tolist()
    has_unchanged = False
    for row, (verdict, new, new_end, header) in enumerate(outcomes):
        if verdict == _UNCHANGED:
            has_unchanged = True
        elif verdict == _DENSE:
            payload = memoryview(data)[header + HEADER_BYTES :][: frames[row, PAYLOAD_LENGTH]]
            content = dense.decode(payload, new_end - new)
            np.frombuffer(MEMORY[new:new_end], np.uint8)[:] = content
            sums[row] = checksum(content, old[row, START]) if takes_checksums else 0
        elif verdict != _DECODED:
            raise _error_for(verdict, int(frames[row, SEGMENT]))
    digests = hash_spans(results[:, _NEW : _NEW_END + 1])
    for row, (verdict, _, _, header) in enumerate(outcomes):
        if verdict != _UNCHANGED and digests[row] != data[header + DIGEST_AT : header + DIGEST_AT + DIGEST_BYTES]:
            raise SegmentMismatchError("a segment does not match its hash", int(frames[row, SEGMENT]))
    if has_unchanged:
        slots = slots[results[:, _VERDICT] != _UNCHANGED]
    return DecodedBatch(ChangeBatch(slots, changes[:used]), digests, results[:, _NEW], sums)


def _error_for(verdict: int, segment: int) -> Exception:
    if verdict == _DAMAGED:
        return FormatError(sparse.DAMAGED)
    if verdict == _NO_OLD:
        return SegmentMismatchError("a sparse frame has no old segment to start from", segment)
    return SegmentMismatchError(sparse.NAMES_OTHER_WEIGHTS, segment)


@helper
def _padded(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


@brief_kernel
def _space_needed(segments: SegmentRows) -> int:
    total = 0
    for row in range(len(segments)):
        total += _padded(segments[row, SIZE], _CACHE_LINE)
    return total


@kernel
def _decode_rows(
    data: ByteArray,
    data_offset: int,
    frames: FrameRows,
    segments: SegmentRows,
    takes_checksums: bool,
    keys: Array,
    positions: PositionArray,
    values: LaneArray,
    stream: BitStream,
    space: ByteArray,
    changes: ByteArray,
    used: int,
    slots: Slots,
    results: Array,
    sums: Array,
) -> int:
    """Fills `slots`, `results` and `sums` for the segments whose lanes have the type of `values`.

    It adds their changes to the `used` bytes of `changes`, and returns how many are used then. For a dense frame it
    only sets the space aside.
    """
    next_space = wide(space.ctypes.data)
    for row in range(len(segments)):
        segment = segments[row]
        frame = frames[row]
        size = segment[SIZE]
        own_space = next_space
        next_space += _padded(size, _CACHE_LINE)
        if segment[LANE_WIDTH] != values.itemsize:
            continue
        result = results[row]
        result[_HEADER] = frame[OFFSET] - data_offset
        change_address = wide(changes.ctypes.data) + used
        slot = slots[row]
        slot[SEGMENT] = frame[SEGMENT]
        slot[OFFSET] = used
        slot[COUNT] = size
        slot[WIDTH] = 0
        if frame[CODEC] == _DENSE_CODEC:
            result[_VERDICT] = _DENSE
            result[_NEW] = change_address
            used += _padded(size, POSITION_BYTES)
        elif segment[ADDRESS] == NOWHERE:
            result[_VERDICT] = _NO_OLD
        elif frame[CODEC] == NO_FRAME:
            result[_VERDICT] = _UNCHANGED
            result[_NEW] = segment[ADDRESS]
        else:
            result[_NEW] = own_space
            new = array_at(own_space, size // values.itemsize, values.dtype)
            payload = data[result[_HEADER] + HEADER_BYTES :][: frame[PAYLOAD_LENGTH]]
            verdict, count = _decode_sparse(payload, segment, positions, values, stream, new)
            result[_VERDICT] = verdict
            if verdict == _DECODED:
                used += _store_change(positions[:count], values[:count], new, change_address, slot)
        result[_NEW_END] = result[_NEW] + size
        if takes_checksums and result[_VERDICT] <= _UNCHANGED:
            sums[row] = sum_bytes(read_only(array_at(result[_NEW], size, np.uint8)), segment[START], keys)
    return used


@kernel_part
def _decode_sparse(
    payload: ByteArray, segment: Array, positions: PositionArray, values: LaneArray, stream: BitStream, new: LaneArray
) -> tuple[int, int]:
    """Fills `positions`, `values` and `new`. Returns a verdict, and the number of changes."""
    padded = stream[: len(payload) + rice.PADDING]
    copy_lanes(padded, payload, 0, len(payload))
    padded[len(payload) :] = 0
    old = read_only(array_at(segment[ADDRESS], len(new), values.dtype))
    shift = segment[EXPONENT_SHIFT]
    mask = segment[EXPONENT_MASK]
    is_readable, fits, count = sparse.decode_lanes(read_only(padded), old, shift, mask, positions, values, new)
    if not is_readable:
        return _DAMAGED, 0
    return (_DECODED if fits else _OTHER_OLD), count


@helper
def _store_change(positions: PositionArray, values: LaneArray, new: LaneArray, address: int, slot: Array) -> int:
    """Writes the change at `address`, or all of `new` if that is no larger, and returns the bytes that it takes."""
    count = len(values)
    size: int = count * (POSITION_BYTES + values.itemsize)
    if size >= new.nbytes:
        copy_lanes(array_at(address, len(new), values.dtype), new, 0, len(new))
        return _padded(new.nbytes, POSITION_BYTES)
    copy_lanes(array_at(address, count, np.uint32), positions, 0, count)
    copy_lanes(array_at(address + POSITION_BYTES * count, count, values.dtype), values, 0, count)
    slot[COUNT] = count
    slot[WIDTH] = values.itemsize
    return _padded(size, POSITION_BYTES)
