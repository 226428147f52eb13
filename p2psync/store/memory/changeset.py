"""The changes of one version, in a file that a node and a client can hand each other."""

import mmap
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np

from p2psync.codec.change_batch import OFFSET, SEGMENT, ChangeBatch, Slots, change_in, joined_slots, rows_at, sizes_of
from p2psync.codec.changes import POSITION_BYTES, Change
from p2psync.codec.dtypes import LANE_TYPES, Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.rows import WIDTH, ChangeRows, address_of
from p2psync.errors import FormatError
from p2psync.system.files import RawFile
from p2psync.system.memory import growable_memory_file

_SLOT_BYTES = 4 * 8
_COPY_BYTES = 8 << 20
_RESERVE_BYTES = 8 << 20  # asked for beyond the need, so that not every segment asks

# Reserves disk space for a nameless file to grow to a size, or raises.
Reserve: TypeAlias = Callable[[RawFile, int], None]


def memory_budget(model_bytes: int, is_on_disk: bool = False) -> int:
    """Return the bytes of changes that may stay in memory: enough for a step that changes 2% of bf16 weights.

    Weights are on disk where memory is short, so their changes get only the least.
    """
    return max(0 if is_on_disk else model_bytes // 16, 64 << 20)


class ChangeSet:
    """A read-only view of one version's changes: a file, and a slot in it for each segment that changed.

    It is a `ChangeBatch` whose bytes are in a file. The slots are in the order of their segments.
    """

    def __init__(self, file: RawFile, slots: Slots) -> None:
        self.file = file
        self.slots = slots
        self.segments: Array = np.ascontiguousarray(slots[:, SEGMENT])

    @classmethod
    def decode(cls, file: RawFile, encoded_slots: bytes, segments: int) -> "ChangeSet":
        """Takes the changes to a table of so many segments from another process. Kernels trust the slots, so check."""
        if len(encoded_slots) % _SLOT_BYTES == 0:
            slots = np.frombuffer(encoded_slots, np.int64).reshape(-1, 4)
            file_size = file.size
            is_sound = (
                np.all(slots >= 0)
                and np.all(slots <= (segments - 1, file_size, SEGMENT_BYTES, max(LANE_TYPES)))
                and np.all(np.diff(slots[:, SEGMENT]) > 0)
                and np.all(slots[:, OFFSET] + sizes_of(slots) <= file_size)
            )
            if is_sound:
                return cls(file, slots)
        raise FormatError("some changes lie outside their file or their table")

    def encode_slots(self) -> bytes:
        return self.slots.tobytes()

    def renumbered(self, indices: Array) -> "ChangeSet":
        """Returns the same changes for another table. `indices` gives each segment's index there."""
        return ChangeSet(self.file, _renumbered(self.slots.copy(), indices))

    @property
    def size(self) -> int:
        return int(sizes_of(self.slots).sum())

    def is_sparse(self, segment: int) -> bool:
        """Whether a change has positions. The segment must be one that changed."""
        return bool(self.slots[self.segments.searchsorted(segment), WIDTH])

    def read(self, segment: int) -> Change:
        """Returns a copy of one change. The segment must be one that changed."""
        found, offset, count, width = self.slots[self.segments.searchsorted(segment)].tolist()
        assert found == segment
        size = count * (POSITION_BYTES + width) if width else count
        return change_in(self.file.read_array(offset, size), count, width)

    @cached_property
    def batch(self) -> ChangeBatch:
        """All the changes, mapped into memory."""
        return ChangeBatch(self.slots, np.frombuffer(self._mapping, np.uint8))

    def rows(self, segments: int) -> ChangeRows:
        """Returns a row for every segment of a table. They are valid for as long as this object lives."""
        rows = np.zeros((segments, 4), np.int64)
        rows[self.segments] = rows_at(self.slots, address_of(self.batch.data))
        return rows

    def unmap_pages(self, used: slice) -> None:
        """Lets go of the pages of some slots, so that reading a file as large as the model takes little memory."""
        slots = self.slots[used]
        start = int(slots[:, OFFSET].min()) // mmap.PAGESIZE * mmap.PAGESIZE
        stop = int((slots[:, OFFSET] + sizes_of(slots)).max())
        if isinstance(self._mapping, mmap.mmap) and stop > start:
            self._mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)

    @cached_property
    def _mapping(self) -> mmap.mmap | bytes:
        size = int((self.slots[:, OFFSET] + sizes_of(self.slots)).max(initial=0))
        return mmap.mmap(self.file.descriptor, size, access=mmap.ACCESS_READ) if size else b""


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
        self.file: RawFile = in_memory or RawFile.nameless(spill_folder)
        self._size = 0
        self._slots: list[Slots] = []

    def add(self, changes: ChangeBatch) -> None:
        """Writes a batch's changes, in one call. No segment may be added twice."""
        if not len(changes.slots):
            return
        end = self._size + len(changes.data)
        if self._budget is None:
            self._reserve_up_to(self.file, end)
        elif end > self._budget:
            self._spill(end)
        self.file.write(self._size, changes.data)
        slots = changes.slots.copy()
        slots[:, OFFSET] += self._size
        self._slots.append(slots)
        self._size = end + -end % POSITION_BYTES  # keeps the next positions aligned

    def changes(self, indices: Array | None = None) -> ChangeSet:
        """Returns what has been added. `indices` gives the table's index for each of the batches' own numbers."""
        return ChangeSet(self.file, _renumbered(joined_slots(self._slots), indices))

    @property
    def is_in_memory(self) -> bool:
        return self._budget is not None

    def _reserve_up_to(self, file: RawFile, end: int) -> None:
        if self._reserve is not None and end > self._reserved:
            self._reserve(file, end + _RESERVE_BYTES)
            self._reserved = end + _RESERVE_BYTES

    def _spill(self, end: int) -> None:
        on_disk = RawFile.nameless(self._spill_folder)
        self._reserve_up_to(on_disk, end)
        for offset in range(0, self._size, _COPY_BYTES):
            on_disk.write(offset, self.file.read(offset, min(_COPY_BYTES, self._size - offset)))
        self.file = on_disk
        self._budget = None


def _renumbered(slots: Slots, indices: Array | None) -> Slots:
    if indices is not None:
        slots[:, SEGMENT] = indices[slots[:, SEGMENT]]
    in_order: Slots = slots[slots[:, SEGMENT].argsort(kind="stable")]
    return in_order
