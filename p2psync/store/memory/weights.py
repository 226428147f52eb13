"""One version's bytes in shared memory."""

import secrets
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from p2psync.codec.bulk import write_rows
from p2psync.codec.checksum import checksum, sums_of_runs
from p2psync.codec.dtypes import Array
from p2psync.codec.manifest import hash_segment
from p2psync.codec.rows import ADDRESS, NOWHERE, SegmentRows, address_of, at_addresses, copies_of
from p2psync.codec.shares import Share, select
from p2psync.codec.table import Entry, Table
from p2psync.errors import MismatchError
from p2psync.store.disk.contents import Contents
from p2psync.system.files import RawFile
from p2psync.system.memory import map_memory, shared_memory


class MappedWeights:
    """A mapping of the shared memory that holds a table's entries end to end.

    The node maps it writable, and its clients read-only.
    """

    def __init__(self, table: Table, file: RawFile, writable: bool) -> None:
        self.table = table
        self.file = file
        self.memory = map_memory(file, table.padded_size, writable)

    def read(self, index: int) -> Array:
        """Return a segment as a flat uint8 view. A commit writes to it, so a client may only read under a lease."""
        segment = self.table.segments[index]
        return self.memory[segment.offset : segment.offset + segment.size]

    @cached_property
    def rows(self) -> SegmentRows:
        """The segments for the kernels. They are valid for as long as this object lives."""
        return at_addresses(self.table.rows, address_of(self.memory) + self.table.rows[:, ADDRESS])

    def read_whole(self, entry: Entry) -> Array:
        """Return an entry as a flat uint8 view, like `read`."""
        offset = self.table.offsets[entry]
        return self.memory[offset : offset + entry.size]


class Weights(MappedWeights, Contents):
    """The node's own weights: it creates the shared memory, and keeps each segment's hash and checksum.

    `Store` owns them, and a commit changes them in place unless the table changes. All segments start as missing.
    Segments are numbered as in `table`, and laid out as in `view`, which is the table that clients get.
    """

    def __init__(self, table: Table, share: Share | None = None, file: RawFile | None = None) -> None:
        """`file` has the size of the selection's view. By default it is new shared memory."""
        self.selection = select(table, share)
        self.view = self.selection.view_of(table)
        super().__init__(self.view, file or shared_memory(self.view.padded_size), writable=True)
        self.table = table
        self.name = secrets.token_bytes(8)  # tells a client whether its mapping is of this memory
        self.hashes = [b""] * len(table.segments)
        self.checksums = np.zeros(len(table.segments), np.uint64)
        self.missing = set(self.selection.indices.tolist())

    def read(self, index: int) -> Array:
        segment = self.view.segments[self.selection.in_view[index]]
        return self.memory[segment.offset : segment.offset + segment.size]

    @cached_property
    def rows(self) -> SegmentRows:
        """The segments for the kernels. Those outside the selection are `NOWHERE`."""
        indices = self.selection.indices
        addresses = np.full(len(self.hashes), NOWHERE)
        addresses[indices] = address_of(self.memory) + self.view.rows[self.selection.in_view[indices], ADDRESS]
        return at_addresses(self.table.rows, addresses)

    def read_checked(self, index: int) -> Array:
        return self._checked(index, self.read(index), self.hashes[index])

    def prepare_read(self, index: int) -> Callable[[], Array]:
        return partial(self._checked, index, self.read(index).copy(), self.hashes[index])

    def fill(self, index: int, verified: Array) -> None:
        self.read(index)[:] = verified
        self.checksums[index] = checksum(verified, self.table.segments[index].start)
        self.missing.discard(index)  # last, since another thread may serve it from here on

    def fill_many(self, indices: Array, addresses: Array, checksums: Array) -> None:
        """Like `fill`, from the addresses of verified segments whose checksums are known."""
        rows = self.rows[indices]
        write_rows(rows, [copies_of(at_addresses(rows, addresses))], threads=1, with_checksums=False)
        self.checksums[indices] = checksums
        self.missing.difference_update(indices.tolist())

    def entry_checksums(self) -> Array:
        """Return the uint64 checksum of each tensor and side file, in the view's order."""
        checksums = self.checksums if self.view is self.table else self.checksums[self.selection.indices]
        return sums_of_runs(checksums, self.view.first_segments)

    def _checked(self, index: int, content: Array, digest: bytes) -> Array:
        if hash_segment(content) != digest:
            raise MismatchError(f"{self.table.segments[index].entry.name!r} is damaged in memory")
        return content
