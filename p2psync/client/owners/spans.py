"""Comparing a rank's pieces with the last version: with its owner's copy where that has the bytes, or else its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import call
from typing import TYPE_CHECKING

import numpy as np

from p2psync.client.owners.assignment import PieceOrders
from p2psync.client.owners.pieces import HeldRegion, LivePiece, lane_dtype
from p2psync.client.owners.spool import Spool
from p2psync.codec.change_batch import SEGMENT, ChangeBatch
from p2psync.codec.checksum import checksum
from p2psync.codec.dtypes import BITS, Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.nonfinite import find_nonfinite
from p2psync.codec.pool import pipeline
from p2psync.codec.rows import ADDRESS, NOWHERE, START, address_of, at_addresses
from p2psync.codec.table import Entry
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.weights import MappedWeights
from p2psync.tensors.capturing.entry_run import EntryRun
from p2psync.tensors.capturing.host_comparing import FoundChanges, HostComparer, HostTask
from p2psync.tensors.capturing.items import DeviceTensor, HostItem

if TYPE_CHECKING:
    from p2psync.tensors.capturing.device_baseline import DeviceBaseline


@dataclass(frozen=True)
class Span:
    """Consecutive bytes of one piece, which are compared as one flat tensor."""

    piece: int  # in the rank's listing
    held: HeldRegion
    start: int  # in the piece
    stop: int
    first_number: int  # in the spool, of the change to its first MiB
    old_address: int  # `NOWHERE` if it is sent whole
    is_private: bool  # the rank keeps a copy of it

    @property
    def count(self) -> int:
        return -(-(self.stop - self.start) // SEGMENT_BYTES)

    @property
    def key(self) -> tuple[HeldRegion, int, int]:
        return self.held, self.start, self.stop

    @property
    def entry(self) -> Entry:
        dtype = lane_dtype(self.held.entry)
        name = f"{self.held.entry.name} {self.piece} {self.start}"
        return Entry(name, dtype, ((self.stop - self.start) * 8 // BITS[dtype],))

    def first_whole_segment(self) -> int | None:
        """Returns which of the tensor's segments it starts with, if it is a run of whole ones."""
        start = self.held.runs.start_if_unbroken(slice(self.start, self.stop))
        if start is None or start % SEGMENT_BYTES:
            return None
        stop = start + self.stop - self.start
        return None if stop % SEGMENT_BYTES and stop != self.held.entry.size else start // SEGMENT_BYTES


