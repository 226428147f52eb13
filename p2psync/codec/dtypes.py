"""The safetensors dtypes, how the codec reads the bytes of each, and the names of its kinds of array."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from p2psync.errors import UsageError

Array: TypeAlias = npt.NDArray[Any]

# These say what a one-dimensional array holds. They are for the reader: to a type checker, all are the same.
ByteArray: TypeAlias = Array  # uint8: raw bytes, usually one segment's
LaneArray: TypeAlias = Array  # uint8, uint16 or uint32, by the `Layout`: a segment's lanes, or some new values for them
PositionArray: TypeAlias = Array  # uint32: indices of lanes within one segment


class Layout(NamedTuple):
    """How a dtype's bytes are read as lanes, which are little-endian unsigned integers of `width` bytes.

    A float's exponent is `lane >> exponent_shift & exponent_mask`. Other dtypes have a mask of 0.
    """

    width: int
    exponent_shift: int = 0
    exponent_mask: int = 0

    def lanes(self, data: ByteArray) -> LaneArray:
        """A view of the bytes as lanes, writable if they are."""
        return data.view(LANE_TYPES[self.width])

    def read(self, data: ByteArray) -> LaneArray:
        """A read-only view of the bytes as lanes, as a kernel's inputs must be: see `frozen`."""
        lanes = data.view(LANE_TYPES[self.width])
        lanes.setflags(write=False)
        return lanes


LANE_TYPES: dict[int, np.dtype[Any]] = {1: np.dtype(np.uint8), 2: np.dtype(np.uint16), 4: np.dtype(np.uint32)}

# Wide integers are read as bytes too: in quantised models they are containers for narrower values.
BYTES = Layout(1)

BITS = {
    "F4": 4,
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], 6),
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
}

_FLOAT_LAYOUTS = {
    "BF16": Layout(2, 7, 0xFF),
    "F16": Layout(2, 10, 0x1F),
    **dict.fromkeys(["F32", "C64"], Layout(4, 23, 0xFF)),
    **dict.fromkeys(["F8_E4M3", "F8_E4M3FNUZ"], Layout(1, 3, 0x0F)),
    **dict.fromkeys(["F8_E5M2", "F8_E5M2FNUZ"], Layout(1, 2, 0x1F)),
}

# The floats that may be cast, with torch's names. Narrower ones were quantised on purpose.
CASTABLE = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def float_dtype(given: object) -> str:
    """The safetensors name of a torch dtype, or of its name."""
    name = str(given).removeprefix("torch.")
    for dtype, long_name in CASTABLE.items():
        if long_name == _SHORT_NAMES.get(name, name):
            return dtype
    raise UsageError(f"dtype must be one of {', '.join(CASTABLE.values())}, not {given!r}")


def layout_of(dtype: str) -> Layout:
    return _FLOAT_LAYOUTS.get(dtype, BYTES)


def as_bytes(buffer: bytes | bytearray | memoryview) -> ByteArray:
    return np.frombuffer(buffer, np.uint8)


def frozen(array: Array) -> Array:
    """A read-only view. numba compiles a kernel for each mix of read-only arguments, so all inputs are frozen."""
    view = array.view()
    view.setflags(write=False)
    return view
