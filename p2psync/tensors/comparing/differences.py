"""Coding the differences between two sets of tensors, some of which are on a device."""

from collections.abc import Generator
from contextlib import closing
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from p2psync.codec.batch_encoding import EncodedBatch, EncodeOptions, encode_batch
from p2psync.codec.change_batch import SEGMENT
from p2psync.codec.dtypes import Array
from p2psync.codec.pool import pipeline
from p2psync.codec.rows import (
    NOWHERE,
    START,
    ChangeRows,
    SegmentRows,
    address_of,
    at_addresses,
    copies_of,
    cut_into_batches,
)
from p2psync.codec.table import Table
from p2psync.tensors import device
from p2psync.tensors.comparing.packing import pack
from p2psync.tensors.comparing.slab_changes import QueuedChanges, SlabBounds, find_changes, one_behind, upload_bounds
from p2psync.tensors.comparing.slabs import Slab, cut_into_slabs
from p2psync.tensors.comparing.uploads import HostBytes, uploaded_slabs
from p2psync.tensors.tensor_source import TensorSource

_Place: TypeAlias = torch.device | Literal["host", "nowhere"]


class _Side(NamedTuple):
    """The old or the new form of each of the new table's entries."""

    places: list[_Place]
    tensors: dict[int, torch.Tensor]  # those on a device
    addresses: Array  # int64, for each segment; only those on the host mean anything


class _QueuedSlab(NamedTuple):
    """What is on its way to the host for one slab."""

    slab: Slab
    old_bytes: device.Download | None  # if they are on a device
    changes: QueuedChanges | None  # if the new bytes are


class DeviceDifferences:
    """Codes every segment of `new` against `old`, to the very frames that `encode_differences` gives.

    The new bytes are compared on their device, and only their changes reach the host. Hashing and coding need the old
    bytes too, so those come over a slab at a time. `p2psync.diff` makes one for each call. It owns the results.
    """

    def __init__(self, old: TensorSource, new: TensorSource, threads: int, options: EncodeOptions) -> None:
        """The sources need no copies of their tensors on a device."""
        self._table = new.table
        self._sources = old, new  # which keep the addresses valid
        self._old = _side_of(old, new.table)
        self._new = _side_of(new, new.table)
        self._dtypes = [new.described.structure.dtypes[number] for number in new.numbers.tolist()]
        self._threads = threads
        self._options = options
        self.frames = [b""] * len(new.table.segments)
        self.digests = [b""] * len(new.table.segments)

    def encode(self) -> None:
        """Fills `frames` and `digests`, which have an element for each segment."""
        places = list(zip(self._old.places, self._new.places, strict=True))
        for (old_place, new_place), slabs in cut_into_slabs(self._table.entries, places, device.SLAB_BYTES).items():
            with closing(self._queue_all(slabs, old_place, new_place)) as queued:
                for each in one_behind(queued):  # so the device works on one slab while the host codes the last
                    self._encode_slab(each, old_place)

    def _queue_all(self, slabs: list[Slab], old_place: _Place, new_place: _Place) -> Generator[_QueuedSlab, None, None]:
        if not isinstance(new_place, torch.device):
            for slab in slabs:
                has_download = isinstance(old_place, torch.device)
                old_bytes = device.Download(self._packed(self._old, slab)) if has_download else None
                yield _QueuedSlab(slab, old_bytes, None)
            return
        pairs = zip(slabs, upload_bounds(slabs, new_place), strict=True)
        if old_place == "nowhere":
            for slab, bounds in pairs:
                yield _QueuedSlab(slab, None, self._compare(slab, bounds, None))
        elif old_place == "host":
            with closing(uploaded_slabs(slabs, HostBytes(self._old.addresses), new_place, self._threads)) as uploads:
                for slab, bounds in pairs:
                    yield _QueuedSlab(slab, None, self._compare(slab, bounds, next(uploads)))
        else:
            for slab, bounds in pairs:
                yield self._queue_from_device(slab, bounds, new_place)

    def _queue_from_device(self, slab: Slab, bounds: SlabBounds, new_place: torch.device) -> _QueuedSlab:
        old = self._packed(self._old, slab)
        changes = self._compare(slab, bounds, old.to(new_place))
        return _QueuedSlab(slab, device.Download(old), changes)

    def _compare(self, slab: Slab, bounds: SlabBounds, old: torch.Tensor | None) -> QueuedChanges:
        return find_changes(slab, bounds, old, self._packed(self._new, slab))

    def _packed(self, side: _Side, slab: Slab) -> torch.Tensor:
        return pack(slab, side.tensors, self._dtypes)

    def _encode_slab(self, queued: _QueuedSlab, old_place: _Place) -> None:
        slab = queued.slab
        if queued.old_bytes is not None:
            old_addresses = address_of(queued.old_bytes.result()) + slab.offsets
        elif old_place == "host":
            old_addresses = self._old.addresses[slab.segments]
        else:
            old_addresses = np.array(NOWHERE)
        old_rows = at_addresses(self._table.rows[slab.segments], old_addresses)
        changes = self._change_rows(queued, old_rows)

        def encode(batch: slice) -> tuple[slice, EncodedBatch]:
            return batch, encode_batch(slab.segments[batch], old_rows[batch], changes[batch], self._options)

        def keep(result: tuple[slice, EncodedBatch]) -> None:
            batch, encoded = result
            for index, frame, digest in zip(
                slab.segments[batch].tolist(), encoded.frames, encoded.digests, strict=True
            ):
                self.frames[index] = frame
                self.digests[index] = digest

        pipeline(encode, cut_into_batches(slab.sizes), keep, self._threads)

    def _change_rows(self, queued: _QueuedSlab, old_rows: SegmentRows) -> ChangeRows:
        """Returns a change for each of the slab's segments. They are valid while `queued` lives."""
        slab = queued.slab
        if queued.changes is None:
            return copies_of(at_addresses(old_rows, self._new.addresses[slab.segments]))
        batch, _ = queued.changes.result()
        rows = copies_of(old_rows)  # for those that have not changed
        rows[slab.segments.searchsorted(batch.slots[:, SEGMENT])] = batch.rows()  # a table is in a slab's order
        return rows


def _side_of(source: TensorSource, table: Table) -> _Side:
    described = source.described
    places: list[_Place] = []
    tensors = {}
    firsts = np.full(len(table.entries), NOWHERE, np.int64)
    for index, entry in enumerate(map(source.table.counterpart, table.entries)):
        if entry is None:
            places.append("nowhere")
            continue
        number = described.structure.numbers[entry.name]
        if described.is_on_device[number]:
            places.append(described.devices[number])
            tensors[index] = described.tensors[number]
        else:
            places.append("host")
            firsts[index] = address_of(source.whole(entry))
    return _Side(places, tensors, firsts[table.entry_numbers] + table.rows[:, START])
