"""One rank's side of `publish`: it has its shards compared with their copies, and sends what changed."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from p2psync.client.distributed.ranks import Handlers
from p2psync.client.distributed.shard_copies import ShardCopies, ShardCopy
from p2psync.codec.dtypes import Array, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.packing import Packed
from p2psync.errors import UsageError
from p2psync.tensors.capturing.items import Batch, Batches, CaptureItem, ShardItem, SharedMaxima, TieItem, entries_of
from p2psync.tensors.sharding.regions import Region, runs_of

SLAB_BYTES = 8 * SEGMENT_BYTES  # of a tensor at a time, which bounds the messages and the first rank's memory

_MESSAGE_BYTES = SEGMENT_BYTES  # small slabs travel together, until they reach this


class ListedTensor(Packed, frozen=True):
    """One tensor of a rank's batch, and the region of it that the rank holds if it is sharded."""

    name: str
    description: str  # which all ranks must agree on
    region: Region | None = None


MAXIMA = ListedTensor("", "a step of quantising")  # is listed alone, in place of a batch


class SlabChanges(Packed, frozen=True):
    """What changed in a shard within one slab, which is `SLAB_BYTES` of the whole tensor.

    `positions` are uint32 lanes, counted from the first that the shard holds in the slab, and `values` are their new
    bits. With no positions, `values` is all that the shard holds of the slab.
    """

    positions: bytes | None
    values: bytes


class ShardSender:
    """Answers the first rank's questions about this rank's shards, during one `publish`.

    `ShardMerger` calls `begin`, and then for each batch `list_batch`, `compare`, `start_sending`, and `next_slabs` as
    often as needed. In place of a batch there may be `MAXIMA`, for which it calls `tell_maxima` and `take_maxima`.
    It calls the first rank's directly, and the others through `handlers`. `RankPublisher` makes one on every rank, and
    sets its `batches`.
    """

    def __init__(self, copies: ShardCopies, threads: int) -> None:
        """`copies` outlive this publication, and are kept up to date."""
        self._copies = copies
        self._threads = threads
        self.batches: Batches = lambda config: iter(())
        self._remaining: Iterator[Batch | SharedMaxima] = iter(())
        self.batch: list[CaptureItem | ShardItem] = []
        self._shards: dict[str, ShardItem] = {}  # of the batch
        self._changed: dict[str, Array | None] = {}  # the lanes of each shard, or None to send all
        self._slabs: Iterator[SlabChanges] = iter(())

    @property
    def handlers(self) -> Handlers:
        """By the topics with which `ShardMerger` asks."""
        return {
            "begin": self.begin,
            "list_batch": self.list_batch,
            "tell_maxima": self.tell_maxima,
            "take_maxima": self.take_maxima,
            "compare": self.compare,
            "start_sending": self.start_sending,
            "next_slabs": self.next_slabs,
        }

    def begin(self, config: bytes | None, are_copies_current: bool) -> None:
        """Start reading the weights. Only the first rank has the config, and knows if the copies are current."""
        self._remaining = self.batches(config)
        self._copies.begin(are_copies_current, self._threads)

    def list_batch(self) -> list[ListedTensor] | None:
        """Move on to the next batch and list its tensors, or return None after the last."""
        self.batch = []
        self._shards = {}
        batch = next(self._remaining, None)
        if batch is None:
            self._copies.end()
            return None
        if isinstance(batch, SharedMaxima):
            self._maxima = batch
            return [MAXIMA]
        self.batch = list(batch)
        self._shards = {item.entry.name: item for item in self.batch if isinstance(item, ShardItem)}
        listing: dict[str, ListedTensor] = {}
        for listed in chain.from_iterable(map(_listed, self.batch)):
            if listing.setdefault(listed.name, listed) is not listed:
                cure = "" if listed.region is None else ": several slices of one tensor need node_per='host'"
                raise UsageError(f"{listed.name!r} was given twice{cure}")
        return list(listing.values())

    def tell_maxima(self) -> tuple[bytes, bytes]:
        """Return the keys of the blocks that this rank holds a part of, and the maxima of those parts."""
        return self._maxima.blocks.tobytes(), self._maxima.maxima.tobytes()

    def take_maxima(self, maxima: bytes) -> None:
        self._maxima.take(np.frombuffer(maxima, np.int32))

    def compare(self, names: list[str]) -> list[int | None]:
        """Bring the copies of these shards up to date. Return the checksum that each had, if there was a copy."""
        updates = self._copies.update([self._shards[name] for name in names])
        self._changed = {name: update.changed_lanes() for name, update in zip(names, updates, strict=True)}
        return [update.old_checksum for update in updates]

    def start_sending(self, in_full: list[str]) -> list[SlabChanges]:
        """Return the first changes of the compared shards. Those named in `in_full` are sent whole."""
        self._copies.refill([self._shards[name] for name in in_full])
        self._changed |= dict.fromkeys(in_full)
        self._slabs = chain(*(_slabs(self._copies.by_name[name], lanes) for name, lanes in self._changed.items()))
        return self.next_slabs()

    def next_slabs(self) -> list[SlabChanges]:
        """Return about a message's worth of further changes."""
        slabs = []
        size = 0
        for slab in self._slabs:
            slabs.append(slab)
            size += len(slab.positions or b"") + len(slab.values)
            if size >= _MESSAGE_BYTES:
                break
        return slabs


def _listed(item: CaptureItem | ShardItem) -> list[ListedTensor]:
    if isinstance(item, TieItem):
        return [ListedTensor(item.alias, f"tied to {item.name!r}")]
    region = item.region if isinstance(item, ShardItem) else None
    return [ListedTensor(entry.name, entry.describe(), region) for entry in entries_of(item)]


def _slabs(copy: ShardCopy, changed: Array | None) -> Iterator[SlabChanges]:
    """Yield the changes for each slab that the shard reaches into."""
    runs = runs_of(copy.region)
    layout = layout_of(copy.entry.dtype)
    for start in range(0, copy.entry.size, SLAB_BYTES):
        held = runs.within(start, start + SLAB_BYTES)
        if held.start == held.stop:
            continue
        if changed is None:
            yield SlabChanges(None, copy.content[held].tobytes())
        else:
            first = held.start // layout.width
            last = held.stop // layout.width
            lanes = changed[np.searchsorted(changed, first) : np.searchsorted(changed, last)]
            yield SlabChanges((lanes - first).astype(np.uint32).tobytes(), layout.lanes(copy.content)[lanes].tobytes())
