"""The sparse codec: a segment's changes, coded with the old exponents as context."""

import numpy as np

from p2psync.codec import rice
from p2psync.codec.changes import Change, find_lanes, room_to_find
from p2psync.codec.dtypes import Array, Layout, as_bytes
from p2psync.codec.jit import kernel
from p2psync.codec.ranks import DOWN, FLAT_BASE, ROWS, choose_base, from_ranks, to_ranks
from p2psync.codec.rice import get_bits, get_count, get_flags, get_list, put_bits, put_count, put_flags, put_list
from p2psync.codec.scratch import scratch
from p2psync.codec.simd import LEVELS
from p2psync.errors import FormatError, MismatchError

_MAX_BYTES_PER_CHANGE = 3 * rice.MAX_BITS_PER_NUMBER // 8 + 2
_MAX_HEADER_BYTES = 1024
_SIGN_SAMPLE = 512
_DAMAGED = "a sparse frame is damaged"


def encode(old: Array, positions: Array, values: Array, layout: Layout, is_fast: bool = False) -> bytes:
    """`positions` ascend, and each value differs from the lane that it replaces. `is_fast` uses no context."""
    lanes = layout.read(old)
    stream = _encode(
        lanes,
        np.require(positions, requirements="W"),
        np.require(values, requirements="W"),
        layout.exponent_shift,
        layout.exponent_mask,
        is_fast,
    )
    return stream.tobytes()


def encode_difference(old: Array, new: Array, layout: Layout, is_fast: bool = False) -> tuple[bytes, int]:
    """The payload, and how many lanes differ. One call, because each return from a kernel must win back the GIL."""
    stream, count = _encode_difference(layout.read(old), layout.read(new), room_to_find(), *layout[1:], is_fast)
    return stream.tobytes(), count


def is_hopeless(old: Array, new: Array, layout: Layout) -> bool:
    """Whether a sample shows unrelated weights: training flips few signs. Coding those sparsely is slow, and larger."""
    step = len(old) // layout.width // _SIGN_SAMPLE | 1
    flips = (layout.lanes(old)[::step] ^ layout.lanes(new)[::step]) >> (8 * layout.width - 1)
    return len(flips) >= _SIGN_SAMPLE // 2 and 3 * int(np.count_nonzero(flips)) > len(flips)


def decode(old: Array, payload: bytes | memoryview, layout: Layout) -> tuple[Change, Array]:
    """The change, and the new segment, which is good until this thread's next call."""
    new, lanes = scratch("applied", len(old)), layout.read(old)
    is_readable, fits, positions, values = _decode(_padded(payload), lanes, *layout[1:], layout.lanes(new))
    if not is_readable:
        raise FormatError(_DAMAGED)
    if not fits:
        raise MismatchError("a sparse frame names weights that the segment does not have")
    return Change(positions, values), new


def count_changes(payload: bytes | memoryview, lanes: int) -> int:
    base, starts, _ = _read(_padded(payload), lanes)
    if base < 0:
        raise FormatError(_DAMAGED)
    return int(starts[-1])


def _padded(payload: bytes | memoryview) -> Array:
    return as_bytes(b"".join((payload, bytes(rice.PADDING))))


@kernel
def _decode(stream: Array, old: Array, shift: int, mask: int, new: Array) -> tuple[bool, bool, Array, Array]:
    base, starts, rows = _read(stream, len(old))
    positions, values = np.empty(starts[LEVELS], np.uint32), np.empty(starts[LEVELS], old.dtype)
    fits = base >= 0 and from_ranks(old, (shift, mask, base), starts, rows, positions, values, new)
    return base >= 0, fits, positions, values


@kernel
def _encode_difference(old: Array, new: Array, found: Array, shift: int, mask: int, is_fast: bool) -> tuple[Array, int]:
    positions, values = find_lanes(old, new, found)
    return _encode(old, positions, values, shift, mask, is_fast), len(positions)


@kernel
def _encode(old: Array, positions: Array, values: Array, shift: int, mask: int, is_fast: bool) -> Array:
    base = FLAT_BASE if is_fast or not mask else choose_base(old, shift, mask)
    starts, rows = np.empty(LEVELS + 1, np.int64), np.empty((ROWS, len(positions)), np.uint32)
    to_ranks(old, positions, values, (shift, mask, base), starts, rows)
    return _write(base, starts, rows)


@kernel
def _write(base: int, starts: Array, rows: Array) -> Array:
    stream = np.empty(_MAX_HEADER_BYTES + _MAX_BYTES_PER_CHANGE * rows.shape[1], np.uint8)
    spare = np.empty((2, rows.shape[1]), np.uint32)
    stream[0] = 0
    place = put_bits(stream, 0, base, 8)
    for level in range(LEVELS):
        place = put_count(stream, place, starts[level + 1] - starts[level])
    for level in range(LEVELS):
        first, stop = starts[level], starts[level + 1]
        if stop > first:
            for row in range(DOWN):
                place = put_list(stream, place, rows[row][first:stop], spare)
    place = put_flags(stream, place, rows[DOWN])
    return stream[: (place + 7) // 8]


@kernel
def _read(stream: Array, lanes: int) -> tuple[int, Array, Array]:
    """Returns the base, or -1 for a bad stream, and the starts and rows."""
    starts = np.zeros(LEVELS + 1, np.int64)
    end = 8 * (len(stream) - rice.PADDING)
    base, place = get_bits(stream, 0, end, 8)
    most = min(lanes, end)  # each change takes at least a bit, so a short frame cannot ask for much memory
    for level in range(LEVELS):
        count, place = get_count(stream, place, end, most - starts[level])
        starts[level + 1] = starts[level] + count
    rows, spare = np.empty((ROWS, starts[LEVELS]), np.uint32), np.empty((2, starts[LEVELS]), np.uint32)
    for level in range(LEVELS):
        first, stop = starts[level], starts[level + 1]
        if stop > first:
            for row in range(DOWN):
                place = get_list(stream, place, end, rows[row][first:stop], spare)
    place = get_flags(stream, place, end, rows[DOWN])
    return (base if end - 8 < place <= end else -1), starts, rows
