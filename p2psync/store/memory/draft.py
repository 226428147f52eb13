"""The next version, built and verified beside the weights that readers see."""

from collections.abc import Callable
from itertools import compress
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from p2psync.codec.batch_decoding import decode_batch
from p2psync.codec.bulk import write_rows
from p2psync.codec.change_batch import SEGMENT, ChangeBatch
from p2psync.codec.dtypes import Array
from p2psync.codec.frame_index import FrameRows
from p2psync.codec.manifest import Manifest
from p2psync.codec.pool import for_each
from p2psync.codec.rows import ADDRESS, NOWHERE, SegmentRows
from p2psync.codec.table import NO_SEGMENT, Table
from p2psync.errors import FormatError, MismatchError
from p2psync.store.memory.changeset import ChangeSet, ChangeWriter, memory_budget
from p2psync.store.memory.residence import WeightsAllocator
from p2psync.store.memory.weights import Weights
from p2psync.system.files import RawFile
from p2psync.system.memory import release_freed_memory

# Reserves disk space for a spill, or raises. It takes the file, its size to be, and the model's size.
ReserveSpill: TypeAlias = Callable[[RawFile, int, int], None]


class BatchUpdate(NamedTuple):
    """What a batch of segments becomes in a draft."""

    indices: Array
    digests: list[bytes]
    checksums: Array
    changes: ChangeBatch | None = None  # if the draft is to keep them


