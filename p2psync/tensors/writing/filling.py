"""Bringing one rank's shard of a tensor to the node's version, with no help from the other ranks."""

from collections.abc import Callable

import numpy as np
import torch

from p2psync.codec.checksum import checksum
from p2psync.codec.table import Entry
from p2psync.ipc.lease import Lease
from p2psync.tensors.sharding.regions import Region, runs_of
from p2psync.tensors.writing.backends import backend_for


def fill_shard(local: torch.Tensor, region: Region, entry: Entry, lease: Lease, on_write: Callable[[], None]) -> bool:
    """Returns whether the shard is exact.

    The node's checksum is of the whole tensor, so a shard is checked against its part of the node's copy. That copy is
    itself checked whenever bytes are taken from it.
    """
    assert lease.weights is not None
    runs = runs_of(region)
    table = lease.weights.table
    whole = lease.weights.read_whole(entry)
    live = backend_for(local)
    wanted = runs.take(whole)
    is_touched = False
    has_copied = False
    for changes in lease.changes or []:
        scattered = []
        replaced = []
        for index in filter(changes.slots.__contains__, table.spans[entry]):
            segment = table.segments[index]
            held = runs.within(segment.start, segment.start + segment.size)
            if held.start == held.stop:
                continue
            if changes.slots[index].is_whole:
                replaced.append(held)
                continue
            positions, values = changes.read(index)
            assert positions is not None
            is_held, offsets = runs.in_shard(positions.astype(np.int64) * values.itemsize + segment.start)
            if len(offsets):
                lanes = (offsets - held.start) // values.itemsize
                scattered.append((held.start, lanes.astype(np.uint32), values[is_held]))
        if scattered or replaced:
            is_touched = True
            on_write()  # first, in case the writing is cut short
        for held in replaced:
            has_copied = True
            live.write(held.start, wanted[held])
        if scattered:
            live.scatter(scattered)
    expected = checksum(wanted, 0)
    is_exact = lease.changes is not None and live.checksum() == expected
    if not is_exact:
        is_touched = True
        has_copied = True
        on_write()
        live.write(0, wanted)
        is_exact = live.checksum() == expected
    if is_touched:
        live.finish()
    return is_exact and (not has_copied or checksum(whole, 0) == lease.checksums[entry])
