"""Bringing many live tensors to the node's version: write their changes, check them, and copy those that fail."""

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.rows import COUNT, WIDTH, ChangeRows
from p2psync.tensors.described import DescribedTensors
from p2psync.tensors.errors import BadCopyError
from p2psync.tensors.writing.backends import backend_for
from p2psync.tensors.writing.extents import Extents
from p2psync.tensors.writing.live_checks import mark_changed
from p2psync.tensors.writing.placements import NodeVersion, TensorPlacement


class BatchWriter:
    """Updates the live tensors of one placement, which says what they hold. Their route says which backend writes them.

    `ModelWriter` owns a few, and reuses them for each version. It holds no tensor, and runs no Python for each.
    """

    def __init__(self, placement: TensorPlacement, route: int) -> None:
        self._placement = placement
        self._route = route
        firsts = placement.extents.firsts()
        counts = np.diff(firsts, append=len(placement.extents.sizes))
        self._owners = np.arange(len(firsts)).repeat(counts)  # for each extent, an index into the placement's targets

    def update(self, live: DescribedTensors, version: NodeVersion, threads: int) -> None:
        """Writes the version's changes, and copies each tensor that then fails its checksum. With none, copies all.

        Raises `BadCopyError` if a copy fails its checksum too, or the node's memory is damaged.
        """
        extents = self._placement.extents
        update = self._placement.update_for(version, threads)
        is_stale = np.ones(len(update.checksums), np.bool_)
        if update.steps is not None:
            is_stale = self._write(live, extents, update.steps, threads) != update.checksums
        if is_stale.any():
            chosen = is_stale[self._owners]
            sums = self._write(live, extents.select(chosen), [update.copies[chosen]], threads)
            failed = np.flatnonzero(is_stale)[sums != update.checksums[is_stale]]
            if len(failed):
                raise BadCopyError(self._placement.targets[failed[0]].name)
        is_copied = is_stale.copy()
        for step in update.steps or []:
            is_copied[self._owners[(step[:, COUNT] > 0) & (step[:, WIDTH] == 0)]] = True
        if is_copied.any():
            self._placement.check_copied(version, np.flatnonzero(is_copied), threads)

    def _write(self, live: DescribedTensors, extents: Extents, steps: list[ChangeRows], threads: int) -> Array:
        """Writes all the extents of some tensors, and returns each tensor's checksum."""
        backend = backend_for(self._route, live, extents, steps)
        is_changed = np.zeros(len(extents.sizes), np.bool_)
        for step in steps:
            is_changed |= step[:, COUNT] > 0
        mark_changed(live, extents.tensors[is_changed])  # first, in case the write is cut short
        return np.add.reduceat(backend.write_and_sum(threads), extents.firsts())
