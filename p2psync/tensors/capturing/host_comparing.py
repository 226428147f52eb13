"""Cutting the items that are on the host into batches of segments, and comparing each batch in one kernel call."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from p2psync.codec.batch_comparing import (
    NEEDS_ROUNDING,
    NEW_ADDRESS,
    NONFINITE_MASK,
    SPACE_BYTES,
    ComparedBatch,
    NewRows,
    compare_batch,
)
from p2psync.codec.change_batch import SEGMENT
from p2psync.codec.dtypes import Array, ByteArray, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.nonfinite import nonfinite_bits_of
from p2psync.codec.rows import ADDRESS, BATCH_BYTES, NOWHERE, SEGMENT_OVERHEAD, SIZE, START, SegmentRows, address_of
from p2psync.codec.scratch import scratch, untouched_bytes
from p2psync.codec.table import Entry
from p2psync.errors import MismatchError
from p2psync.store.memory.weights import MappedWeights
from p2psync.tensors.capturing.entry_run import EntryRun
from p2psync.tensors.capturing.items import HostItem, PlainItems

_ALIGNMENT = 64


class FoundChanges(NamedTuple):
    """One batch's changes, which are valid until this is given to `HostComparer.recycle`."""

    compared: ComparedBatch
    segments: Array  # int64: for each slot, its segment's number in the capture
    space: ByteArray


HostTask = Callable[[], list[FoundChanges]]  # any thread may run it


class _UnreadSegment(NamedTuple):
    """One segment of a `HostItem`."""

    item: HostItem
    number: int  # in the capture
    old_address: int
    size: int
    start: int  # in bytes, within the item


class HostComparer:
    """Makes the tasks that compare one capture's host items with the node's weights.

    It owns the buffers that the tasks put changes in. `Capture` calls it from one thread, and runs the tasks on any.
    """

    def __init__(self, base: MappedWeights | None) -> None:
        self._base = base
        self._free_spaces: list[ByteArray] = []
        self._waiting: list[_UnreadSegment] = []  # too few for a batch
        self._waiting_bytes = 0

    def tasks_for_plain(self, items: PlainItems, run: EntryRun, first: int) -> Iterator[HostTask]:
        """`run` is that of the items' entries, and `first` is the number of its first segment in the capture."""
        old = run.rows_in(self._base)
        new: NewRows = np.empty((len(old), 4), np.int64)
        new[:, NEEDS_ROUNDING] = items.needs_rounding[run.entry_numbers]
        new[:, NEW_ADDRESS] = items.addresses[run.entry_numbers] + (old[:, START] << new[:, NEEDS_ROUNDING])
        new[:, NONFINITE_MASK:] = run.nonfinite_bits

        def compare(batch: slice) -> list[FoundChanges]:
            found = self._compare(old[batch], new[batch], np.arange(first + batch.start, first + batch.stop))
            skipped = [unread(batch.start + row) for row in found.compared.skipped]
            return [found, *self._read_and_compare(skipped)] if skipped else [found]

        def unread(segment: int) -> _UnreadSegment:
            item = items.item_for(int(run.entry_numbers[segment]))
            return _UnreadSegment(item, first + segment, *old[segment, [ADDRESS, SIZE, START]].tolist())

        return (partial(compare, batch) for batch in run.batches)

    def tasks_for_item(self, item: HostItem, first: int, old_address: int | None = None) -> Iterator[HostTask]:
        """Yields a task for each batch that this item fills. Its last segments may wait for `remaining_tasks`.

        `old_address` is that of the bytes to compare with, by default the node's.
        """
        old_address = self._old_address(item.entry) if old_address is None else old_address
        whole_size = item.entry.size
        for number, start in enumerate(range(0, whole_size, SEGMENT_BYTES), first):
            size = min(SEGMENT_BYTES, whole_size - start)
            address = NOWHERE if old_address == NOWHERE else old_address + start
            self._waiting.append(_UnreadSegment(item, number, address, size, start))
            self._waiting_bytes += size + SEGMENT_OVERHEAD
            if self._waiting_bytes >= BATCH_BYTES:
                yield from self.remaining_tasks()

    def remaining_tasks(self) -> list[HostTask]:
        segments = self._waiting
        self._waiting = []
        self._waiting_bytes = 0
        return [partial(self._read_and_compare, segments)] if segments else []

    def recycle(self, found: FoundChanges) -> None:
        """Takes back the buffer of changes that have been written. Its pages are far cheaper than new ones."""
        self._free_spaces.append(found.space)

    def _old_address(self, entry: Entry) -> int:
        """Returns where the node has this name's bytes, if dtype and shape agree."""
        if self._base is None:
            return NOWHERE
        counterpart = self._base.table.counterpart(entry)
        if counterpart is None or not entry.size:
            return NOWHERE
        return int(self._base.rows[self._base.table.spans[counterpart].start, ADDRESS])

    def _read_and_compare(self, segments: list[_UnreadSegment]) -> list[FoundChanges]:
        contents = list(_contents_of(segments))
        old = []
        new = []
        for segment, content in zip(segments, contents, strict=True):
            dtype = segment.item.entry.dtype
            old.append((segment.old_address, segment.size, segment.start, *layout_of(dtype)))
            new.append((address_of(content), False, *nonfinite_bits_of(dtype)))
        numbers = np.array([segment.number for segment in segments], np.int64)
        return [self._compare(np.array(old, np.int64), np.array(new, np.int64), numbers)]

    def _compare(self, old: SegmentRows, new: NewRows, numbers: Array) -> FoundChanges:
        try:
            space = self._free_spaces.pop()
        except IndexError:
            space = untouched_bytes(SPACE_BYTES)
        compared = compare_batch(old, new, space)
        return FoundChanges(compared, numbers[compared.changes.slots[:, SEGMENT]], space)


def _contents_of(segments: list[_UnreadSegment]) -> Iterator[ByteArray]:
    """Reads a batch of segments. All of them stay valid until this thread reads its next batch."""
    offset = 0
    for item, _, _, size, start in segments:
        content = np.ascontiguousarray(item.read(start, size))
        if content.nbytes != size:
            raise MismatchError(f"{item.entry.name!r} is not of its stated size")
        if item.is_transient:
            kept = scratch("transient segments", SPACE_BYTES)[offset : offset + size]
            kept[:] = content
            content = kept
            offset += size + -size % _ALIGNMENT
        yield content
