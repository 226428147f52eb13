"""Joining the changes of many segments into one array of indices and one of values, as torch's scatter takes them."""

import numpy as np

from p2psync.codec.dtypes import LANE_TYPES, Array, ByteArray
from p2psync.codec.jit import kernel
from p2psync.codec.rows import COUNT, POSITIONS, VALUES, WIDTH, ChangeRows
from p2psync.codec.simd import array_at, copy_lanes
from p2psync.errors import FormatError
from p2psync.tensors.writing.extents import BLOCK_BYTES

_OUTSIDE = "a change lies outside its segment"


def check_shapes(changes: ChangeRows, sizes: Array) -> None:
    """Raises unless each change is sparse with a known width, or else has none or all of its segment's bytes."""
    counts = changes[:, COUNT]
    widths = changes[:, WIDTH]
    is_sound = np.where(widths == 0, (counts == 0) | (counts == sizes), np.isin(widths, list(LANE_TYPES)))
    if not is_sound.all():
        raise FormatError(_OUTSIDE)


def gather(changes: ChangeRows, starts: Array, sizes: Array, indices: Array, values: ByteArray) -> None:
    """Fills `indices`, which is int32 or int64, and `values`, without the GIL. The changes must all have one width.

    Each change is to the `sizes` bytes at `starts` of the memory that is indexed. A sparse change gives an index for
    each lane. A dense one gives an index for each block of `BLOCK_BYTES`, and its last block is padded with zeros.
    """
    if not _gather(changes, starts, sizes, indices, values):
        raise FormatError(_OUTSIDE)  # on a GPU, a bad index would spoil the whole process


@kernel
def _gather(changes: ChangeRows, starts: Array, sizes: Array, indices: Array, values: ByteArray) -> bool:
    filled = 0
    for row in range(len(changes)):
        count = changes[row, COUNT]
        width = changes[row, WIDTH]
        if width:
            positions = array_at(changes[row, POSITIONS], count, np.uint32)
            own_indices = indices[filled : filled + count]
            first_lane = starts[row] // width
            highest = np.uint32(0)
            for at in range(count):
                own_indices[at] = first_lane + positions[at]
                highest = max(highest, positions[at])
            if count and highest >= sizes[row] // width:
                return False
            size = count * width
            copy_lanes(values[filled * width :], array_at(changes[row, VALUES], size, np.uint8), 0, size)
            filled += count
        else:
            blocks = -(-count // BLOCK_BYTES)
            for at in range(blocks):
                indices[filled + at] = starts[row] // BLOCK_BYTES + at
            own_values = values[filled * BLOCK_BYTES : (filled + blocks) * BLOCK_BYTES]
            copy_lanes(own_values, array_at(changes[row, VALUES], count, np.uint8), 0, count)
            own_values[count:] = 0
            filled += blocks
    return True
