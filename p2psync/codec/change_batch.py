"""The changes to many segments, in one array of bytes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from p2psync.codec.changes import POSITION_BYTES, Change
from p2psync.codec.dtypes import LANE_TYPES, Array, ByteArray
from p2psync.codec.rows import COUNT, POSITIONS, VALUES, WIDTH, ChangeRows, address_of

# int64, of shape (changes, 4): a segment's index, its change's offset among the bytes, and COUNT and WIDTH as in
# `ChangeRows`. At the offset, which is a multiple of 4, are the uint32 positions and then the values.
Slots: TypeAlias = Array
SEGMENT, OFFSET = range(2)


class ChangeBatch(NamedTuple):
    """Changes as they pass between comparing, coding and writing. Only a segment that changed has a slot."""

    slots: Slots
    data: ByteArray

    @classmethod
    def of(cls, changes: Mapping[int, Change]) -> "ChangeBatch":
        """Copies changes, keyed by their segment's index, into a batch."""
        slots = []
        pieces: list[bytes | memoryview] = []
        offset = 0
        for segment, change in changes.items():
            width = 0 if change.positions is None else change.values.itemsize
            slots.append((segment, offset, len(change.values), width))
            padding = bytes(-change.nbytes % POSITION_BYTES)
            pieces += [np.ascontiguousarray(array).data for array in change if array is not None]
            pieces.append(padding)
            offset += change.nbytes + len(padding)
        return cls(np.array(slots, np.int64).reshape(-1, 4), np.frombuffer(b"".join(pieces), np.uint8))

    def rows(self) -> ChangeRows:
        """Returns a row for each slot, which is valid while `data` lives."""
        return rows_at(self.slots, address_of(self.data))

    def items(self) -> Iterator[tuple[int, Change]]:
        """Yields each segment's index and its change, as views of `data`."""
        for segment, offset, count, width in self.slots.tolist():
            yield segment, change_in(self.data[offset:], count, width)

    def copy(self) -> "ChangeBatch":
        return ChangeBatch(self.slots, self.data.copy())


def change_in(data: ByteArray, count: int, width: int) -> Change:
    """Returns the change at the start of `data`, as views of it."""
    if not width:
        return Change(None, data[:count])
    values = data[POSITION_BYTES * count : (POSITION_BYTES + width) * count]
    return Change(data[: POSITION_BYTES * count].view(np.uint32), values.view(LANE_TYPES[width]))


def sizes_of(slots: Slots) -> Array:
    """Returns the bytes that each change takes, without the padding after it."""
    widths = slots[:, WIDTH]
    sizes: Array = slots[:, COUNT] * np.where(widths, POSITION_BYTES + widths, 1)
    return sizes


def rows_at(slots: Slots, address: int) -> ChangeRows:
    """Returns a row for each slot, where the changes' bytes start at `address`."""
    rows = slots.copy()
    rows[:, POSITIONS] = address + slots[:, OFFSET]
    rows[:, VALUES] = rows[:, POSITIONS] + POSITION_BYTES * slots[:, COUNT] * (slots[:, WIDTH] > 0)
    return rows


def joined_slots(runs: Sequence[Slots]) -> Slots:
    return np.concatenate(runs) if runs else np.empty((0, 4), np.int64)
