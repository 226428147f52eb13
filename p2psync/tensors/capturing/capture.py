"""Comparing new weights with the node's, to get the changes that make the next version."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from operator import call
from pathlib import Path
from typing import NamedTuple

import numpy as np

from p2psync.codec.change_batch import SEGMENT, ChangeBatch
from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.nonfinite import find_nonfinite
from p2psync.codec.pool import pipeline
from p2psync.codec.table import Entry, Table
from p2psync.errors import UsageError
from p2psync.store.memory.changeset import ChangeSet, ChangeWriter, memory_budget
from p2psync.store.memory.weights import MappedWeights
from p2psync.system.files import RawFile
from p2psync.tensors.capturing.entry_run import EntryRun
from p2psync.tensors.capturing.host_comparing import FoundChanges, HostComparer, HostTask
from p2psync.tensors.capturing.items import CaptureItem, DeviceItems, HostItem, PlainItems, TieItem

# Takes the model's size so far, and the size to which a file of changes is to grow on disk. It may refuse them.
ReserveSpace = Callable[[int, int, RawFile | None], None]

_FP32_BYTES = 4


class Captured(NamedTuple):
    """A new version as the node takes it: its table, and its changes from the version before."""

    table: Table
    changes: ChangeSet
    fp32_share_changed: float  # of all the model's bytes


class CaptureCache:
    """What a `Capture` worked out from its entries, for the next one to reuse. It holds no weights.

    Everything in it is checked against the next capture's entries before it is used. `ChangeSubmitter` keeps one.
    """

    def __init__(self) -> None:
        self.runs: list[EntryRun] = []  # of the items with several entries
        self.whole = EntryRun([])  # of all the entries
        self.table: Table | None = None


class Capture:
    """Collects one version's table, and its changes from the node's weights.

    The client makes one for each version, calls `add` for each batch, and then `finish`. Until then there is no table,
    so segments are numbered in the order in which their entries arrive. Those on the host are compared on a pool of
    threads. It owns `writer`, which holds the changes in memory, or on disk if there are many.
    """

    def __init__(
        self,
        base: MappedWeights | None,
        spill_folder: Path,
        threads: int,
        spent: ChangeWriter | None = None,
        reserve_space: ReserveSpace = lambda model_bytes, spill_bytes, file: None,
        cache: CaptureCache | None = None,
    ) -> None:
        """`base` is None before the first version. `spent` is the last capture's writer, whose memory is reused."""
        self._base = base
        self._threads = threads
        self._reserve_space = reserve_space
        self._cache = cache or CaptureCache()
        self._model_bytes = 0  # of the items so far
        self._announced_bytes = 0  # of those, and of the rest of a list that is being read
        budget = memory_budget(0 if base is None else base.table.size)
        # Not through `self`: a cycle would keep the writer's file open until the next collection.
        this = weakref.proxy(self)
        self.writer = ChangeWriter(spill_folder, budget, spent, lambda file, size: this._reserve(file, size))
        self.nonfinite: list[str] = []  # after `finish`, the tensors that gain a NaN or an infinity
        self._host = HostComparer(base)
        self._entries: list[Entry] = []
        self._ties: dict[str, str] = {}
        self._runs: list[EntryRun] = []  # of the items with several entries
        self._tensor_names: set[str] = set()
        self._file_names: set[str] = set()  # a side file and a tensor may share a name
        self._segments = 0  # of the items so far
        self._found: list[tuple[Array, Array, Array]] = []  # changed segments, their lanes changed, and if not finite

    def add(self, items: Iterable[CaptureItem]) -> None:
        """Compares the items with the node's weights. They are read some way ahead, and all before this returns.

        A list, such as a checkpoint's header gives, is refused before any of it is read if it can never fit.
        """
        if isinstance(items, list):
            self._announced_bytes = self._model_bytes + sum(map(self._size_of, items))
            self._reserve_space(self._announced_bytes, 0, None)
        pipeline(call, self._tasks_for(items), self._take, self._threads)

    def finish(self) -> Captured:
        if all(entry.is_file for entry in self._entries):
            raise UsageError("there are no tensors to publish")
        table, whole = self._laid_out()
        self.table = table
        fp32_lanes_changed = 0
        if self._found:
            segments, lanes_changed, is_nonfinite = map(np.concatenate, zip(*self._found, strict=True))
            fp32_lanes_changed = int(lanes_changed[whole.is_fp32[segments]].sum())
            numbers = np.unique(whole.entry_numbers[segments[is_nonfinite]])
            self.nonfinite = [whole.names[number] for number in numbers.tolist()]
        changes = self.writer.changes(whole.indices_in(table))
        return Captured(table, changes, _FP32_BYTES * fp32_lanes_changed / max(table.size, 1))

    def _laid_out(self) -> tuple[Table, EntryRun]:
        """Returns the table, which is the node's if that is equal, and all the entries as they arrived."""
        cache = self._cache
        table = None if self._base is None else self._base.table
        has_same_entries = self._entries == cache.whole.entries
        if table is None or table is not cache.table or not has_same_entries or self._ties != table.ties:
            table = Table.reusing(table, self._entries, self._ties)
        cache.table = None  # in case this is interrupted
        if not has_same_entries:
            cache.whole = EntryRun(self._entries)
        cache.runs = self._runs
        cache.table = table
        return table, cache.whole

    def _reserve(self, file: RawFile, size: int) -> None:
        self._reserve_space(max(self._model_bytes, self._announced_bytes), size, file)

    def _size_of(self, item: CaptureItem) -> int:
        if isinstance(item, TieItem):
            return 0
        return item.entry.size if isinstance(item, HostItem) else self._run_of(item.entries).size

    def _run_of(self, entries: list[Entry]) -> EntryRun:
        if len(entries) == 1:  # a generator gives thousands of these, which would be slow to search
            return EntryRun(entries)
        known = (run for run in [*self._runs, *self._cache.runs] if run.entries == entries)
        run = next(known, None) or EntryRun(entries)
        if run not in self._runs:
            self._runs.append(run)
        return run

    def _tasks_for(self, items: Iterable[CaptureItem]) -> Iterator[HostTask]:
        """Notes each item for the table, and yields the work of comparing those on the host."""
        for item in items:
            first = self._segments
            if isinstance(item, TieItem):
                _claim(self._tensor_names, [item.alias])
                self._ties[item.alias] = item.name
            elif isinstance(item, HostItem):
                self._note_entry(item.entry)
                yield from self._host.tasks_for_item(item, first)
            elif isinstance(item, PlainItems):
                yield from self._host.tasks_for_plain(item, self._note_run(item.entries), first)
            else:
                self._compare_on_device(item, self._note_run(item.entries), first)
        yield from self._host.remaining_tasks()

    def _note_entry(self, entry: Entry) -> None:
        _claim(self._file_names if entry.is_file else self._tensor_names, [entry.name])
        self._entries.append(entry)
        self._model_bytes += entry.size
        self._segments += -(-entry.size // SEGMENT_BYTES)

    def _note_run(self, entries: list[Entry]) -> EntryRun:
        run = self._run_of(entries)
        _claim(self._tensor_names, run.names)
        self._entries += entries
        self._model_bytes += run.size
        self._segments += len(run.rows)
        return run

    def _compare_on_device(self, item: DeviceItems, run: EntryRun, first: int) -> None:
        """Runs on the caller's thread, and so on its CUDA stream. Each batch is done with before the next is made."""
        old = run.rows_in(self._base)
        for changes, lanes_changed in item.compare(self._base):
            own = changes.slots[:, SEGMENT]
            is_nonfinite = find_nonfinite(old[own], changes.rows(), run.nonfinite_bits[own])
            self._record(changes, first + own, lanes_changed.copy(), is_nonfinite)

    def _take(self, results: list[FoundChanges]) -> None:
        for found in results:
            compared = found.compared
            self._record(compared.changes, found.segments, compared.lanes_changed, compared.is_nonfinite)
            self._host.recycle(found)

    def _record(self, changes: ChangeBatch, segments: Array, lanes_changed: Array, is_nonfinite: Array) -> None:
        """Writes changes. The arrays have an element for each slot, and `segments` are this capture's numbers."""
        slots = changes.slots.copy()
        slots[:, SEGMENT] = segments
        self.writer.add(ChangeBatch(slots, changes.data))
        self._found.append((segments, lanes_changed, is_nonfinite))


def _claim(taken: set[str], names: list[str]) -> None:
    """Adds names to `taken`, or raises if one is there already or is repeated."""
    expected = len(taken) + len(names)
    if taken.isdisjoint(names):
        taken.update(names)
        if len(taken) == expected:
            return
        taken.difference_update(names)
    for name in names:
        if name in taken:
            raise UsageError(f"{name!r} was given twice")
        taken.add(name)
