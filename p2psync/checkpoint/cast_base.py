"""A base model's values in the dtype that the swarm has them in, as a trainer that casts would have sent them."""

import numpy as np

from p2psync.codec.dtypes import BITS, CASTABLE, Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Segment, Source, read_counterpart

_NUMPY_TYPES = {"F16": np.float16, "F32": np.float32, "F64": np.float64}


def read_cast_counterpart(source: Source, segment: Segment) -> Array | None:
    """Like `read_counterpart`, but a float tensor of another width is cast. Only a hash can say if that is right."""
    wanted = segment.entry
    own = source.table.tensor(segment.entry.name)
    if (
        own is None
        or own.dtype == wanted.dtype
        or own.shape != wanted.shape
        or {own.dtype, wanted.dtype} - set(CASTABLE)
    ):
        return read_counterpart(source, segment)
    start = segment.start * BITS[own.dtype] // BITS[wanted.dtype]
    size = segment.size * BITS[own.dtype] // BITS[wanted.dtype]
    covering = source.table.spans[own][start // SEGMENT_BYTES : -(-(start + size) // SEGMENT_BYTES)]
    content = np.concatenate([source.read(index).copy() for index in covering])[start % SEGMENT_BYTES :][:size]
    with np.errstate(all="ignore"):
        return _from_floats(_as_floats(content, own.dtype), wanted.dtype).view(np.uint8)


def _as_floats(content: Array, dtype: str) -> Array:
    if dtype == "BF16":
        return (content.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return content.view(_NUMPY_TYPES[dtype]).astype(np.float32, copy=False)  # torch narrows doubles in two steps too


def _from_floats(floats: Array, dtype: str) -> Array:
    if dtype != "BF16":
        return floats.astype(_NUMPY_TYPES[dtype])
    bits = floats.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # to the nearest, and ties to even
