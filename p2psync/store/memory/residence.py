"""Where a node keeps the weights that its clients read, and whether they fit there."""

import os
import shutil
from enum import Enum, auto
from pathlib import Path

from p2psync.codec.rows import ADDRESS, SIZE
from p2psync.codec.shares import Selection, Share, select
from p2psync.codec.table import Table
from p2psync.errors import NoRoomError
from p2psync.store.disk.disk_store import DiskStore
from p2psync.store.memory.weights import Weights
from p2psync.system import memory
from p2psync.system.files import RawFile

_WORKERS_CURE = (
    "keep them in a file with --weights-on-disk (weights_on_disk=True), or hold only some tensors with --only (only=)"
)
_TRAINERS_CURE = (
    "keep them in a file with --weights-on-disk (weights_on_disk=True), "
    "or share them out among a job's hosts with node_per='host'"
)
_OWNERS_CURE = "keep them in a file with weights_on_disk=True, or use more hosts"


class Residence(Enum):
    """Where a node's decoded weights are."""

    MEMORY = auto()
    MAPPED_FILE = auto()  # in the home. It is a cache, and is rebuilt at each start
    NOWHERE = auto()  # a relay rebuilds a segment from its snapshot and log whenever it is read


class WeightsAllocator:
    """Makes a store's `Weights`, after checking that they fit. `Store` owns it."""

    def __init__(self, residence: Residence, scratch: Path, disk: DiskStore) -> None:
        self.is_on_disk = residence is Residence.MAPPED_FILE
        self.share: Share | None = None
        self.is_trainers = False  # which only changes the advice
        self._scratch = scratch
        self._disk = disk

    def fits(self, size: int) -> bool:
        return size <= (self._free_disk(size) if self.is_on_disk else memory.available_memory())

    def require(self, size: int) -> None:
        """Raise `NoRoomError` unless weights of this size fit beside those that exist."""
        if not self.is_on_disk:
            memory.require_memory(size, self._cure)
            return
        self._disk.require(size)
        if size > (free := self._free_disk(size)):
            raise NoRoomError(
                f"the weights need {size / 1e9:.2f} GB of disk for their mapped file, "
                f"and the home and its max_disk leave {free / 1e9:.2f} GB"
            )

    def allocate(self, table: Table) -> Weights:
        selection = select(table, self.share)
        self.require(selection.size)
        return Weights(table, self.share, self._file_for(table, selection) if self.is_on_disk else None)

    @property
    def _cure(self) -> str:
        if self.share is not None and self.share.globs is None:
            return _OWNERS_CURE
        return _TRAINERS_CURE if self.is_trainers else _WORKERS_CURE

    def _free_disk(self, size: int) -> float:
        return max(min(shutil.disk_usage(self._scratch).free, self._disk.spare_for_mapping(size)), 0)

    def _file_for(self, table: Table, selection: Selection) -> RawFile:
        view = selection.view_of(table)
        file = RawFile.nameless(self._scratch)
        self._disk.quota.reserve_mapped(file, selection.size)
        os.ftruncate(file.descriptor, max(view.padded_size, 1))
        if len(selection.indices) == len(view.segments):
            file.allocate(0, view.padded_size)
        else:
            for offset, size in view.rows[selection.indices][:, [ADDRESS, SIZE]].tolist():
                file.allocate(offset, size)
        return file
