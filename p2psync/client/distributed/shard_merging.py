"""The first rank's side of `publish`: the ranks' shards become changes to whole tensors, a slab at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from p2psync.client.distributed.merged_segments import ComparedSegment, compare_segment, segment_by_segment
from p2psync.client.distributed.ranks import Ranks
from p2psync.client.distributed.shard_changes import MAXIMA, SLAB_BYTES, ListedTensor, ShardSender, SlabChanges
from p2psync.codec.changes import Change
from p2psync.codec.checksum import MODULUS
from p2psync.codec.dtypes import Array, as_bytes, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Entry
from p2psync.errors import UsageError
from p2psync.ipc.lease import Lease
from p2psync.tensors.capturing.items import CaptureItem, DeviceItems, ShardItem, joined_maxima
from p2psync.tensors.sharding.regions import Region, Runs, runs_of

_Owners = dict[Region, int]  # the rank that sends each shard of a tensor


class ShardMerger:
    """Asks every rank's `ShardSender` for its changes, and merges them for the capture of one version.

    It holds only the slabs that have arrived and are not merged yet, and never a whole tensor. `RankPublisher` makes
    one on the first rank, for each `publish`.
    """

    def __init__(self, ranks: Ranks, own: ShardSender, lease: Lease) -> None:
        self._ranks = ranks
        self._own = own
        self._lease = lease
        self._arrived: list[deque[SlabChanges]] = []

    def batches(self, config: bytes | None, are_copies_current: bool) -> Iterator[Iterable[CaptureItem]]:
        """Yield the version's batches. Each must be captured whole before the next is asked for."""
        arguments = config, are_copies_current
        self._ranks.ask_all("begin", type(None), partial(self._own.begin, *arguments), *arguments)
        while (listings := self._agreed_listings()) is not None:
            if listings[0] == {MAXIMA.name: MAXIMA}:
                self._share_maxima()
                continue
            items = self._own.batch
            owners = {each.entry: _owners(each.entry, listings) for each in items if isinstance(each, ShardItem)}
            whole: list[CaptureItem] = [each for each in items if not isinstance(each, ShardItem)]
            if owners:
                self._start(owners)
                whole.append(self._merged(owners))
            yield whole

    def _share_maxima(self) -> None:
        """Tell each rank the maxima of the quantised blocks that it shares with others."""
        told = self._ranks.ask_all("tell_maxima", tuple[bytes, bytes], self._own.tell_maxima)
        keys = [np.frombuffer(blocks, np.int64) for blocks, _ in told]
        parts = np.frombuffer(b"".join(own for _, own in told), np.int32)
        blocks, maxima = joined_maxima(np.concatenate(keys), parts)
        if len(blocks):
            self._ask("take_maxima", type(None), [maxima[blocks.searchsorted(own)].tobytes() for own in keys])

    def _merged(self, owners: dict[Entry, _Owners]) -> DeviceItems:
        entries = list(owners)

        def merge_one(number: int, old: Array | None) -> Iterator[ComparedSegment]:
            return self._merge(entries[number], owners[entries[number]], old)

        return DeviceItems(entries, partial(segment_by_segment, entries, merge_one))

    def _agreed_listings(self) -> list[dict[str, ListedTensor]] | None:
        """Return each rank's next batch by name, or None after the last. Raise if the ranks' tensors differ."""
        answers = self._ranks.ask_all("list_batch", cast(Any, list[ListedTensor] | None), self._own.list_batch)
        listings = [{listed.name: listed for listed in answer or []} for answer in answers]
        first, *others = ({name: listed.description for name, listed in listing.items()} for listing in listings)
        for rank, other in zip(self._ranks.members[1:], others, strict=True):
            if other != first:
                name = next(name for name in first | other if first.get(name) != other.get(name))
                here = first.get(name, "missing")
                there = other.get(name, "missing")
                raise UsageError(
                    f"the ranks disagree: {name!r} is {here} on rank {self._ranks.members[0]}, and {there} on rank"
                    f" {rank}. For ranks that hold different tensors, as pipeline stages do, pass node_per='host'. To"
                    " publish from one rank alone, make the Publisher there with distributed=False"
                )
        return None if answers[0] is None else listings

    def _start(self, owners: dict[Entry, _Owners]) -> None:
        """Have the ranks compare their shards, and start sending the changes.

        A tensor goes in full unless the ranks' copies of its shards add up to the node's checksum.
        """
        names: list[list[str]] = [[] for _ in self._ranks.members]
        for entry, ranks in owners.items():
            for rank in ranks.values():
                names[rank].append(entry.name)
        sums: dict[str, list[int | None]] = {entry.name: [] for entry in owners}
        for held, checksums in zip(names, self._ask("compare", list[int | None], names), strict=True):
            for name, checksum in zip(held, checksums, strict=True):
                sums[name].append(checksum)
        stale = {entry.name for entry in owners if not self._matches_node(entry, sums[entry.name])}
        in_full = [[name for name in held if name in stale] for held in names]
        self._arrived = list(map(deque, self._ask("start_sending", list[SlabChanges], in_full)))

    def _ask(self, topic: str, schema: Any, by_rank: Sequence[object]) -> list[Any]:
        own = partial(self._own.handlers[topic], by_rank[0])
        return self._ranks.ask_each(topic, schema, own, {rank: [by_rank[rank]] for rank in self._ranks.others})

    def _matches_node(self, entry: Entry, sums: list[int | None]) -> bool:
        weights = self._lease.weights
        old = None if weights is None else weights.table.counterpart(entry)
        if old is None or None in sums:
            return False
        return sum(filter(None, sums)) % MODULUS == self._lease.checksums[old]

    def _next_slab(self, rank: int) -> SlabChanges:
        arrived = self._arrived[rank]
        if not arrived:
            if rank == 0:
                arrived.extend(self._own.next_slabs())
            else:
                arrived.extend(self._ranks.ask(rank, "next_slabs", list[SlabChanges]))
        return arrived.popleft()

    def _merge(self, entry: Entry, owners: _Owners, old: Array | None) -> Iterator[ComparedSegment]:
        """Yield one tensor's changes by segment. `old` is the node's copy of it, as flat uint8, if it has one."""
        layout = layout_of(entry.dtype)
        shards = [(runs_of(region), rank) for region, rank in owners.items()]
        for start in range(0, entry.size, SLAB_BYTES):
            stop = min(start + SLAB_BYTES, entry.size)
            whole: list[tuple[Runs, Array]] = []
            lanes = [np.empty(0, np.int64)]
            values = [layout.lanes(as_bytes(b""))]
            for runs, rank in shards:
                held = runs.within(start, stop)
                if held.start == held.stop:
                    continue
                changes = self._next_slab(rank)
                if changes.positions is None:
                    whole.append((runs, as_bytes(changes.values)))
                else:
                    offsets = np.frombuffer(changes.positions, np.uint32).astype(np.int64) * layout.width + held.start
                    lanes.append((runs.in_tensor(offsets) - start) // layout.width)
                    values.append(layout.lanes(as_bytes(changes.values)))
            before = None if old is None else old[start:stop]
            if before is not None and not whole:
                yield from _sparse(entry, start, before, np.concatenate(lanes), np.concatenate(values))
                continue
            slab = np.empty(stop - start, np.uint8) if before is None else before.copy()
            layout.lanes(slab)[np.concatenate(lanes)] = np.concatenate(values)
            for runs, content in whole:
                runs.put(content, slab, start)
            for at in range(0, len(slab), SEGMENT_BYTES):
                segment = slice(at, at + SEGMENT_BYTES)
                yield compare_segment(entry, start + at, None if before is None else before[segment], slab[segment])


def _owners(entry: Entry, listings: list[dict[str, ListedTensor]]) -> _Owners:
    """Choose the rank that sends each shard, which of replicas is the first. Raise unless they make up the tensor."""
    owners: _Owners = {}
    for rank, listing in enumerate(listings):
        region = listing[entry.name].region
        if region is not None and region.size:
            owners.setdefault(region, rank)
    # Shards of one tensor form a grid, so on each axis any two hold the same indices, or none in common.
    ranges = zip(*(region.ranges for region in owners), strict=True)
    axes = [sorted(span for held in set(axis) for span in held) for axis in ranges]
    do_overlap = any(one[1] > other[0] for axis in axes for one, other in pairwise(axis))
    if do_overlap or sum(region.size for region in owners) != entry.size:
        advice = "the publisher's group must have every rank that it is sharded over, and all must shard it alike"
        advice += ". Slices that form no grid need node_per='host'"
        raise UsageError(f"the ranks' shards do not make up {entry.name!r}: {advice}")
    return owners


def _sparse(entry: Entry, start: int, old: Array, lanes: Array, values: Array) -> Iterator[ComparedSegment]:
    """Split a slab's changed lanes, which are counted from its start, into one change for each segment."""
    order = np.argsort(lanes, kind="stable")
    per_segment = SEGMENT_BYTES // values.itemsize
    lanes = lanes[order]
    values = values[order]
    for number, at in enumerate(range(0, len(old), SEGMENT_BYTES)):
        first, last = np.searchsorted(lanes, [number * per_segment, (number + 1) * per_segment]).tolist()
        change = Change((lanes[first:last] - number * per_segment).astype(np.uint32), values[first:last])
        segment = old[at : at + SEGMENT_BYTES]
        if change.nbytes >= len(segment):
            change = Change(None, change.applied_to(segment).copy())
        yield ComparedSegment(entry, start + at, change, last - first)
