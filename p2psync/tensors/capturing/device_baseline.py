"""Comparing tensors on their own device, so that only changes cross to the host."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch

from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.changes import POSITION_BYTES, Change
from p2psync.codec.dtypes import BITS, LANE_TYPES, Array, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Entry
from p2psync.store.memory.weights import MappedWeights
from p2psync.tensors import device, views
from p2psync.tensors.capturing.segment_by_segment import ComparedSegment, segment_by_segment

BaselinePlace = Literal["host", "device"]


class DeviceBaseline:
    """Compares a trainer's tensors with the last version on their own device, a slab at a time.

    With the place "device", it owns a copy of each tensor there, from the last capture. With "host", or where it has no
    current copy, it streams the node's bytes to the device through one buffer. A publisher keeps one for its lifetime,
    and `LiveWeightsReader` calls `begin`, then `compare` for each batch, then `end`.
    """

    def __init__(self, place: BaselinePlace) -> None:
        self._keeps_copies = place == "device"
        # Flat uint8 copies, each on its tensor's device.
        self._copies: dict[Entry, torch.Tensor] = {}  # made or updated by this capture
        self._previous: dict[Entry, torch.Tensor] = {}  # from the last capture, and not yet compared with
        self._staging: torch.Tensor | None = None  # one slab of uint8 on the host, pinned for CUDA

    def begin(self, is_current: bool) -> None:
        """Starts a capture. The copies are dropped unless the node holds exactly what the last one saw."""
        self._previous = self._copies if is_current else {}
        self._copies = {}

    def end(self) -> None:
        """Frees the copies of tensors that this capture did not have."""
        self._previous = {}

    def compare(
        self, entries: list[Entry], tensors: list[torch.Tensor], dtypes: list[torch.dtype], base: MappedWeights | None
    ) -> Iterator[tuple[ChangeBatch, Array]]:
        """The `compare` of `DeviceItems`. Each tensor is cast to its dtype, which gives its entry."""

        def compare_one(number: int, old: Array | None) -> Iterator[ComparedSegment]:
            return self._compare_one(entries[number], tensors[number], dtypes[number], old)

        return segment_by_segment(entries, compare_one, base)

    def _compare_one(
        self, entry: Entry, tensor: torch.Tensor, dtype: torch.dtype, old: Array | None
    ) -> Iterator[ComparedSegment]:
        """Yields each segment's change. `tensor` is cast to `dtype`, which gives `entry`. `old` is the node's copy."""
        if not entry.size:
            return
        flat = device.flattened(tensor.detach())
        width = max(BITS[entry.dtype] // 8, 1)
        kept = self._previous.pop(entry, None)
        is_kept_current = kept is not None and kept.device == tensor.device
        if self._keeps_copies and not is_kept_current:
            with torch.inference_mode(False):  # a later publish, outside that mode, must be able to write to it
                kept = torch.empty(entry.size, dtype=torch.uint8, device=tensor.device)
        for start in range(0, entry.size, device.SLAB_BYTES):
            stop = start + device.SLAB_BYTES
            new = flat[start // width : stop // width].to(dtype).view(torch.uint8)
            if old is None:
                yield from _whole_segments(entry, start, new)
            elif kept is not None and is_kept_current:
                yield from _changes(entry, start, kept[start:stop], new)
            else:
                yield from _changes(entry, start, self._stream(old[start:stop], new.device), new)
            if kept is not None:
                kept[start:stop] = new
        if kept is not None:
            device.wait_for([kept])
            self._copies[entry] = kept

    def _stream(self, content: Array, target: torch.device) -> torch.Tensor:
        """Sends a slab to the device. The buffer is free again once that slab's changes have reached the host."""
        if self._staging is None:
            with torch.inference_mode(False):
                self._staging = torch.empty(
                    device.SLAB_BYTES, dtype=torch.uint8, device="cpu", pin_memory=target.type == "cuda"
                )
        return self._staging[: len(content)].copy_(device.from_numpy(content)).to(target, non_blocking=True)


def _whole_segments(entry: Entry, start: int, new: torch.Tensor) -> Iterator[ComparedSegment]:
    content = device.to_host(new)
    for at in range(0, len(content), SEGMENT_BYTES):
        yield ComparedSegment(entry, start + at, Change(None, content[at : at + SEGMENT_BYTES]), 0)


def _changes(entry: Entry, start: int, old: torch.Tensor, new: torch.Tensor) -> Iterator[ComparedSegment]:
    """Compares one slab, which is flat uint8 on the device and lies at `start` in its tensor.

    Each `to_host`, and `nonzero`, waits for the device. A segment goes whole where its changes would be no smaller.
    """
    width = layout_of(entry.dtype).width
    lanes = new.view(views.INTEGERS[width])
    per_segment = SEGMENT_BYTES // width
    differs = lanes != old.view(lanes.dtype)
    by_segment = torch.nn.functional.pad(differs, (0, -len(lanes) % per_segment)).view(-1, per_segment)
    counts = device.to_host(by_segment.sum(1, dtype=torch.int32)).view(np.int32).tolist()
    sizes = [min(SEGMENT_BYTES, len(new) - at) for at in range(0, len(new), SEGMENT_BYTES)]
    is_whole = [count * (POSITION_BYTES + width) >= size for count, size in zip(counts, sizes, strict=True)]
    if any(is_whole):
        by_segment[[number for number, whole in enumerate(is_whole) if whole]] = False
    found = by_segment.view(-1).nonzero().view(-1)
    positions = device.to_host((found % per_segment).int()).view(np.uint32)
    values = device.to_host(lanes[found]).view(LANE_TYPES[width])
    taken = 0
    for number, (count, whole) in enumerate(zip(counts, is_whole, strict=True)):
        at = number * SEGMENT_BYTES
        if whole:
            change = Change(None, device.to_host(new[at : at + SEGMENT_BYTES]))
        else:
            change = Change(positions[taken : taken + count], values[taken : taken + count])
            taken += count
        yield ComparedSegment(entry, start + at, change, count)
