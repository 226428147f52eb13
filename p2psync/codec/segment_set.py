"""A set of one table's segments, small enough to send and quick to test."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from p2psync.codec.dtypes import Array


@dataclass(frozen=True)
class SegmentSet:
    """Has segment `i` if bit `i` of the bitmap is set. Bits count from the lowest bit of each byte."""

    bitmap: bytes = b""

    @classmethod
    def of(cls, mask: Array) -> "SegmentSet":
        """`mask` has a bool for each segment."""
        return cls(np.packbits(mask, bitorder="little").tobytes())

    @classmethod
    def of_bits(cls, bits: int) -> "SegmentSet":
        return cls(bits.to_bytes((bits.bit_length() + 7) // 8, "little"))

    @cached_property
    def bits(self) -> int:
        return int.from_bytes(self.bitmap, "little")

    def mask(self, segments: int) -> Array:
        """Returns a bool for each of a table's segments."""
        bitmap = np.frombuffer(self.bitmap.ljust((segments + 7) // 8, b"\0"), np.uint8)
        return np.unpackbits(bitmap, count=segments, bitorder="little").view(np.bool_)

    def meets(self, first: int, last: int) -> bool:
        """Whether it has any segment from `first` to `last`, both included."""
        nearby = int.from_bytes(self.bitmap[first // 8 : last // 8 + 1], "little") >> first % 8
        return bool(nearby) and (nearby & -nearby).bit_length() <= last - first + 1
