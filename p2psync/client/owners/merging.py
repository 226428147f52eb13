"""Making one set of changes of all that the ranks send for one owner."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2psync.client.distributed.merged_segments import compare_segment
from p2psync.client.owners.pieces import HeldRegion
from p2psync.client.owners.spans import OwnersCopy
from p2psync.client.owners.spool import Spool
from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.changes import Change
from p2psync.codec.dtypes import Array, as_bytes
from p2psync.codec.packing import Packed
from p2psync.codec.table import Segment, Table
from p2psync.errors import MismatchError
from p2psync.store.memory.changeset import ChangeSet
from p2psync.tensors.sharding.regions import Region


class Fragment(Packed, frozen=True):
    """What has changed of one rank's bytes in one segment: some lanes and their uint32 positions, or else all bytes."""

    segment: int
    positions: bytes | None
    values: bytes
    is_only: bool = False  # the rank holds the whole segment
    region: Region | None = None  # for bytes that are not the whole segment: the rank's piece...
    held_start: int = 0  # ...and where in that they start


class _SpooledFragment(NamedTuple):
    """A fragment whose change is in the spool."""

    number: int
    is_only: bool = True
    region: Region | None = None
    held_start: int = 0


class OwnerChanges:
    """Collects the fragments for one owner in the spool of the rank that runs it, and then merges them by segment."""

    def __init__(self, spool: Spool, table: Table, old: OwnersCopy) -> None:
        self._spool = spool
        self._table = table
        self._old = old
        self._waiting: dict[int, list[_SpooledFragment]] = defaultdict(list)

    def add_spooled(self, numbers: Array, segments: Array, is_compared: bool) -> None:
        """Takes changes to whole segments that are in the spool already."""
        if not len(segments):
            return
        first = self._table.segments[segments[0]]
        last = self._table.segments[segments[-1]]
        if is_compared and self._old.read(first.entry, first.start, last.start + last.size) is not None:
            self._spool.choose(numbers, segments)
        else:
            for number, segment in zip(numbers.tolist(), segments.tolist(), strict=True):
                self._waiting[segment].append(_SpooledFragment(number))

    def add(self, fragments: Sequence[Fragment]) -> None:
        changes = {place: self._change_in(fragment) for place, fragment in enumerate(fragments)}
        numbers = self._spool.add_new(ChangeBatch.of(changes)).tolist()
        for number, it in zip(numbers, fragments, strict=True):
            self._waiting[it.segment].append(_SpooledFragment(number, it.is_only, it.region, it.held_start))

    def finish(self) -> ChangeSet:
        spooled = self._spool.so_far()
        numbers = []
        segments = []
        for index, waiting in self._waiting.items():
            number = self._merge(self._table.segments[index], waiting, spooled)
            if number is not None:
                numbers.append(number)
                segments.append(index)
        self._spool.choose(np.array(numbers, np.int64), np.array(segments, np.int64))
        return self._spool.chosen()

    def _change_in(self, fragment: Fragment) -> Change:
        values = as_bytes(fragment.values)
        if fragment.positions is None:
            return Change(None, values)
        return Change(
            np.frombuffer(fragment.positions, np.uint32), self._table.segments[fragment.segment].layout.lanes(values)
        )

    def _merge(self, segment: Segment, waiting: list[_SpooledFragment], spooled: ChangeSet) -> int | None:
        """Returns the number in the spool of the segment's change, or None if it has not changed."""
        old = self._old.read(segment.entry, segment.start, segment.start + segment.size)
        is_sparse = [spooled.is_sparse(it.number) for it in waiting]
        if old is None and any(is_sparse):
            raise _lost(segment)
        if len(waiting) == 1 and (is_sparse[0] or (old is None and waiting[0].is_only)):
            return waiting[0].number
        changes = [spooled.read(it.number) for it in waiting]
        if all(is_sparse):
            positions = np.concatenate([change.positions for change in changes if change.positions is not None])
            order = positions.argsort(kind="stable")
            merged = Change(positions[order], np.concatenate([change.values for change in changes])[order])
        else:
            merged = compare_segment(segment.entry, segment.start, old, _joined(segment, old, waiting, changes)).change
        return int(self._spool.add_new(ChangeBatch.of({0: merged}))[0]) if len(merged.values) else None


def _joined(segment: Segment, old: Array | None, waiting: list[_SpooledFragment], changes: list[Change]) -> Array:
    """Returns the segment's new bytes."""
    if old is None and sum(len(change.values) for change in changes) != segment.size:
        raise _lost(segment)
    content = np.empty(segment.size, np.uint8) if old is None else old.copy()
    for it, change in zip(waiting, changes, strict=True):
        if change.positions is not None or it.is_only:
            change.write_to(content)
        else:
            HeldRegion(segment.entry, it.region).runs.put_range(change.values, it.held_start, content, segment.start)
    return content


def _lost(segment: Segment) -> MismatchError:
    return MismatchError(f"the owner of {segment.entry.name!r} has lost its last version: publish again")
