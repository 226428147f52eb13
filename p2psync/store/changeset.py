"""The changes of one version, in a file that a node and a client can hand each other."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from p2psync.codec.changes import Change
from p2psync.codec.dtypes import LANE_TYPES
from p2psync.codec.packing import Count
from p2psync.store.files import RawFile
from p2psync.store.memory import growable_memory_file

_COPY_BYTES = 8 << 20


class Slot(NamedTuple):
    offset: Count
    length: Count  # values; or bytes, for a whole segment
    width: Count  # of a value; 0 for a whole segment

    @property
    def is_whole(self) -> bool:
        return self.width == 0


def memory_budget(model_bytes: int) -> int:
    """Room for a step in which 2% of bf16 weights change."""
    return max(model_bytes // 16, 64 << 20)


class ChangeSet:
    def __init__(self, file: RawFile, slots: dict[int, Slot]) -> None:
        self.file, self.slots = file, slots

    def read(self, segment: int) -> Change:
        offset, length, width = self.slots[segment]
        if not width:
            return Change(None, self.file.read_array(offset, length))
        data = self.file.read_array(offset, length * (4 + width))
        return Change(data[: 4 * length].view(np.uint32), data[4 * length :].view(LANE_TYPES[width]))


class ChangeWriter:
    """Writes to memory up to a budget, and past it to a nameless file in `spill_folder`."""

    def __init__(self, spill_folder: Path, budget: int) -> None:
        self._spill_folder = spill_folder
        in_memory = growable_memory_file()
        self._budget = None if in_memory is None else budget
        self.file = in_memory or self._file_on_disk()
        self._size = 0

    def append(self, change: Change) -> Slot:
        if self._budget is not None and self._size + change.nbytes > self._budget:
            self._spill()
        slot = Slot(self._size, len(change.values), 0 if change.positions is None else change.values.itemsize)
        for array in change:
            if array is not None:
                self.file.write(self._size, array)
                self._size += array.nbytes
        return slot

    def _spill(self) -> None:
        on_disk = self._file_on_disk()
        for offset in range(0, self._size, _COPY_BYTES):
            on_disk.write(offset, self.file.read(offset, _COPY_BYTES))
        self.file, self._budget = on_disk, None

    def _file_on_disk(self) -> RawFile:
        with tempfile.TemporaryFile(dir=self._spill_folder) as file:
            return RawFile(os.dup(file.fileno()))
