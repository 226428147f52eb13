"""Handing the segments that `ShardMerger` has merged, one by one, to a `Capture` as the `compare` of `DeviceItems`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.changes import Change, find_change
from p2psync.codec.dtypes import Array, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Entry
from p2psync.store.memory.weights import MappedWeights


class ComparedSegment(NamedTuple):
    """How one segment differs from the node's."""

    entry: Entry
    start: int  # in bytes, within the tensor
    change: Change
    lanes_changed: int  # 0 if the node has no such tensor


def segment_by_segment(
    entries: list[Entry], compare: Callable[[int, Array | None], Iterator[ComparedSegment]], base: MappedWeights | None
) -> Iterator[tuple[ChangeBatch, Array]]:
    """`compare` takes an entry's number, and the node's bytes for that whole tensor if the node has any."""
    first = 0
    for number, entry in enumerate(entries):
        counterpart = None if base is None else base.table.counterpart(entry)
        old = None if base is None or counterpart is None else base.read_whole(counterpart)
        for _, start, change, lanes_changed in compare(number, old):
            if len(change.values):
                yield ChangeBatch.of({first + start // SEGMENT_BYTES: change}), np.array([lanes_changed], np.int64)
        first += -(-entry.size // SEGMENT_BYTES)


def compare_segment(entry: Entry, start: int, old: Array | None, new: Array) -> ComparedSegment:
    """Returns the changed lanes, or all of `new` where that is smaller. `old` and `new` are one segment, as uint8."""
    changed = 0
    if old is not None:
        change = find_change(old, new, layout_of(entry.dtype))
        changed = len(change.values)
        if change.nbytes < len(new):
            return ComparedSegment(entry, start, change, changed)
    return ComparedSegment(entry, start, Change(None, new), changed)
