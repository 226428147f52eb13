"""Comparing a trainer's tensors on their own device, so that only changes cross to the host."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Literal

import numpy as np
import torch

from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.dtypes import Array
from p2psync.codec.rows import ADDRESS, NOWHERE
from p2psync.codec.table import Entry
from p2psync.store.memory.weights import MappedWeights
from p2psync.tensors import device
from p2psync.tensors.capturing.entry_run import EntryRun
from p2psync.tensors.comparing.packing import pack
from p2psync.tensors.comparing.pinning import pin
from p2psync.tensors.comparing.slab_changes import QueuedChanges, find_changes, one_behind, upload_bounds
from p2psync.tensors.comparing.slabs import Slab, cut_into_slabs
from p2psync.tensors.comparing.uploads import HostBytes, uploaded_slabs

BaselinePlace = Literal["host", "device"]
Changes = Iterator[tuple[ChangeBatch, Array]]  # as the `compare` of `DeviceItems` yields them

_CURES: dict[BaselinePlace, str] = {
    "host": "free 512 MB on it",
    "device": "pass baseline='host', or free the size of the weights and 512 MB on it",
}


class _SlabGroup:
    """The slabs of a batch that lie on one device, and any copies of them there."""

    def __init__(self, target: torch.device, slabs: list[Slab]) -> None:
        self.target = target
        self.slabs = slabs
        self.bounds = upload_bounds(slabs, target)
        self.copies: deque[torch.Tensor] = deque()  # of each slab as it was last compared, or none at all


class _BatchLayout:
    """How one batch is cut into slabs. It holds for as long as the batch's entries and `groups` stay the same."""

    def __init__(self, entries: list[Entry]) -> None:
        self.run = EntryRun(entries)
        self.groups: list[tuple[torch.device, bool]] = []  # for each entry; a slab has entries of one group
        self.slab_groups: list[_SlabGroup] = []


class DeviceBaseline:
    """Compares a trainer's tensors with the last version on their own device, a slab at a time.

    With the place "device", it owns a copy of each slab there, from the last capture. With "host", or where it has no
    current copy, it streams the old bytes from the host. A publisher keeps one for whole tensors and one for shards.
    For each version it calls `begin`, then compares each batch to its end, and then calls `end`.
    """

    def __init__(self, place: BaselinePlace) -> None:
        self._place = place
        self._threads = 1
        self._layouts: list[_BatchLayout] = []  # of this capture's batches
        self._previous: deque[_BatchLayout] = deque()  # of the last capture's, from the next one on

    def begin(self, is_current: bool, threads: int) -> None:
        """Starts a capture. The copies are dropped unless the host holds exactly what the last one saw."""
        self._threads = threads
        self._previous = deque(self._layouts if is_current else ())
        self._layouts = []

    def end(self) -> None:
        """Frees the copies of batches that this capture did not have."""
        self._previous.clear()

    def compare_with_node(
        self, entries: list[Entry], tensors: list[torch.Tensor], dtypes: list[torch.dtype], base: MappedWeights | None
    ) -> Changes:
        """The `compare` of `DeviceItems`. Each tensor is cast to its dtype, which gives its entry."""

        def pin_base(target: torch.device) -> bool:
            return base is not None and pin(base, base.memory, target)

        return self.compare(entries, tensors, dtypes, lambda run: run.rows_in(base)[:, ADDRESS], pin_base)

    def compare(
        self,
        entries: list[Entry],
        tensors: list[torch.Tensor],
        dtypes: list[torch.dtype],
        locate_old: Callable[[EntryRun], Array],
        pin_old: Callable[[torch.device], bool],
    ) -> Changes:
        """Compares with any bytes on the host, which must stay alive meanwhile.

        `locate_old` gives the address of each segment's old bytes, or `NOWHERE`. `pin_old` tries to let a device read
        them directly, and says whether it can, in the sense of `HostBytes.is_pinned`.
        """
        try:
            with device.needing_memory("publish", _CURES[self._place]):
                layout = self._next_layout(entries)
                addresses = locate_old(layout.run)
                self._cut(layout, tensors, addresses)
                for group in layout.slab_groups:
                    old_slabs = self._old_slabs(group, addresses, pin_old)
                    yield from self._compare_group(group, old_slabs, partial(pack, tensors=tensors, dtypes=dtypes))
        except BaseException:  # the next capture could not use the copies, and the trainer may need their memory
            self.begin(False, self._threads)
            raise

    def _next_layout(self, entries: list[Entry]) -> _BatchLayout:
        if self._previous and self._previous[0].run.entries == entries:
            layout = self._previous.popleft()
        else:
            self._previous.clear()  # now, or the device would hold two copies of the weights
            layout = _BatchLayout(entries)
        self._layouts.append(layout)
        return layout

    def _cut(self, layout: _BatchLayout, tensors: list[torch.Tensor], addresses: Array) -> None:
        """Cuts the batch anew if a tensor has moved, or if only some have old bytes. Those need slabs of their own."""
        lacks_old = np.zeros(len(tensors), np.bool_)
        if addresses.any():  # `NOWHERE` is 0
            lacks_old[layout.run.entry_numbers[addresses == NOWHERE]] = True
        groups = list(zip(map(attrgetter("device"), tensors), lacks_old.tolist(), strict=True))
        if groups != layout.groups:
            layout.slab_groups = []
            slabs = cut_into_slabs(layout.run.entries, groups, device.SLAB_BYTES)
            layout.slab_groups = [_SlabGroup(target, own) for (target, _), own in slabs.items()]
            layout.groups = groups

    def _old_slabs(
        self, group: _SlabGroup, addresses: Array, pin_old: Callable[[torch.device], bool]
    ) -> Generator[torch.Tensor | None, None, None]:
        """Yields each slab's old bytes on the device. A copy is let go of as it is used, to make way for the new."""
        copies = group.copies
        group.copies = deque()
        if addresses[group.slabs[0].segments[0]] == NOWHERE:
            copies.clear()
            yield from repeat(None, len(group.slabs))
        elif copies:
            while copies:
                yield copies.popleft()
        else:
            # Pinning takes seconds, which only pays if every version is streamed.
            old = HostBytes(addresses, self._place == "host" and pin_old(group.target))
            yield from uploaded_slabs(group.slabs, old, group.target, self._threads)

    def _compare_group(
        self,
        group: _SlabGroup,
        old_slabs: Generator[torch.Tensor | None, None, None],
        pack_new: Callable[[Slab], torch.Tensor],
    ) -> Changes:
        def queue(number: int) -> QueuedChanges:
            old = next(old_slabs)
            new = pack_new(group.slabs[number])
            if self._place == "device":
                group.copies.append(new)
            return find_changes(group.slabs[number], group.bounds[number], old, new)

        with closing(old_slabs):
            for queued in one_behind(map(queue, range(len(group.slabs)))):
                yield queued.result()
