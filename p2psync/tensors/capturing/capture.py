"""Comparing new weights with the node's, to get the changes that make the next version."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from p2psync.codec.changes import Change, find_change
from p2psync.codec.dtypes import Array, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.pool import ordered_map
from p2psync.codec.table import Entry, Table
from p2psync.errors import UsageError
from p2psync.store.memory.changeset import ChangeSet, ChangeSlot, ChangeWriter, memory_budget
from p2psync.store.memory.weights import MappedWeights
from p2psync.system.files import RawFile
from p2psync.tensors.capturing.items import (
    CaptureItem,
    ComparedSegment,
    DeviceItem,
    HostItem,
    TieItem,
)
from p2psync.tensors.capturing.nonfinite import brings_nonfinite

# Takes the model's size so far, and the size to which a file of changes is to grow on disk. It may refuse them.
NeedRoom = Callable[[int, int, RawFile | None], None]
_Task = tuple[
    HostItem | ComparedSegment, Array | None, int
]  # with the node's bytes for the whole tensor, and a segment's start


class Captured(NamedTuple):
    table: Table
    changes: ChangeSet
    fp32_share_changed: float  # of all the model's bytes


class Capture:
    """Collects one version's table, and its changes from `base`. `Delivery` makes one for each version."""

    def __init__(
        self,
        base: MappedWeights | None,
        spill_folder: Path,
        threads: int,
        spent: ChangeWriter | None = None,
        need_room: NeedRoom = lambda model_bytes, spill_bytes, file: None,
    ) -> None:
        self._base = base
        self._threads = threads
        self._need_room = need_room
        self._model_bytes = 0  # of the pieces so far
        self._announced_bytes = 0
        budget = memory_budget(0 if base is None else base.table.size)
        # Not through `self`: a cycle would keep the writer's file open until the next collection.
        this = weakref.proxy(self)
        self.writer = ChangeWriter(spill_folder, budget, spent, lambda file, size: this._reserve(file, size))
        self.nonfinite: dict[str, None] = {}  # in order, the tensors that gain a NaN or an infinity
        self._entries: list[Entry] = []
        self._ties: dict[str, str] = {}
        self._names: set[tuple[bool, str]] = set()
        self._slots: list[tuple[Entry, int, ChangeSlot]] = []
        self._fp32_bytes_changed = 0

    def add(self, pieces: Iterable[CaptureItem]) -> None:
        """Pieces are read some way ahead, and all before this returns.

        A list, such as a checkpoint's header gives, is refused before any of it is read if it can never fit.
        """
        if isinstance(pieces, list):
            self._announced_bytes = self._model_bytes + sum(
                it.entry.size for it in pieces if not isinstance(it, TieItem)
            )
            self._need_room(self._announced_bytes, 0, None)
        for compared, is_nonfinite in ordered_map(self._examine, self._segments_of(pieces), self._threads):
            entry, start, change, lanes_changed = compared
            if is_nonfinite:
                self.nonfinite[entry.name] = None
            if len(change.values):
                self._slots.append((entry, start // SEGMENT_BYTES, self.writer.append(change)))
            if entry.dtype == "F32":
                self._fp32_bytes_changed += 4 * lanes_changed

    def finish(self) -> Captured:
        if not any(not entry.is_file for entry in self._entries):
            raise UsageError("there are no tensors to publish")
        table = Table.reusing(None if self._base is None else self._base.table, self._entries, self._ties)
        slots = {table.spans[entry][number]: slot for entry, number, slot in self._slots}
        return Captured(table, ChangeSet(self.writer.file, slots), self._fp32_bytes_changed / max(table.size, 1))

    def _reserve(self, file: RawFile, size: int) -> None:
        self._need_room(max(self._model_bytes, self._announced_bytes), size, file)

    def _segments_of(self, pieces: Iterable[CaptureItem]) -> Iterator[_Task]:
        base = self._base
        for piece in pieces:
            key = (False, piece.alias) if isinstance(piece, TieItem) else (piece.entry.is_file, piece.entry.name)
            if key in self._names:
                raise UsageError(f"{key[1]!r} was given twice")
            self._names.add(key)
            if isinstance(piece, TieItem):
                self._ties[piece.alias] = piece.name
                continue
            self._entries.append(piece.entry)
            self._model_bytes += piece.entry.size
            counterpart = None if base is None else base.table.counterpart(piece.entry)
            old = None if base is None or counterpart is None else base.read_whole(counterpart)
            if isinstance(piece, DeviceItem):
                # On the caller's thread, and so on its CUDA stream.
                yield from ((compared, old, compared.start) for compared in piece.compare(old))
            else:
                yield from ((piece, old, start) for start in range(0, piece.entry.size, SEGMENT_BYTES))

    @classmethod
    def _examine(cls, task: _Task) -> tuple[ComparedSegment, bool]:
        piece, whole, start = task
        old = None if whole is None else whole[start : start + SEGMENT_BYTES]
        compared = piece if isinstance(piece, ComparedSegment) else cls._compare(piece, old, start)
        return compared, brings_nonfinite(compared.change, old, compared.entry.dtype)

    @staticmethod
    def _compare(piece: HostItem, old: Array | None, start: int) -> ComparedSegment:
        entry, read, is_transient = piece
        return compare_segment(entry, start, old, read(start, min(SEGMENT_BYTES, entry.size - start)), is_transient)


def compare_segment(
    entry: Entry, start: int, old: Array | None, new: Array, is_transient: bool = False
) -> ComparedSegment:
    changed = 0
    if old is not None:
        change = find_change(old, new, layout_of(entry.dtype))
        changed = len(change.values)
        if change.nbytes < len(new):
            return ComparedSegment(entry, start, change, changed)
    return ComparedSegment(entry, start, Change(None, new.copy() if is_transient else new), changed)
