"""The segments of some entries in the order in which a trainer gave them, which is not the table's."""

from functools import cached_property

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.nonfinite import nonfinite_bits_of
from p2psync.codec.rows import ADDRESS, NOWHERE, SIZE, START, SegmentRows, at_addresses, cut_into_batches
from p2psync.codec.runs import cut_into_segments
from p2psync.codec.table import NO_SEGMENT, Entry, Table, segment_rows
from p2psync.store.memory.weights import MappedWeights


class EntryRun:
    """Some entries, and arrays with an element for each of their segments, which are numbered in the entries' order.

    Making one takes a few Python calls for each entry, and using it takes none. So a `Capture` hands its runs on to the
    next, which reuses those whose entries are the same.
    """

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries.copy()
        self.names = [entry.name for entry in entries]
        self.rows: SegmentRows = segment_rows(entries)
        self.size = int(self.rows[:, SIZE].sum())  # in bytes
        self.entry_numbers = cut_into_segments(np.array([entry.size for entry in entries], np.int64)).owners
        self._matched: tuple[Table, Array] | None = None

    @cached_property
    def batches(self) -> list[slice]:
        return cut_into_batches(self.rows[:, SIZE])

    @cached_property
    def nonfinite_bits(self) -> Array:
        """int64: a row of `NonfiniteBits` for each segment."""
        bits = np.array([nonfinite_bits_of(entry.dtype) for entry in self.entries], np.int64).reshape(-1, 2)
        by_segment: Array = bits[self.entry_numbers]
        return by_segment

    @cached_property
    def is_fp32(self) -> Array:
        by_segment: Array = np.array([entry.dtype == "F32" for entry in self.entries], np.bool_)[self.entry_numbers]
        return by_segment

    def indices_in(self, table: Table) -> Array:
        """Returns each segment's index in a table as int64, or `NO_SEGMENT` if its entry has no counterpart there."""
        if self._matched is None or self._matched[0] is not table:
            counterparts = map(table.counterpart, self.entries)
            firsts = [NO_SEGMENT if entry is None else table.spans[entry].start for entry in counterparts]
            by_segment = np.array(firsts, np.int64)[self.entry_numbers]
            places = self.rows[:, START] // SEGMENT_BYTES
            self._matched = table, np.where(by_segment == NO_SEGMENT, NO_SEGMENT, by_segment + places)
        return self._matched[1]

    def rows_in(self, base: MappedWeights | None) -> SegmentRows:
        """Returns the segments as the node has them. Those that it lacks are `NOWHERE`."""
        if base is None or not len(base.rows):
            return self.rows
        indices = self.indices_in(base.table)
        return at_addresses(self.rows, np.where(indices == NO_SEGMENT, NOWHERE, base.rows[indices, ADDRESS]))
