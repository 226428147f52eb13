"""Joining what the ranks hold into one version's table, and refusing gaps and conflicts."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from p2psync.checkpoint.ties import HEAD, with_implied_head
from p2psync.client.owners.pieces import FINGERPRINT_BYTES, HeldRegion
from p2psync.codec.packing import Packed
from p2psync.codec.table import Entry, Table
from p2psync.errors import UsageError
from p2psync.tensors.sharding.regions import Region


class Listing(Packed, frozen=True):
    """All that one rank brings to a version."""

    pieces: list[HeldRegion]
    ties: dict[str, str]

    @property
    def is_empty(self) -> bool:
        return all(piece.entry.is_file for piece in self.pieces)


class Holder(NamedTuple):
    """A rank, counted within the publisher's group, and the number of a piece in its listing."""

    rank: int
    piece: int


Holders = dict[Region | None, list[Holder]]  # of each distinct piece of one entry


class JoinedListings:
    """One version's table, and who holds each piece of each entry. The constructor raises `UsageError`."""

    def __init__(self, listings: Sequence[Listing], members: Sequence[int], config: bytes | None) -> None:
        """`members` has the number by which the job knows each rank."""
        self.listings = listings
        self._members = members
        self._ties = self._joined_ties()
        self._tie_head(config)
        entries: dict[tuple[bool, str], tuple[Entry, int]] = {}
        self.holders: dict[Entry, Holders] = defaultdict(lambda: defaultdict(list))
        for rank, listing in enumerate(listings):
            for number, piece in enumerate(listing.pieces):
                entry = self.stored_entry(piece.entry)
                known, first = entries.setdefault((entry.is_file, entry.name), (entry, rank))
                if known != entry:
                    found = (
                        f"{known.describe()} on {self._ranks([first])}, and {entry.describe()} on {self._ranks([rank])}"
                    )
                    raise UsageError(f"the ranks disagree: {entry.name!r} is {found}")
                if piece.size:
                    self.holders[entry][piece.region].append(Holder(rank, number))
        if all(is_file for is_file, _ in entries):
            raise UsageError("there are no tensors to publish")
        self.table = Table([entry for entry, _ in entries.values()], self._ties)
        for entry, first in entries.values():
            self._check_tiling(entry, first)

    def stored_entry(self, entry: Entry) -> Entry:
        """One rank may hold by its second name a tensor that another has tied."""
        return entry if entry.is_file or entry.name not in self._ties else replace(entry, name=self._ties[entry.name])

    def check_replicas(self, fingerprints: Sequence[bytes]) -> None:
        """Raises if ranks that hold one piece hold different values. Each rank gives a fingerprint for each piece."""

        def fingerprint(holder: Holder) -> bytes:
            return fingerprints[holder.rank][FINGERPRINT_BYTES * holder.piece :][:FINGERPRINT_BYTES]

        for entry, holders in self.holders.items():
            for first, *others in holders.values():
                if other := next((it for it in others if fingerprint(it) != fingerprint(first)), None):
                    raise UsageError(
                        f"{self._ranks([first.rank, other.rank])} hold different values of {entry.name!r}: give each "
                        "tensor its name in the whole model, and each part of one as a p2psync.Slice. Of a tensor that "
                        "is meant to differ, pass only one rank's"
                    )

    def check_nothing_vanished(self, before: Table, earlier: "JoinedListings | None") -> None:
        """Raises if a name of the last version is gone, and a rank that may have held it has brought nothing."""
        empty = [rank for rank, listing in enumerate(self.listings) if listing.is_empty]
        for entry in before.tensors.values() if empty and before is not self.table else []:
            if self.table.tensor(entry.name) is None:
                held_by = None if earlier is None or entry not in earlier.holders else earlier.ranks_holding(entry)
                if culprits := [rank for rank in empty if held_by is None or rank in held_by]:
                    raise UsageError(
                        f"{entry.name!r} would vanish from the weights, as {self._ranks(culprits)} brought no tensors: "
                        "every rank must pass what it holds"
                    )

    def ranks_holding(self, entry: Entry) -> set[int]:
        return {holder.rank for holder in chain.from_iterable(self.holders[entry].values())}

    def _joined_ties(self) -> dict[str, str]:
        ties: dict[str, tuple[str, int]] = {}
        for rank, listing in enumerate(self.listings):
            for alias, name in listing.ties.items():
                known, first = ties.setdefault(alias, (name, rank))
                if known != name or name in ties:
                    ranks = self._ranks([first, rank] if known != name else [ties[name][1], rank])
                    raise UsageError(f"{ranks} tie {alias!r} differently: give tied tensors in one order on every rank")
        return {alias: name for alias, (name, _) in ties.items()}

    def _tie_head(self, config: bytes | None) -> None:
        """Under pipeline parallelism, a tied head is a tensor of its own on the last stage."""
        heads = {rank for rank, it in enumerate(self.listings) for piece in it.pieces if piece.entry.name == HEAD}
        if not heads or HEAD in self._ties:
            return
        entries = {
            piece.entry.name: piece.entry for it in self.listings for piece in it.pieces if not piece.entry.is_file
        }
        head = entries.pop(HEAD)
        embedding = with_implied_head(Table(entries.values()), config).ties.get(HEAD)
        if embedding is not None and replace(head, name=embedding) == entries[embedding]:
            beside = (piece.entry.name for rank in heads for piece in self.listings[rank].pieces)
            if embedding not in beside:
                self._ties[HEAD] = embedding

    def _check_tiling(self, entry: Entry, listed_by: int) -> None:
        holders = self.holders[entry]
        if not entry.size or list(holders) == [None]:
            return
        regions = list(holders)
        fault = _fault_in(tuple(regions))
        if fault is None:
            return
        if isinstance(fault, str):
            ranks = self._ranks(sorted(self.ranks_holding(entry) or {listed_by}))
            raise UsageError(f"no rank holds {entry.name!r}{fault}: only {ranks} brought any of it")
        ranks = self._ranks([holders[regions[number]][0].rank for number in fault])
        raise UsageError(
            f"the parts of {entry.name!r} on {ranks} overlap: two parts must be the same, or share nothing"
        )

    def _ranks(self, ranks: Sequence[int]) -> str:
        *others, last = [str(self._members[rank]) for rank in dict.fromkeys(ranks)]
        return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


@lru_cache(1024)  # a model's layers repeat a few shapes
def _fault_in(regions: tuple[Region | None, ...]) -> str | tuple[int, int] | None:
    """Returns None if the regions tile their tensor, or the place of a gap, or the numbers of two that overlap."""
    boxes = [region for region in regions if region is not None]
    if len(boxes) < len(regions):
        return 0, regions.index(None) or 1
    if not boxes:
        return ""
    shape = boxes[0].shape
    # The regions' edges cut the tensor into a grid, each of whose cells must have one holder.
    edges = [
        np.unique([0, size, *(edge for box in boxes for span in box.ranges[axis] for edge in span)])
        for axis, size in enumerate(shape)
    ]
    holder = np.full([len(each) - 1 for each in edges], -1)
    for number, box in enumerate(boxes):
        axes = zip(edges, box.ranges, strict=True)
        cells = np.ix_(
            *(np.concatenate([np.arange(*each.searchsorted(span)) for span in spans]) for each, spans in axes)
        )
        if (earlier := int(holder[cells].max())) >= 0:
            return earlier, number
        holder[cells] = number
    gaps = np.argwhere(holder < 0)
    if not len(gaps):
        return None
    return "[" + ", ".join(f"{each[at]}:{each[at + 1]}" for each, at in zip(edges, gaps[0], strict=True)) + "]"
