"""Giving each segment to an owner, and telling each rank what to send where."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from p2psync.client.owners.listings import Holder, Holders, JoinedListings
from p2psync.client.owners.pieces import HeldRegion, equal_runs
from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.packing import Packed
from p2psync.codec.rows import SIZE
from p2psync.codec.shares import OwnedRun, Share
from p2psync.codec.table import NO_SEGMENT, Entry, Table

NO_OWNER = -1

_NEARLY = 31 / 32  # of the most that any host holds of a segment; hosts with this much count as equal
_BLOCK_SEGMENTS = 16  # that go to one owner together, where any would do


class Portion(Packed, frozen=True):
    """Consecutive segments of a tensor, counted from its first, of which a rank sends its bytes to one owner."""

    first: int
    stop: int
    owner: int


class PieceOrders(Packed, frozen=True):
    """What a rank does with one of its pieces."""

    first_segment: int  # of the tensor, in the table
    portions: list[Portion]
    is_replica: bool = False  # another rank holds the same piece


class Assignment:
    """The owner of each segment of one table, and each rank's orders. It holds until some rank's listing changes.

    A segment goes to the owner whose ranks hold most of it, so that few changes cross hosts. Among equals it goes to
    the one that had it before, or else to the one that has least.
    """

    def __init__(
        self, joined: JoinedListings, owner_of_rank: Sequence[int], before: "Assignment | None", fixed: Array | None
    ) -> None:
        """`fixed` has the owner of each segment, if that is settled already."""
        self.joined = joined
        self.table = joined.table
        self._owner_of_rank = owner_of_rank
        self._count = max(owner_of_rank) + 1
        self.owners = self._choose_owners(owners_before(self.table, before)) if fixed is None else fixed
        self.orders = [[PieceOrders(0, []) for _ in listing.pieces] for listing in joined.listings]
        self._sent_bytes = [0] * len(owner_of_rank)
        for entry in self.table.entries:
            self._give_orders(entry, before)

    def share_of(self, owner: int) -> Share:
        table = self.table
        is_own = self.owners[: table.tensor_segments] == owner
        is_first = np.ones(len(is_own) + 1, np.bool_)
        is_first[1:-1] = (is_own[1:] != is_own[:-1]) | (np.diff(table.entry_numbers[: len(is_own)]) != 0)
        runs = []
        for first, stop in pairwise(np.flatnonzero(is_first).tolist()):
            if is_own[first]:
                number = table.entry_numbers[first]
                start = int(table.first_segments[number])
                runs.append(OwnedRun(table.entries[number].name, first - start, stop - start))
        return Share(None, tuple(runs), has_files=owner == 0, owners=self._count)

    def _choose_owners(self, before: Array) -> Array:
        table = self.table
        owners = np.zeros(len(table.segments), np.int64)  # the side files stay with the first
        open_runs: list[tuple[int, int, Array]] = []  # segments for which several owners would do, with those
        for entry in table.tensors.values():
            span = table.spans[entry]
            if not span:
                continue
            is_candidate = self._candidates(entry, self.joined.holders[entry])
            own = owners[span.start : span.stop]
            own[:] = np.where(is_candidate.sum(0) == 1, is_candidate.argmax(0), NO_OWNER)
            earlier = before[span.start : span.stop]
            stays = (earlier != NO_OWNER) & is_candidate[earlier, np.arange(len(span))]
            own[stays] = earlier[stays]
            if (own == NO_OWNER).any():
                changes = np.flatnonzero(np.diff(is_candidate, axis=1).any(0) | (np.diff(own) != 0)) + 1
                for first, stop in pairwise([0, *changes.tolist(), len(span)]):
                    if own[first] == NO_OWNER:
                        open_runs.append((span[first], span.start + stop, np.flatnonzero(is_candidate[:, first])))
        _share_out(owners, table.rows[:, SIZE], open_runs, self._count)
        return owners

    def _candidates(self, entry: Entry, holders: Holders) -> Array:
        """Returns, for each owner and segment of a tensor, whether that owner's ranks hold about the most of it."""
        held = np.zeros((self._count, -(-entry.size // SEGMENT_BYTES)), np.int64)
        for region, replicas in holders.items():
            held[list({self._owner_of_rank[it.rank] for it in replicas})] += np.diff(
                HeldRegion(entry, region).segment_bounds()
            )
        is_candidate: Array = held >= _NEARLY * held.max(0)
        return is_candidate

    def _give_orders(self, entry: Entry, before: "Assignment | None") -> None:
        span = self.table.spans[entry]
        owners = self.owners[span.start : span.stop]
        runs = equal_runs(owners)
        for region, replicas in self.joined.holders[entry].items():
            portions: dict[Holder, list[Portion]] = {holder: [] for holder in replicas}
            bounds = HeldRegion(entry, region).segment_bounds()
            for first, stop in runs:
                if size := int(bounds[stop] - bounds[first]):
                    portion = Portion(first, stop, int(owners[first]))
                    sender = self._sender(replicas, portion, HeldRegion(entry, region), before)
                    self._sent_bytes[sender.rank] += size
                    portions[sender].append(portion)
            for holder, own in portions.items():
                self.orders[holder.rank][holder.piece] = PieceOrders(span.start, own, len(replicas) > 1)

    def _sender(
        self, replicas: list[Holder], portion: Portion, piece: HeldRegion, before: "Assignment | None"
    ) -> Holder:
        """Chooses the rank that sent it before, or else the least busy, on the owner's own host if there is one."""
        if len(replicas) == 1:
            return replicas[0]
        earlier = [] if before is None else before.joined.holders.get(piece.entry, {}).get(piece.region, [])
        senders = {it.rank for it in earlier if before and portion in before.orders[it.rank][it.piece].portions}
        return min(
            replicas,
            key=lambda it: (
                self._owner_of_rank[it.rank] != portion.owner,
                it.rank not in senders,
                self._sent_bytes[it.rank],
            ),
        )


def owners_before(table: Table, before: Assignment | None) -> Array:
    """Returns the owner that each segment has had so far, or `NO_OWNER`."""
    if before is None:
        return np.full(len(table.segments), NO_OWNER)
    places = table.indices_in(before.table)
    return np.where(places == NO_SEGMENT, NO_OWNER, before.owners[places])


def standing_owners(table: Table, known: Array, count: int) -> Array:
    """Returns owners for a version that is read from disk, which should move no segment: the known ones, or any."""
    owners = known.copy()
    owners[table.tensor_segments :] = 0
    open_runs = [(first, stop, np.arange(count)) for first, stop in equal_runs(owners) if owners[first] == NO_OWNER]
    _share_out(owners, table.rows[:, SIZE], open_runs, count)
    return owners


def _share_out(owners: Array, sizes: Array, open_runs: list[tuple[int, int, Array]], count: int) -> None:
    """Gives each block of the open runs to that one of its candidates which has the fewest bytes so far."""
    is_owned = owners != NO_OWNER
    load = np.bincount(owners[is_owned], sizes[is_owned], count)
    for first, stop, candidates in open_runs:
        for start in range(first, stop, _BLOCK_SEGMENTS):
            block = slice(start, min(start + _BLOCK_SEGMENTS, stop))
            owner = candidates[load[candidates].argmin()]
            owners[block] = owner
            load[owner] += sizes[block].sum()
