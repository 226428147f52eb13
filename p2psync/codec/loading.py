"""Getting a source's segments into memory, a batch at a time, as rows for the kernels."""

from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.rows import ADDRESS, NOWHERE, SIZE, ChangeRows, SegmentRows, address_of, at_addresses, copies_of
from p2psync.codec.table import NO_SEGMENT, Source, Table
from p2psync.errors import MismatchError


@runtime_checkable
class ResidentSource(Protocol):
    """A source that may have its segments in this process's memory already, where they stay while it lives."""

    def segment_addresses(self) -> Array | None:
        """Returns the int64 address of each of its table's segments, or None if they must be read."""


class LoadedBatch(NamedTuple):
    """Some segments in memory. The rows are valid while this object, and the source, live."""

    rows: SegmentRows
    contents: list[Array]  # of those that had to be read


class SegmentLoader:
    """Loads a source's form of another table's segments. Any thread may call `load`."""

    def __init__(self, source: Source, table: Table, indices: Array | None = None) -> None:
        """`indices` has the source's index for each of the table's segments. By default they are matched by name."""
        self._source = source
        self._indices = table.indices_in(source.table) if indices is None else indices
        addresses = source.segment_addresses() if isinstance(source, ResidentSource) else None
        self._is_resident = addresses is not None
        self._rows = at_addresses(table.rows, np.array(NOWHERE))
        if addresses is not None:
            is_found = self._indices != NO_SEGMENT
            self._rows[is_found, ADDRESS] = addresses[self._indices[is_found]]

    def load_as_changes(self, batch: slice) -> LoadedBatch:
        """Like `load`, but its rows are `ChangeRows` that replace other segments with these."""
        if self._is_resident:
            return LoadedBatch(self._copies[batch], [])
        rows, contents = self.load(batch)
        return LoadedBatch(copies_of(rows), contents)

    @cached_property
    def _copies(self) -> ChangeRows:
        return copies_of(self._rows)

    def load(self, batch: slice) -> LoadedBatch:
        """Returns a row for each of these segments of the table. One that the source lacks is `NOWHERE`."""
        if self._is_resident:
            return LoadedBatch(self._rows[batch], [])
        rows = self._rows[batch].copy()
        contents = []
        for row, index in zip(rows, self._indices[batch].tolist(), strict=True):
            if index != NO_SEGMENT:
                content = np.ascontiguousarray(self._source.read(index))
                if content.nbytes != row[SIZE]:
                    raise MismatchError(f"{self._source.table.segments[index].entry.name!r} is not of its stated size")
                contents.append(content)
                row[ADDRESS] = address_of(content)
        return LoadedBatch(rows, contents)
