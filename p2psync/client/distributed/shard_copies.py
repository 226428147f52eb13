"""A rank's private copies of its shards, and comparing the live shards with them."""

import mmap
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from p2psync.codec.changes import POSITION_BYTES, Change, find_change
from p2psync.codec.dtypes import Array, ByteArray, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.pool import ordered_map
from p2psync.codec.rows import NOWHERE, address_of
from p2psync.codec.runs import cut_into_segments
from p2psync.codec.table import Entry
from p2psync.tensors.capturing.items import DeviceTensor, HostItem, ShardItem
from p2psync.tensors.comparing.slabs import BLOCK_BYTES, padded
from p2psync.tensors.sharding.regions import Region, runs_of

if TYPE_CHECKING:
    import torch

    from p2psync.tensors.capturing.device_baseline import BaselinePlace, DeviceBaseline


class _Arena:
    """One mapping for the copies that are made together, so that a GPU can pin it once and read it in long runs."""

    def __init__(self, size: int) -> None:
        # The spare block keeps a run from going on into the next mapping. It is shared, so a fork moves no pinned page.
        self.memory: ByteArray = np.frombuffer(mmap.mmap(-1, size + BLOCK_BYTES, mmap.MAP_SHARED), np.uint8)


class ShardCopy(NamedTuple):
    """A rank's private copy of one shard, as last published. `content` is flat uint8 on the host, within `arena`."""

    entry: Entry
    region: Region
    content: ByteArray
    arena: _Arena


class ShardUpdate:
    """Brings one copy up to date, a segment at a time, and collects the lanes that change."""

    def __init__(self, copy: ShardCopy, is_new: bool) -> None:
        self.copy = copy
        self.layout = layout_of(copy.entry.dtype)
        self.old_checksum = None if is_new else runs_of(copy.region).checksum(copy.content)
        self._found: list[Array] | None = None if is_new else [np.empty(0, np.int64)]
        self._count = 0

    def write(self, start: int, change: Change) -> Array | None:
        """Writes a change to the segment at `start`, and returns what to `note`. Any thread may call it."""
        segment = self.copy.content[start : start + SEGMENT_BYTES]
        if change.positions is None and self.old_checksum is not None:
            change = find_change(segment, change.values, self.layout)
        change.write_to(segment)
        return None if change.positions is None else change.positions.astype(np.int64) + start // self.layout.width

    def note(self, lanes: Array | None) -> None:
        """Takes the results of `write`, in the order of their segments."""
        if self._found is not None and lanes is not None:
            self._found.append(lanes)
            self._count += len(lanes)
            if self._count * (POSITION_BYTES + self.layout.width) >= len(self.copy.content):
                self._found = None

    def changed_lanes(self) -> Array | None:
        """Returns the int64 lanes that changed, in order, or None if all must be sent or that is cheaper."""
        return None if self._found is None else np.concatenate(self._found)


class ShardCopies:
    """The copies of all a rank's shards. `RankPublisher` owns them, and each `ShardSender` brings them up to date.

    A shard on a device is compared there, as a whole tensor would be, so that only its changes reach the host.
    """

    def __init__(self, place: "BaselinePlace") -> None:
        from p2psync.tensors.capturing.device_baseline import DeviceBaseline

        self.by_name: dict[str, ShardCopy] = {}
        self._baseline = DeviceBaseline(place)
        self._threads = 1
        self._updated: set[str] = set()  # during this version
        self._renewed: set[str] = set()  # by the last `update`

    def begin(self, are_current: bool, threads: int) -> None:
        """Starts a version. The copies are dropped unless they hold the node's."""
        self._threads = threads
        self._updated = set()
        self._baseline.begin(are_current, threads)
        if not are_current:
            self.by_name.clear()

    def end(self) -> None:
        """Drops the copies of shards that this version did not have."""
        self._baseline.end()
        self.by_name = {name: copy for name, copy in self.by_name.items() if name in self._updated}

    def clear(self) -> None:
        self.begin(False, self._threads)

    def update(self, shards: list[ShardItem]) -> list[ShardUpdate]:
        """Writes the shards over their copies, and returns what changed in each."""
        names = [shard.entry.name for shard in shards]
        self._renewed = self._renew([shard for shard in shards if not self._has_copy_of(shard)])
        self._updated.update(names)
        updates = [ShardUpdate(self.by_name[name], name in self._renewed) for name in names]
        on_device = []
        for shard, update in zip(shards, updates, strict=True):
            if isinstance(shard.source, DeviceTensor):
                on_device.append((shard.source, update))
            else:
                self._update_from_host(shard.source(), update)
        if on_device:
            self._update_from_device(on_device, self._baseline)
        return updates

    def refill(self, shards: list[ShardItem]) -> None:
        """Copies shards whole. Comparing with a baseline on the device would leave damage in a copy as it is."""
        from p2psync.tensors.capturing.device_baseline import DeviceBaseline

        on_device = []
        for entry, _, source in shards:
            if isinstance(source, DeviceTensor) and entry.name not in self._renewed:
                on_device.append((source, ShardUpdate(self.by_name[entry.name], is_new=True)))
        if on_device:
            self._update_from_device(on_device, DeviceBaseline("host"))

    def _has_copy_of(self, shard: ShardItem) -> bool:
        copy = self.by_name.get(shard.entry.name)
        return copy is not None and (copy.entry, copy.region) == (shard.entry, shard.region)

    def _renew(self, shards: list[ShardItem]) -> set[str]:
        """Gives these shards empty copies, which lie as they would in a slab. Returns their names."""
        if not shards:
            return set()
        arena = _Arena(sum(padded(shard.region.size) for shard in shards))
        offset = 0
        for entry, region, _ in sorted(shards, key=lambda shard: shard.entry.name):
            self.by_name[entry.name] = ShardCopy(entry, region, arena.memory[offset : offset + region.size], arena)
            offset += padded(region.size)
        return {shard.entry.name for shard in shards}

    def _update_from_host(self, new: HostItem, update: ShardUpdate) -> None:
        size = len(update.copy.content)

        def write(start: int) -> Array | None:
            return update.write(start, Change(None, new.read(start, min(SEGMENT_BYTES, size - start))))

        for lanes in ordered_map(write, range(0, size, SEGMENT_BYTES), self._threads):
            update.note(lanes)

    def _update_from_device(self, pairs: list[tuple[DeviceTensor, ShardUpdate]], baseline: "DeviceBaseline") -> None:
        updates = [update for _, update in pairs]
        owners, starts, _ = cut_into_segments(np.array([len(update.copy.content) for update in updates], np.int64))
        firsts = np.array([address_of(update.copy.content) for update in updates], np.int64)
        is_new = np.array([update.old_checksum is None for update in updates])
        addresses = np.where(is_new[owners], NOWHERE, firsts[owners] + starts)

        def pin_arenas(target: "torch.device") -> bool:
            from p2psync.tensors.comparing.pinning import pin

            return all(pin(arena, arena.memory, target) for arena in {update.copy.arena for update in updates})

        entries = [source.entry for source, _ in pairs]
        tensors = [source.tensor for source, _ in pairs]
        dtypes = [source.dtype for source, _ in pairs]
        for changes, _ in baseline.compare(entries, tensors, dtypes, lambda run: addresses, pin_arenas):
            for segment, change in changes.items():
                update = updates[owners[segment]]
                update.note(update.write(int(starts[segment]), change))
