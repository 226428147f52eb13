"""Planning and making the writes with which `p2psync.apply` patches a mapping of tensors in place."""

from collections.abc import Sequence

import numpy as np
import torch

from p2psync.codec import bulk
from p2psync.codec.change_batch import OFFSET, SEGMENT, ChangeBatch, joined_slots, rows_at
from p2psync.codec.dtypes import Array, ByteArray
from p2psync.codec.rows import COUNT, SIZE, START, ChangeRows, address_of, at_addresses, copies_of
from p2psync.codec.table import Entry, Source, Table
from p2psync.errors import MismatchError, NoRoomError
from p2psync.tensors import device, views
from p2psync.tensors.tensor_source import TensorSource
from p2psync.tensors.writing.backends import Backend, backend_for, routes_of
from p2psync.tensors.writing.extents import Extents
from p2psync.tensors.writing.live_checks import check_writable, mark_changed

_NO_TENSOR = -1
_PARTLY_WRITTEN = "the device ran out of memory, and the patch is partly written: load the old weights again"


class PatchPlan:
    """Every write of one patch, worked out and checked before the first is made.

    The constructor raises for all that could go wrong, takes the scratch memory on any device, and changes no live
    tensor. `write` may be repeated. The changes have been verified against the patch's hashes, so unlike `ModelWriter`
    this takes no checksums afterwards. The caller puts `added` into its mapping, and takes `removed` out.
    """

    def __init__(
        self, live: TensorSource, old_bytes: Source, old_table: Table, new_table: Table, batches: Sequence[ChangeBatch]
    ) -> None:
        """`old_bytes` reads `live`. The tables are the patch's, and `batches` has the changes to the new one."""
        self._live = live.described
        self._live_table = live.table
        self._old_bytes = old_bytes
        self._old_table = old_table
        self._new_table = new_table
        self._batches = batches  # which the rows point into
        self._changes = _row_for_each_segment(batches, len(new_table.segments))
        self.removed: list[str] = []
        self.added: dict[str, torch.Tensor] = {}  # new CPU tensors, or live ones under a new tied name
        # For each of the new table's entries, the number of the live tensor that needs only its changes.
        self._bases = np.full(len(new_table.entries), _NO_TENSOR)
        self._copies: list[tuple[int, Entry, ByteArray]] = []  # any other live tensors, with all their new bytes
        self._planned: dict[int, Entry] = {}  # by the number of a live tensor's first name, what it will hold
        if live.table.tensors == new_table.tensors and live.table.ties == new_table.ties:
            self._bases[: len(live.numbers)] = live.numbers
        else:
            names = self._live.structure.names
            self.removed = [name for name in names if old_table.tensor(name) and not new_table.tensor(name)]
            for entry in new_table.tensors.values():
                self._plan(entry)
        extents, changes = self._writes()
        self._written = extents.tensors[extents.firsts()]
        check_writable(self._live, self._written, self._live.structure.names)
        self._backends = self._backends_for(extents, changes)

    def write(self, threads: int) -> None:
        mark_changed(self._live, self._written)
        try:
            self._write(threads)
        except NoRoomError:  # the scratch memory is held, but CUDA itself may need more, as to load a kernel
            torch.cuda.empty_cache()
            try:
                self._write(threads)
            except NoRoomError as error:
                raise NoRoomError(_PARTLY_WRITTEN) from error

    def _write(self, threads: int) -> None:
        with device.needing_memory("apply a patch"):
            for backend in self._backends:
                backend.write(threads)

    def _plan(self, entry: Entry) -> None:
        """Gives a tensor to each name of `entry`: the live one if that fits, and otherwise one that they share."""
        numbers = self._live.structure.numbers
        shared: torch.Tensor | None = None
        for name in self._new_table.names_of(entry.name):
            if _fits(self._live_table, name, entry):
                if shared is None:
                    shared = self._live.tensors[numbers[name]].detach()
                self._plan_write(name, entry)
                continue
            if name not in numbers and _fits(self._old_table, name, entry):
                continue  # a tied name that the caller left out
            if shared is None:
                shared = views.empty_for(entry)
                self._fill_with_new_bytes(views.bytes_of(shared), entry)
            self.added[name] = shared

    def _plan_write(self, name: str, entry: Entry) -> None:
        number = self._live.structure.numbers[name]
        first = self._live.ties.get(number, number)
        planned = self._planned.get(first)
        if planned is not None:
            if planned != entry and not np.array_equal(self._new_bytes(planned), self._new_bytes(entry)):
                raise MismatchError(f"{planned.name!r} and {name!r} are tied here, and the patch makes them differ")
            return
        self._planned[first] = entry
        if name == entry.name:  # what the changes were verified against
            self._bases[self._new_table.numbers[entry]] = number
        else:
            self._copies.append((number, entry, self._new_bytes(entry)))

    def _new_bytes(self, entry: Entry) -> ByteArray:
        content = np.empty(entry.size, np.uint8)
        self._fill_with_new_bytes(content, entry)
        return content

    def _fill_with_new_bytes(self, content: ByteArray, entry: Entry) -> None:
        """Sets `content` to all of a tensor's bytes after the patch."""
        span = self._new_table.spans[entry]
        rows = self._rows_in(content, entry)
        bases = [name for name in self._old_table.names_of(entry.name) if _fits(self._live_table, name, entry)]
        if bases:
            base = self._live_table.tensor(entry.name if entry.name in bases else bases[0])
            assert base is not None
            for index, start in zip(self._live_table.spans[base], rows[:, START].tolist(), strict=True):
                old = self._old_bytes.read(index)
                content[start : start + len(old)] = old
        bulk.write_rows(rows, [self._changes[span.start : span.stop]], threads=1, with_checksums=False)

    def _rows_in(self, content: ByteArray, entry: Entry) -> Array:
        """Returns the rows of an entry's segments, where `content` holds them."""
        span = self._new_table.spans[entry]
        rows = self._new_table.rows[span.start : span.stop]
        return at_addresses(rows, address_of(content) + rows[:, START])

    def _writes(self) -> tuple[Extents, ChangeRows]:
        """Returns the extents of live tensors that change, and the change to each."""
        bases = self._bases[self._new_table.entry_numbers]
        is_written = (bases != _NO_TENSOR) & (self._changes[:, COUNT] > 0)
        tensors = [bases[is_written]]
        segments = [self._new_table.rows[is_written]]
        changes = [self._changes[is_written]]
        for number, entry, content in self._copies:
            rows = self._rows_in(content, entry)
            tensors.append(np.full(len(rows), number))
            segments.append(rows)
            changes.append(copies_of(rows))
        rows = np.concatenate(segments)
        return Extents(np.concatenate(tensors), rows[:, START], rows[:, SIZE], rows[:, START]), np.concatenate(changes)

    def _backends_for(self, extents: Extents, changes: ChangeRows) -> list[Backend]:
        routes = routes_of(self._live)[extents.tensors]
        backends = []
        for route in set(routes.tolist()):
            is_chosen = routes == route
            backends.append(backend_for(route, self._live, extents.select(is_chosen), [changes[is_chosen]]))
        return backends


def _row_for_each_segment(batches: Sequence[ChangeBatch], segments: int) -> ChangeRows:
    slots = joined_slots([batch.slots for batch in batches])
    addresses = np.array([address_of(batch.data) for batch in batches], np.int64)
    slots[:, OFFSET] += addresses.repeat([len(batch.slots) for batch in batches])
    rows = np.zeros((segments, 4), np.int64)
    rows[slots[:, SEGMENT]] = rows_at(slots, 0)
    return rows


def _fits(table: Table, name: str, entry: Entry) -> bool:
    """Whether `table` has a tensor of this name from which `entry` can be patched."""
    return table.counterpart(Entry(name, entry.dtype, entry.shape)) is not None
