"""Sending each rank's changes to the ranks that submit them to their owners."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from p2psync.client.distributed.ranks import Ranks
from p2psync.client.owners.assignment import PieceOrders
from p2psync.client.owners.merging import Fragment, OwnerChanges
from p2psync.client.owners.pieces import equal_runs
from p2psync.client.owners.spans import Span, changed_numbers
from p2psync.codec.changes import Change
from p2psync.codec.dtypes import Array, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.packing import Packed, pack, unpack
from p2psync.codec.rows import NOWHERE
from p2psync.errors import NetworkError
from p2psync.store.memory.changeset import ChangeSet

_MESSAGE_BYTES = 4 * SEGMENT_BYTES


class _Parcel(Packed, frozen=True):
    """One message from a rank to the rank that runs an owner."""

    fragments: list[Fragment]
    is_last: bool


class Router:
    """Turns one rank's spans into fragments of the table's segments, and exchanges them with the other ranks."""

    def __init__(self, ranks: Ranks, spans: Sequence[Span], orders: Sequence[PieceOrders], changes: ChangeSet) -> None:
        self._ranks = ranks
        self._orders = orders
        self._changes = changes
        self._by_owner: dict[int, list[tuple[Span, Array]]] = {}  # with a bool for each segment of the span's tensor
        for span in spans:
            if len(changed_numbers(span, changes)):
                self._sort(span)

    def exchange(self, routes: Sequence[tuple[int, int]], leaders: Sequence[int], own: OwnerChanges | None) -> None:
        """Each route is a rank and an owner. All ranks take them in one order, so none waits for another in a cycle.

        A rank that fails goes on with the exchange, and raises at its end.
        """
        me = self._ranks.rank
        errors: list[Exception] = []
        for sender, owner in routes:
            if sender == me and leaders[owner] == me:
                assert own is not None
                self._guarded(errors, self._keep, owner, own)
            elif sender == me:
                self._send(leaders[owner], owner, errors)
            elif leaders[owner] == me:
                assert own is not None
                self._receive(sender, own, errors)
        if errors:
            raise errors[0]

    def _sort(self, span: Span) -> None:
        bounds = span.held.segment_bounds()
        is_touched = (bounds[1:] > span.start) & (bounds[:-1] < span.stop)
        masks: dict[int, Array] = {}
        for portion in self._orders[span.piece].portions:
            if is_touched[portion.first : portion.stop].any():
                masks.setdefault(portion.owner, np.zeros(len(is_touched), np.bool_))[portion.first : portion.stop] = (
                    True
                )
        for owner, mask in masks.items():
            self._by_owner.setdefault(owner, []).append((span, mask))

    def _keep(self, owner: int, own: OwnerChanges) -> None:
        """Gives this rank's own owner its changes. Those of whole segments stay where they are in the spool."""
        for span, is_sent in self._by_owner.get(owner, []):
            first = span.first_whole_segment()
            if first is None:
                own.add(list(self._fragments(span, is_sent)))
                continue
            numbers = changed_numbers(span, self._changes)
            places = numbers - span.first_number + first
            segments = self._orders[span.piece].first_segment + places
            own.add_spooled(numbers[is_sent[places]], segments[is_sent[places]], span.old_address != NOWHERE)

    def _send(self, leader: int, owner: int, errors: list[Exception]) -> None:
        waiting: list[Fragment] = []

        def send_all() -> None:
            size = 0
            for span, is_sent in self._by_owner.get(owner, []):
                for fragment in self._fragments(span, is_sent):
                    waiting.append(fragment)
                    size += len(fragment.values) + len(fragment.positions or b"")
                    if size >= _MESSAGE_BYTES:
                        self._ranks.send_to(leader, pack(_Parcel(waiting, is_last=False)))
                        waiting.clear()
                        size = 0

        self._guarded(errors, send_all)
        self._ranks.send_to(leader, pack(_Parcel(waiting, is_last=True)))

    def _receive(self, sender: int, own: OwnerChanges, errors: list[Exception]) -> None:
        while True:
            parcel = unpack(self._ranks.receive_from(sender), _Parcel, "another rank's changes")
            self._guarded(errors, own.add, parcel.fragments)
            if parcel.is_last:
                return

    def _guarded(self, errors: list[Exception], work: Callable[..., None], *arguments: object) -> None:
        try:
            if not errors:
                work(*arguments)
        except NetworkError:
            raise  # the links are closed, so the other ranks raise too
        except Exception as error:
            errors.append(error)

    def _fragments(self, span: Span, is_sent: Array) -> Iterator[Fragment]:
        """Yields a span's changes, cut where the tensor's segments end."""
        first_segment = self._orders[span.piece].first_segment
        first_whole = span.first_whole_segment()
        bounds = span.held.segment_bounds()
        for number in changed_numbers(span, self._changes).tolist():
            place = number - span.first_number
            if first_whole is None:
                start = span.start + place * SEGMENT_BYTES
                cut = _cut_change(span, start, self._changes.read(number), bounds)
                yield from (replace(it, segment=first_segment + it.segment) for it in cut if is_sent[it.segment])
            elif is_sent[first_whole + place]:
                positions, values = self._changes.read(number)
                segment = first_segment + first_whole + place
                yield Fragment(
                    segment, None if positions is None else positions.tobytes(), values.tobytes(), is_only=True
                )


def _cut_change(span: Span, start: int, change: Change, bounds: Array) -> Iterator[Fragment]:
    """Cuts a change to the piece's bytes from `start` on. The fragments count segments from the tensor's first."""
    held = span.held
    if change.positions is None:
        stop = start + len(change.values)
        for place in range(bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop)):
            first, last = np.clip(bounds[place : place + 2], start, stop).tolist()
            if first < last:
                values = change.values[first - start : last - start].tobytes()
                yield Fragment(place, None, values, region=held.region, held_start=first)
        return
    width = layout_of(held.entry.dtype).width
    places, offsets = np.divmod(held.runs.in_tensor(start + change.positions.astype(np.int64) * width), SEGMENT_BYTES)
    for first, last in equal_runs(places):
        positions = (offsets[first:last] // width).astype(np.uint32)
        yield Fragment(int(places[first]), positions.tobytes(), change.values[first:last].tobytes())