class Draft:
    """The next version, while the encoder or the decoder builds it. Readers see nothing of it before `commit`.

    With the base's table it is in place: it collects changes, which `commit` writes into the base. With another table
    it fills new shared memory at once. Any thread may call `decode` and `prepare`, and one thread gives their results
    to `add`.
    """

    def __init__(
        self,
        base: Weights | None,
        table: Table,
        spill_folder: Path,
        given: ChangeSet | None = None,
        reserve: ReserveSpill | None = None,
        allocator: WeightsAllocator | None = None,
    ) -> None:
        """`given` already holds the changes that will be added, which saves writing them again."""
        self.base = base
        self.table = table
        self.is_in_place = base is not None and base.table.digest == table.digest
        allocate = Weights if allocator is None else allocator.allocate
        self._target = base if base is not None and self.is_in_place else allocate(table)
        self.selection = self._target.selection
        self._given = given
        self.owns_changes = given is None
        self._writer: ChangeWriter | None = None
        if self.is_in_place and given is None:
            footprint = self.selection.footprint
            on_spill = None if reserve is None else lambda file, size: reserve(file, size, footprint)
            budget = memory_budget(self.selection.size, allocator is not None and allocator.is_on_disk)
            self._writer = ChangeWriter(spill_folder, budget, None, on_spill)
        count = len(table.segments)
        self._in_base = np.full(count, NO_SEGMENT) if base is None else table.indices_in(base.table)
        self._hashes: dict[int, bytes] = {}
        self._checksums = np.zeros(count, np.uint64)
        self._is_updated = np.zeros(count, bool)
        self._passed_over: set[int] = set()

    def old(self, index: int) -> Array | None:
        """Return a uint8 view of the base's form of a segment, or None if the base lacks it."""
        at = int(self._in_base[index])
        if self.base is None or not self.base.has(at):
            return None
        return self.base.read(at)

    def old_rows(self, indices: Array) -> SegmentRows:
        """Return the base's form of these segments, for the kernels. Those that it lacks are `NOWHERE`."""
        rows: SegmentRows = self.table.rows[indices]
        rows[:, ADDRESS] = NOWHERE
        if self.base is not None:
            is_there = (self._in_base[indices] != NO_SEGMENT) & ~self.is_awaited(indices)
            rows[is_there, ADDRESS] = self.base.rows[self._in_base[indices[is_there]], ADDRESS]
        return rows

    def old_checksums(self, indices: Array) -> Array:
        """Return the checksums that the `old_rows` should have, with 0 for those that the base lacks."""
        checksums = np.zeros(len(indices), np.uint64)
        if self.base is not None:
            is_there = self.old_rows(indices)[:, ADDRESS] != NOWHERE
            checksums[is_there] = self.base.checksums[self._in_base[indices[is_there]]]
        return checksums

    def is_awaited(self, indices: Array) -> Array:
        """Return whether each of these segments is in the base's table, and the base does not have it."""
        if self.base is None or not self.base.hashes or (not self.base.missing and self.base.selection.share is None):
            return np.zeros(len(indices), bool)
        in_base = self._in_base[indices]
        is_missing = np.fromiter(map(self.base.missing.__contains__, in_base.tolist()), bool, len(indices))
        is_awaited: Array = is_missing | (in_base != NO_SEGMENT) & ~self.base.selection.mask[in_base]
        return is_awaited

    def decode(self, data: bytes, data_offset: int, frames: FrameRows, old: SegmentRows) -> BatchUpdate:
        """Decode a batch of frames and check their hashes. The arguments are those of `decode_batch`."""
        decoded = decode_batch(data, data_offset, frames, old, takes_checksums=True)
        update = self.prepare(frames[:, SEGMENT], decoded.digests, decoded.addresses, decoded.checksums)
        return update if self._writer is None else update._replace(changes=decoded.changes.copy())

    def prepare(self, indices: Array, digests: list[bytes], addresses: Array, checksums: Array) -> BatchUpdate:
        """Turn some segments' verified new bytes, which are at `addresses`, into an update."""
        if not self.is_in_place:
            self._target.fill_many(indices, addresses, checksums)
        return BatchUpdate(indices, digests, checksums)

    def add(self, update: BatchUpdate) -> None:
        if self._is_updated[update.indices].any():
            raise FormatError("a patch has two frames for one segment")
        self._hashes.update(zip(update.indices.tolist(), update.digests, strict=True))
        self._checksums[update.indices] = update.checksums
        self._is_updated[update.indices] = True
        if update.changes is not None:
            self.keep(update.changes)

    def keep(self, changes: ChangeBatch) -> None:
        """Copy changes for the commit, unless the draft has no use for them."""
        if self._writer is not None:
            self._writer.add(changes)

    def pass_over(self, indices: Array, digests: list[bytes]) -> Array:
        """Move on only the hashes of those of these segments that have not been added. They may still be added later.

        Returns whether each one is of the selection, and so will be missing unless it is added.
        """
        is_passed = ~self._is_updated[indices]
        self._hashes.update(compress(zip(indices.tolist(), digests, strict=True), is_passed.tolist()))
        is_needed: Array = is_passed & self.selection.mask[indices]
        self._passed_over.update(indices[is_needed].tolist())
        return is_needed

    def manifest(self) -> Manifest:
        """Return the new version's manifest. Every update must have been added."""
        if self.base is not None and self.is_in_place:
            carried = self.base.hashes
        else:
            old_hashes = [] if self.base is None else self.base.hashes
            carried = [b"" if at == NO_SEGMENT else old_hashes[at] for at in self._in_base.tolist()]
        hashes = list(map(self._hashes.get, range(len(carried)), carried))
        if not all(hashes):
            name = self.table.segments[hashes.index(b"")].entry.name
            raise MismatchError(f"a patch leaves out {name!r}, which the version before it lacks")
        return Manifest(self.table, hashes)

    def changes(self) -> ChangeSet | None:
        """Return the changes that lead from the base to this version, or None if the table changed."""
        if self._writer is not None:
            return self._writer.changes()
        return self._given if self.is_in_place else None

    def commit(self, manifest: Manifest, threads: int) -> Weights:
        """Finish the new weights and return them. In place this writes to the base, so nobody may be reading it."""
        target = self._target
        changes = self.changes()
        if changes is not None:
            write_rows(target.rows, [changes.rows(len(target.rows))], threads, with_checksums=False)
            np.copyto(target.checksums, self._checksums, where=self._is_updated)
            target.missing = {index for index in target.missing | self._passed_over if not self._is_updated[index]}
        else:
            for_each(self._carry_over, sorted(target.missing.difference(self._hashes)), threads)
            release_freed_memory()
        target.hashes = list(manifest.hashes)
        return target

    def _carry_over(self, index: int) -> None:
        if (old := self.old(index)) is not None:
            self._target.fill(index, old)
