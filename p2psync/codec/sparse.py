"""The sparse codec: a segment's changes, coded with the old exponents as context."""

import numpy as np

from p2psync.codec import rice
from p2psync.codec.changes import Change
from p2psync.codec.dtypes import Array, Layout, as_bytes, frozen
from p2psync.codec.jit import kernel
from p2psync.codec.ranks import DOWN, FLAT_BASE, ROWS, choose_base, from_ranks, to_ranks
from p2psync.codec.rice import get_bits, get_count, get_flags, get_list, put_bits, put_count, put_flags, put_list
from p2psync.codec.simd import LEVELS
from p2psync.errors import FormatError, MismatchError

_MAX_BYTES_PER_CHANGE = 3 * rice.MAX_BITS_PER_NUMBER // 8 + 2
_MAX_HEADER_BYTES = 1024


def encode(old: Array, positions: Array, values: Array, layout: Layout, is_fast: bool = False) -> bytes:
    """`positions` ascend, and each value differs from the lane that it replaces. `is_fast` uses no context."""
    lanes = frozen(layout.lanes(old))
    stream = _encode(lanes, frozen(positions), frozen(values), layout.exponent_shift, layout.exponent_mask, is_fast)
    return stream.tobytes()


def decode(old: Array, payload: bytes | memoryview, layout: Layout) -> Change:
    lanes = frozen(layout.lanes(old))
    base, starts, rows = _parse(payload, len(lanes))
    positions, values = np.empty(starts[-1], np.uint32), np.empty(starts[-1], lanes.dtype)
    if not from_ranks(lanes, (layout.exponent_shift, layout.exponent_mask, base), starts, rows, positions, values):
        raise MismatchError("a sparse frame names weights that the segment does not have")
    return Change(positions, values)


def count_changes(payload: bytes | memoryview, lanes: int) -> int:
    return int(_parse(payload, lanes)[1][-1])


def _parse(payload: bytes | memoryview, lanes: int) -> tuple[int, Array, Array]:
    starts = np.zeros(LEVELS + 1, np.int64)
    base, rows = _read(as_bytes(b"".join((payload, bytes(rice.PADDING)))), lanes, starts)
    if base < 0:
        raise FormatError("a sparse frame is damaged")
    return base, starts, rows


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
def _read(stream: Array, lanes: int, starts: Array) -> tuple[int, Array]:
    """Returns the base, or -1 for a bad stream, and the rows."""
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
    return (base if end - 8 < place <= end else -1), rows
