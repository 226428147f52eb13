"""The next version, built and verified beside the weights that readers see."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from p2psync.codec.bulk import write_rows
from p2psync.codec.changes import Change
from p2psync.codec.checksum import checksum
from p2psync.codec.dtypes import Array
from p2psync.codec.frames import Codec, Frame, open_frame
from p2psync.codec.manifest import Manifest
from p2psync.codec.pool import for_each
from p2psync.codec.table import Table
from p2psync.errors import MismatchError
from p2psync.store.memory.changeset import ChangeSet, ChangeSlot, ChangeWriter, memory_budget
from p2psync.store.memory.weights import Weights
from p2psync.system.files import RawFile

# Reserves disk space for a spill, or raises. It takes the file, its size to be, and the model's size.
ReserveSpill: TypeAlias = Callable[[RawFile, int, int], None]


class SegmentUpdate(NamedTuple):
    """What one segment becomes in a draft."""

    segment: int
    digest: bytes
    change: Change | None  # None where the base lacks the segment, so that only its hash moves on
    checksum: int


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
    ) -> None:
        """`given` already holds the changes that will be added, which saves writing them again."""
        self.base = base
        self.table = table
        self.is_in_place = base is not None and base.table.digest == table.digest
        self._target = base if base is not None and self.is_in_place else Weights(table)
        self._given = given
        self.owns_changes = given is None
        self._writer: ChangeWriter | None = None
        if self.is_in_place and given is None:
            on_spill = None if reserve is None else lambda file, size: reserve(file, size, table.size)
            self._writer = ChangeWriter(spill_folder, memory_budget(table.size), None, on_spill)
        self._slots: dict[int, ChangeSlot] = {}
        self._hashes: dict[int, bytes] = {}
        self._checksums: dict[int, int] = {}

    def old(self, index: int) -> Array | None:
        """Return a uint8 view of the base's form of a segment, or None if the base lacks it."""
        at = self._index_in_base(index)
        if self.base is None or at is None or at in self.base.missing:
            return None
        return self.base.read(at)

    def is_intact(self, index: int) -> bool:
        """Whether the old segment, which must exist, still has its checksum."""
        at = self._index_in_base(index)
        assert self.base is not None and at is not None
        return checksum(self.base.read(at), self.table.segments[index].start) == self.base.checksums[at]

    def decode(self, frame: Frame) -> SegmentUpdate:
        """Decode a frame and check its hash. A sparse frame is passed over if its old segment has not arrived."""
        index = frame.segment
        old = self.old(frame.segment)
        if old is None and frame.codec is not Codec.DENSE and self._index_in_base(index) is not None:
            return SegmentUpdate(index, frame.digest, None, 0)
        change, new = open_frame(frame, self.table.segments[index], old)
        return self.prepare(index, frame.digest, change, new)

    def prepare(self, index: int, digest: bytes, change: Change, new: Array) -> SegmentUpdate:
        """Turn a segment's verified new bytes, and the change that leads to them, into an update."""
        if not self.is_in_place:
            self._target.fill(index, new)
            return SegmentUpdate(index, digest, change, self._target.checksums[index])
        if change.positions is not None and change.nbytes >= len(new):
            change = Change(None, new.copy())  # the whole segment is smaller
        return SegmentUpdate(index, digest, change, checksum(new, self.table.segments[index].start))

    def add(self, update: SegmentUpdate) -> None:
        self._hashes[update.segment] = update.digest
        if update.change is not None:
            self._checksums[update.segment] = update.checksum
            if self._writer is not None:
                self._slots[update.segment] = self._writer.append(update.change)

    def manifest(self) -> Manifest:
        """Return the new version's manifest. Every update must have been added."""
        hashes = []
        for index, segment in enumerate(self.table.segments):
            if index in self._hashes:
                hashes.append(self._hashes[index])
            elif self.base is not None and (at := self._index_in_base(index)) is not None:
                hashes.append(self.base.hashes[at])
            else:
                raise MismatchError(f"a patch leaves out {segment.entry.name!r}, which the version before it lacks")
        return Manifest(self.table, hashes)

    def changes(self) -> ChangeSet | None:
        """Return the changes that lead from the base to this version, or None if the table changed."""
        if self._writer is not None:
            return ChangeSet(self._writer.file, self._slots)
        return self._given if self.is_in_place else None

    def commit(self, manifest: Manifest, threads: int) -> Weights:
        """Finish the new weights and return them. In place this writes to the base, so nobody may be reading it."""
        target = self._target
        changes = self.changes()
        if changes is not None:
            write_rows(target.rows, [changes.rows(len(target.rows))], threads, with_checksums=False)
            for index, value in self._checksums.items():
                target.checksums[index] = value
            target.missing = target.missing.union(self._hashes).difference(self._checksums)
        else:
            for_each(self._carry_over, sorted(target.missing.difference(self._hashes)), threads)
        target.hashes = list(manifest.hashes)
        return target

    def _carry_over(self, index: int) -> None:
        if (old := self.old(index)) is not None:
            self._target.fill(index, old)

    def _index_in_base(self, index: int) -> int | None:
        if self.is_in_place:
            return index
        return None if self.base is None else self.base.table.index_of(self.table.segments[index])
