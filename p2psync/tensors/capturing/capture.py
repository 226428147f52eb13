"""Comparing new weights with the node's, to get the changes that make the next version."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.changes import Change, find_change
from p2psync.codec.dtypes import Array, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.pool import ordered_map
from p2psync.codec.table import Entry, Table
from p2psync.errors import UsageError
from p2psync.store.memory.changeset import ChangeSet, ChangeWriter, memory_budget
from p2psync.store.memory.weights import MappedWeights
from p2psync.system.files import RawFile
from p2psync.tensors.capturing.items import CaptureItem, ComparedSegment, DeviceItem, HostItem, TieItem
from p2psync.tensors.capturing.nonfinite import brings_nonfinite

# Takes the model's size so far, and the size to which a file of changes is to grow on disk. It may refuse them.
ReserveSpace = Callable[[int, int, RawFile | None], None]
# One segment: its item or its result, the node's bytes for the whole tensor, and its start in those.
_SegmentTask = tuple[HostItem | ComparedSegment, Array | None, int]


class Captured(NamedTuple):
    """A new version as the node takes it: its table, and its changes from the version before."""

    table: Table
    changes: ChangeSet
    fp32_share_changed: float  # of all the model's bytes


class Capture:
    """Collects one version's table, and its changes from the node's weights.

    The client makes one for each version, calls `add` for each batch, and then `finish`. Segments are compared on a
    pool of threads. It owns `writer`, which holds the changes in memory, or on disk if there are many.
    """

    def __init__(
        self,
        base: MappedWeights | None,
        spill_folder: Path,
        threads: int,
        spent: ChangeWriter | None = None,
        reserve_space: ReserveSpace = lambda model_bytes, spill_bytes, file: None,
    ) -> None:
        """`base` is None before the first version. `spent` is the last capture's writer, whose memory is reused."""
        self._base = base
        self._threads = threads
        self._reserve_space = reserve_space
        self._model_bytes = 0  # of the items so far
        self._announced_bytes = 0  # of those, and of the rest of a list that is being read
        budget = memory_budget(0 if base is None else base.table.size)
        # Not through `self`: a cycle would keep the writer's file open until the next collection.
        this = weakref.proxy(self)
        self.writer = ChangeWriter(spill_folder, budget, spent, lambda file, size: this._reserve(file, size))
        self.nonfinite: dict[str, None] = {}  # in order, the tensors that gain a NaN or an infinity
        self._entries: list[Entry] = []
        self._ties: dict[str, str] = {}
        self._names: set[tuple[bool, str]] = set()  # a side file and a tensor may share a name
        self._changed: list[tuple[Entry, int]] = []  # with each changed segment's number in its tensor
        self._fp32_bytes_changed = 0

    def add(self, items: Iterable[CaptureItem]) -> None:
        """Compares the items with the node's weights. They are read some way ahead, and all before this returns.

        A list, such as a checkpoint's header gives, is refused before any of it is read if it can never fit.
        """
        if isinstance(items, list):
            listed_bytes = sum(item.entry.size for item in items if not isinstance(item, TieItem))
            self._announced_bytes = self._model_bytes + listed_bytes
            self._reserve_space(self._announced_bytes, 0, None)
        for compared, is_nonfinite in ordered_map(self._examine, self._segments_of(items), self._threads):
            entry, start, change, lanes_changed = compared
            if is_nonfinite:
                self.nonfinite[entry.name] = None
            if len(change.values):
                self.writer.add(ChangeBatch.of({len(self._changed): change}))
                self._changed.append((entry, start // SEGMENT_BYTES))
            if entry.dtype == "F32":
                self._fp32_bytes_changed += 4 * lanes_changed

    def finish(self) -> Captured:
        if all(entry.is_file for entry in self._entries):
            raise UsageError("there are no tensors to publish")
        old_table = None if self._base is None else self._base.table
        table = Table.reusing(old_table, self._entries, self._ties)
        indices = np.array([table.spans[entry][number] for entry, number in self._changed], np.int64)
        return Captured(table, self.writer.changes(indices), self._fp32_bytes_changed / max(table.size, 1))

    def _reserve(self, file: RawFile, size: int) -> None:
        self._reserve_space(max(self._model_bytes, self._announced_bytes), size, file)

    def _segments_of(self, items: Iterable[CaptureItem]) -> Iterator[_SegmentTask]:
        """Notes each item for the table, and yields a task for each of its segments."""
        for item in items:
            if isinstance(item, TieItem):
                self._claim_name(item.alias, is_file=False)
                self._ties[item.alias] = item.name
                continue
            self._claim_name(item.entry.name, item.entry.is_file)
            self._entries.append(item.entry)
            self._model_bytes += item.entry.size
            old = self._old_bytes(item.entry)
            if isinstance(item, DeviceItem):
                # On the caller's thread, and so on its CUDA stream.
                yield from ((compared, old, compared.start) for compared in item.compare(old))
            else:
                yield from ((item, old, start) for start in range(0, item.entry.size, SEGMENT_BYTES))

    def _claim_name(self, name: str, is_file: bool) -> None:
        key = is_file, name
        if key in self._names:
            raise UsageError(f"{name!r} was given twice")
        self._names.add(key)

    def _old_bytes(self, entry: Entry) -> Array | None:
        """Returns the node's bytes for this name, if dtype and shape agree."""
        if self._base is None:
            return None
        counterpart = self._base.table.counterpart(entry)
        return None if counterpart is None else self._base.read_whole(counterpart)

    @classmethod
    def _examine(cls, task: _SegmentTask) -> tuple[ComparedSegment, bool]:
        """On a thread of the pool, returns a segment's change, and whether that brings a NaN or an infinity."""
        item, whole, start = task
        old = None if whole is None else whole[start : start + SEGMENT_BYTES]
        compared = item if isinstance(item, ComparedSegment) else cls._compare(item, old, start)
        return compared, brings_nonfinite(compared.change, old, compared.entry.dtype)

    @staticmethod
    def _compare(item: HostItem, old: Array | None, start: int) -> ComparedSegment:
        entry, read, is_transient = item
        return compare_segment(entry, start, old, read(start, min(SEGMENT_BYTES, entry.size - start)), is_transient)


def compare_segment(
    entry: Entry, start: int, old: Array | None, new: Array, is_transient: bool = False
) -> ComparedSegment:
    """Returns the changed lanes, or all of `new` where that is smaller. `old` and `new` are one segment, as uint8."""
    changed = 0
    if old is not None:
        change = find_change(old, new, layout_of(entry.dtype))
        changed = len(change.values)
        if change.nbytes < len(new):
            return ComparedSegment(entry, start, change, changed)
    return ComparedSegment(entry, start, Change(None, new.copy() if is_transient else new), changed)
