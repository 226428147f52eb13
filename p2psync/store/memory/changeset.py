"""The changes of one version, in a file that a node and a client can hand each other."""

import os
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from p2psync.codec import bulk
from p2psync.codec.changes import Change
from p2psync.codec.dtypes import LANE_TYPES, Array
from p2psync.codec.packing import Count
from p2psync.system.files import RawFile
from p2psync.system.memory import growable_memory_file, map_memory

_COPY_BYTES = 8 << 20
_RESERVE_BYTES = 8 << 20  # asked for beyond the need, so that not every segment asks

# Reserves disk space for a nameless file to grow to a size, or raises.
Reserve: TypeAlias = Callable[[RawFile, int], None]


class ChangeSlot(NamedTuple):
    """Where one segment's change is in the file: its uint32 positions and then its values, or else all its bytes."""

    offset: Count
    length: Count  # values; or bytes, for a whole segment
    width: Count  # of a value; 0 for a whole segment

    @property
    def is_whole(self) -> bool:
        return self.width == 0


def _bytes_in(slot: ChangeSlot) -> int:
    _, length, width = slot
    return length * (4 + width) if width else length


def memory_budget(model_bytes: int) -> int:
    """Return the bytes of changes that may stay in memory: enough for a step that changes 2% of bf16 weights."""
    return max(model_bytes // 16, 64 << 20)


class ChangeSet:
    """A read-only view of one version's changes: a file, and a slot in it for each segment that changed."""

    def __init__(self, file: RawFile, slots: dict[int, ChangeSlot]) -> None:
        self.file = file
        self.slots = slots

    @property
    def size(self) -> int:
        return sum(_bytes_in(slot) for slot in self.slots.values())

    def read(self, segment: int) -> Change:
        offset, length, width = self.slots[segment]
        if not width:
            return Change(None, self.file.read_array(offset, length))
        data = self.file.read_array(offset, length * (4 + width))
        return Change(data[: 4 * length].view(np.uint32), data[4 * length :].view(LANE_TYPES[width]))

    def rows(self, segments: int) -> Array:
        """For `codec.bulk`: int64[segments, 4], with the addresses of positions and of values, a length and a width.

        The addresses are valid for as long as this object lives.
        """
        rows = np.zeros((segments, 4), np.int64)
        if self.slots:
            offsets, lengths, widths = np.array(list(self.slots.values()), np.int64).T
            starts = bulk.address_of(self._mapped) + offsets
            rows[list(self.slots)] = np.stack([starts, starts + 4 * lengths * (widths > 0), lengths, widths], 1)
        return rows

    @cached_property
    def _mapped(self) -> Array:
        last = max(self.slots.values())
        return map_memory(self.file, last.offset + _bytes_in(last), writable=False)


class ChangeWriter:
    """Builds the file of a `ChangeSet`: in memory up to a budget, and past it as a nameless file in `spill_folder`.

    A trainer's capture and a node's `Draft` each use one, from one thread at a time.
    """

    def __init__(
        self, spill_folder: Path, budget: int, spent: "ChangeWriter | None" = None, reserve: Reserve | None = None
    ) -> None:
        """`spent` is one whose changes nobody will read again. Its pages are far cheaper to write than new ones."""
        self._spill_folder = spill_folder
        self._reserve = reserve
        self._reserved = 0
        in_memory = spent.file if spent is not None and spent.is_in_memory else growable_memory_file()
        self._budget: int | None = None if in_memory is None else budget
        self.file: RawFile = in_memory or self._file_on_disk()
        self._size = 0

    def append(self, change: Change) -> ChangeSlot:
        end = self._size + change.nbytes
        if self._budget is None:
            self._reserve_up_to(self.file, end)
        elif end > self._budget:
            self._spill(end)
        slot = ChangeSlot(self._size, len(change.values), 0 if change.positions is None else change.values.itemsize)
        for array in change:
            if array is not None:
                self.file.write(self._size, array)
                self._size += array.nbytes
        self._size += -self._size % 4  # keeps the next positions aligned
        return slot

    @property
    def is_in_memory(self) -> bool:
        return self._budget is not None

    def _reserve_up_to(self, file: RawFile, end: int) -> None:
        if self._reserve is not None and end > self._reserved:
            self._reserve(file, end + _RESERVE_BYTES)
            self._reserved = end + _RESERVE_BYTES

    def _spill(self, end: int) -> None:
        on_disk = self._file_on_disk()
        self._reserve_up_to(on_disk, end)
        for offset in range(0, self._size, _COPY_BYTES):
            on_disk.write(offset, self.file.read(offset, min(_COPY_BYTES, self._size - offset)))
        self.file = on_disk
        self._budget = None

    def _file_on_disk(self) -> RawFile:
        with tempfile.TemporaryFile(dir=self._spill_folder) as file:
            return RawFile(os.dup(file.fileno()))