class OwnersCopy:
    """The last version's segments that a rank's owner has, while the rank holds a lease on them."""

    def __init__(self, weights: MappedWeights | None, present: Array) -> None:
        self._weights = weights
        self._present = present

    def read(self, entry: Entry, start: int, stop: int) -> Array | None:
        """Returns a view of these bytes of a tensor, if the owner has them all."""
        weights = self._weights
        own = None if weights is None else weights.table.counterpart(entry)
        if weights is None or own is None:
            return None
        first = weights.table.spans[own].start
        if not self._present[first + start // SEGMENT_BYTES : first - (-stop // SEGMENT_BYTES)].all():
            return None
        return weights.read_whole(own)[start:stop]


class PrivateCopies:
    """A rank's copies of what it cannot compare with its owner's: the bytes of other owners, and scattered ones."""

    def __init__(self) -> None:
        self._copies: dict[tuple[HeldRegion, int, int], tuple[Array, int]] = {}  # each with its checksum

    @property
    def size(self) -> int:
        return sum(len(content) for content, _ in self._copies.values())

    def clear(self) -> None:
        self._copies.clear()

    def find(self, held: HeldRegion, start: int, stop: int) -> Array | None:
        """Returns a copy unless it has been damaged, since a change that undid the damage would be missed."""
        content, expected = self._copies.get((held, start, stop), (None, 0))
        return content if content is not None and checksum(content, 0) == expected else None

    def update(self, spans: Sequence[Span], changes: ChangeSet) -> None:
        """Brings the copies of these spans up to date, and drops all others."""
        self._copies = {span.key: self._copies[span.key] for span in spans if span.old_address != NOWHERE}
        for span in spans:
            content = (
                self._copies[span.key][0] if span.key in self._copies else np.empty(span.stop - span.start, np.uint8)
            )
            for number in changed_numbers(span, changes).tolist():
                changes.read(number).write_to(content[(number - span.first_number) * SEGMENT_BYTES :][:SEGMENT_BYTES])
            self._copies[span.key] = content, checksum(content, 0)


def changed_numbers(span: Span, changes: ChangeSet) -> Array:
    first, stop = changes.segments.searchsorted([span.first_number, span.first_number + span.count])
    return changes.segments[first:stop]


class SpanComparer:
    """Cuts a rank's pieces into spans, as their orders say, and puts what has changed in each into the spool.

    A piece with no orders is new. Nobody knows yet where it will go, so all of it is kept.
    """

    def __init__(
        self,
        spool: Spool,
        owner: int,
        old: OwnersCopy,
        copies: PrivateCopies | None,
        baseline: "DeviceBaseline",
        threads: int,
    ) -> None:
        self._spool = spool
        self._owner = owner
        self._old = old
        self._copies = copies
        self._baseline = baseline
        self._threads = threads
        self._host = HostComparer(None)
        self.spans: list[Span] = []
        self._found: list[tuple[Array, Array, Array]] = []  # numbers, their lanes changed, and if not finite

    def add(self, pieces: Sequence[tuple[int, LivePiece, PieceOrders | None]]) -> None:
        """Compares a batch. Each piece comes with its number in the listing."""
        on_host = []
        on_device = []
        for number, (held, source), orders in pieces:
            spans = list(self._spans_of(number, held, orders))
            self.spans += spans
            if isinstance(source, DeviceTensor):
                on_device += [(span, source) for span in spans]
            elif spans:
                on_host.append((spans, source))

        def tasks() -> Iterator[HostTask]:
            for spans, source in on_host:
                item = source()
                for span in spans:
                    yield from self._host.tasks_for_item(_item_for(span, item), span.first_number, span.old_address)
            yield from self._host.remaining_tasks()

        pipeline(call, tasks(), self._take, self._threads)
        if on_device:
            self._compare_on_device(on_device)

    def findings(self) -> tuple[list[str], int]:
        """Returns the tensors that have gained a NaN or an infinity, and how many fp32 values have changed."""
        if not self._found:
            return [], 0
        numbers, lanes_changed, is_nonfinite = map(np.concatenate, zip(*self._found, strict=True))
        places = np.array([span.first_number for span in self.spans]).searchsorted(numbers, "right") - 1
        is_fp32 = np.array([span.held.entry.dtype == "F32" for span in self.spans])
        names = [self.spans[place].held.entry.name for place in np.unique(places[is_nonfinite]).tolist()]
        return names, int(lanes_changed[is_fp32[places]].sum())

    def _spans_of(self, number: int, held: HeldRegion, orders: PieceOrders | None) -> Iterator[Span]:
        def span(start: int, stop: int, old: Array | None, is_private: bool) -> Span:
            first = self._spool.take_numbers(-(-(stop - start) // SEGMENT_BYTES))
            return Span(number, held, start, stop, first, NOWHERE if old is None else address_of(old), is_private)

        if orders is None and held.size:
            yield span(0, held.size, None, is_private=False)
        for portion in [] if orders is None else orders.portions:
            own = held.runs.within(portion.first * SEGMENT_BYTES, portion.stop * SEGMENT_BYTES)
            in_tensor = held.runs.start_if_unbroken(own)
            if portion.owner == self._owner and in_tensor is not None:
                shift = own.start - in_tensor
                for start, stop in _cut_at_whole_segments(held.entry, in_tensor, own.stop - shift):
                    yield span(start + shift, stop + shift, self._old.read(held.entry, start, stop), is_private=False)
            elif self._copies is None:
                yield span(own.start, own.stop, None, is_private=False)
            else:
                yield span(own.start, own.stop, self._copies.find(held, own.start, own.stop), is_private=True)

    def _take(self, results: list[FoundChanges]) -> None:
        for found in results:
            compared = found.compared
            self._record(compared.changes, found.segments, compared.lanes_changed, compared.is_nonfinite)
            self._host.recycle(found)

    def _record(self, changes: ChangeBatch, numbers: Array, lanes_changed: Array, is_nonfinite: Array) -> None:
        self._spool.add(changes, numbers)
        self._found.append((numbers.copy(), lanes_changed.copy(), is_nonfinite.copy()))

    def _compare_on_device(self, pairs: list[tuple[Span, DeviceTensor]]) -> None:
        spans = [span for span, _ in pairs]
        run = EntryRun([span.entry for span in spans])
        firsts = np.array([span.old_address for span in spans], np.int64)[run.entry_numbers]
        old = at_addresses(run.rows, np.where(firsts == NOWHERE, NOWHERE, firsts + run.rows[:, START]))
        numbers = (
            np.array([span.first_number for span in spans])[run.entry_numbers] + run.rows[:, START] // SEGMENT_BYTES
        )
        flat = {id(source): source.tensor.detach().reshape(-1) for _, source in pairs}
        tensors = [flat[id(it)][span.start // it.dtype.itemsize : span.stop // it.dtype.itemsize] for span, it in pairs]
        dtypes = [source.dtype for _, source in pairs]
        # An owner's memory has holes, which pinning would fill, so the old bytes go to the device through a buffer.
        compared = self._baseline.compare(run.entries, tensors, dtypes, lambda _: old[:, ADDRESS], lambda _: False)
        for changes, lanes_changed in compared:
            own = changes.slots[:, SEGMENT]
            self._record(
                changes, numbers[own], lanes_changed, find_nonfinite(old[own], changes.rows(), run.nonfinite_bits[own])
            )


def _item_for(span: Span, whole: HostItem) -> HostItem:
    return HostItem(span.entry, lambda start, size: whole.read(span.start + start, size), whole.is_transient)


def _cut_at_whole_segments(entry: Entry, start: int, stop: int) -> list[tuple[int, int]]:
    """Cuts a range of a tensor into a run of whole segments, and any ends of segments before and after that."""
    first = min(start + -start % SEGMENT_BYTES, stop)
    last = stop if stop == entry.size else max(stop - stop % SEGMENT_BYTES, first)
    return list(pairwise(sorted({start, first, last, stop})))
