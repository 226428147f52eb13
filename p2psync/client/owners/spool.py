"""A rank's file of changes, in which they wait to be sent, merged or submitted."""

from pathlib import Path

import numpy as np

from p2psync.codec.change_batch import SEGMENT, ChangeBatch
from p2psync.codec.dtypes import Array
from p2psync.codec.table import NO_SEGMENT
from p2psync.store.memory.changeset import ChangeSet, ChangeWriter, Reserve


class Spool:
    """Holds changes under numbers of its own, of which some are then chosen as the changes to a table's segments.

    So a change that a rank has found for its own owner is never copied.
    """

    def __init__(self, folder: Path, budget: int, spent: "Spool | None", reserve: Reserve | None) -> None:
        self._writer: ChangeWriter = ChangeWriter(folder, budget, None if spent is None else spent._writer, reserve)
        self._next_number = 0
        self._chosen: list[tuple[Array, Array]] = []  # numbers, and their segments

    @property
    def is_in_memory(self) -> bool:
        return self._writer.is_in_memory

    def take_numbers(self, count: int) -> int:
        """Returns the first of so many new numbers."""
        self._next_number += count
        return self._next_number - count

    def add(self, changes: ChangeBatch, numbers: Array) -> None:
        slots = changes.slots.copy()
        slots[:, SEGMENT] = numbers
        self._writer.add(ChangeBatch(slots, changes.data))

    def add_new(self, changes: ChangeBatch) -> Array:
        """Adds changes under new numbers, and returns those."""
        numbers = self.take_numbers(len(changes.slots)) + np.arange(len(changes.slots))
        self.add(changes, numbers)
        return numbers

    def so_far(self) -> ChangeSet:
        """Returns all that has been added, by number."""
        return self._writer.changes()

    def choose(self, numbers: Array, segments: Array) -> None:
        self._chosen.append((numbers, segments))

    def chosen(self) -> ChangeSet:
        segments = np.full(self._next_number, NO_SEGMENT)
        for numbers, own in self._chosen:
            segments[numbers] = own
        changes = self._writer.changes(segments)
        return ChangeSet(changes.file, changes.slots[changes.segments != NO_SEGMENT])
