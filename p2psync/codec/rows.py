"""Segments and changes as rows of addresses, which is how one kernel call takes many of them.

Python takes longer to get to a small segment than a kernel takes to work on it, and holds the GIL meanwhile. Whoever
makes a row must keep the memory that it names alive until the call returns.
"""

import ctypes
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numba.core.imputils import impl_ret_borrowed

from p2psync.codec.dtypes import LANE_TYPES, Array, ByteArray, Layout
from p2psync.codec.jit import intrinsic
from p2psync.codec.limits import SEGMENT_BYTES

# int64, of shape (segments, 6): the address of a segment's bytes, their number, their offset in their tensor, and the
# three fields of their `Layout`. The address is NOWHERE for a segment that the weights lack.
SegmentRows: TypeAlias = Array
ADDRESS, SIZE, START, LANE_WIDTH, EXPONENT_SHIFT, EXPONENT_MASK = range(6)
NOWHERE = 0

# int64, of shape (segments, 4): the addresses of a change's positions and values, their number, and a lane's bytes.
# With a WIDTH of 0 there are no positions, and VALUES has COUNT bytes: either the whole segment, or none for no change.
ChangeRows: TypeAlias = Array
POSITIONS, VALUES, COUNT, WIDTH = range(4)

# A batch is hashed after its kernel returns, so it should still be in the processor's last cache then.
BATCH_BYTES = 4 * SEGMENT_BYTES
SEGMENT_OVERHEAD = 2048  # what a segment costs beside its bytes, which bounds the segments of a batch

# All of the process's memory, so that `MEMORY[address : address + size]` is a buffer. Nothing is read until it is used.
MEMORY = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(0)).cast("B")


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def bytes_in(segment: Array) -> ByteArray:
    """Returns a view of the bytes that one of `SegmentRows` names. It does not keep them alive."""
    return np.frombuffer(MEMORY[segment[ADDRESS] : segment[ADDRESS] + segment[SIZE]], np.uint8)


def layout_in(segment: Array) -> Layout:
    return Layout(*segment[LANE_WIDTH:].tolist())


def at_addresses(segments: SegmentRows, addresses: Array) -> SegmentRows:
    """Returns rows for segments of the same sizes and layouts that lie elsewhere."""
    moved = segments.copy()
    moved[:, ADDRESS] = addresses
    return moved


def copies_of(segments: SegmentRows) -> ChangeRows:
    """Returns changes that replace other segments with these."""
    rows = np.zeros((len(segments), 4), np.int64)
    rows[:, VALUES] = segments[:, ADDRESS]
    rows[:, COUNT] = segments[:, SIZE]
    return rows


def cut_into_batches(sizes: Array, batch_bytes: int = BATCH_BYTES) -> list[slice]:
    """Cuts a run of segments into batches, each of fewer bytes than `batch_bytes` and one more segment."""
    if not len(sizes):
        return []
    costs = sizes + SEGMENT_OVERHEAD
    numbers = (np.cumsum(costs) - costs) // batch_bytes
    firsts = np.flatnonzero(np.diff(numbers)) + 1
    return [slice(first, stop) for first, stop in pairwise([0, *firsts.tolist(), len(sizes)])]


def lane_types_in(segments: SegmentRows) -> Iterator[np.dtype[Any]]:
    """Yields each type of lane that these segments have.

    A batch's kernel is called once for each, and passes over the other segments. So only the types in use are compiled.
    """
    return map(LANE_TYPES.__getitem__, set(segments[:, LANE_WIDTH].tolist()))


@intrinsic
def read_only(_: Any, array: Any) -> Any:
    """`dtypes.frozen`, for kernels."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return impl_ret_borrowed(context, builder, signature.return_type, arguments[0])

    return array.copy(readonly=True)(array), emit
