"""Tensors on an accelerator, in torch operations that run on any device. Only changes cross to or from the host."""

import ctypes
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Literal

import numpy as np
import torch

from p2psync.codec import checksum
from p2psync.codec.bulk import address_of
from p2psync.codec.changes import POSITION_BYTES, Change
from p2psync.codec.dtypes import BITS, LANE_TYPES, Array, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Entry
from p2psync.tensors import views
from p2psync.tensors.capture import Compared

SLAB_BYTES = 64 * SEGMENT_BYTES  # of a tensor at a time, which bounds the scratch memory on the device

BaselinePlace = Literal["host", "device"]


def is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


def is_writable_by_numpy(tensor: torch.Tensor) -> bool:
    return views.is_plain(tensor) and not is_on_device(tensor)


def to_host(tensor: torch.Tensor) -> Array:
    return views.bytes_of(tensor.to("cpu", copy=True))


def to_device(content: Array, device: torch.device) -> torch.Tensor:
    return _from_numpy(content).to(device, copy=True)


def wait_for(written: Iterable[torch.Tensor]) -> None:
    """Copies on a GPU are only queued, and the caller may go on with another stream."""
    for device in {tensor.device for tensor in written if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


class Baseline:
    """What a trainer's tensors are compared with: a copy kept on their device, or the node's, streamed there."""

    def __init__(self, place: BaselinePlace) -> None:
        self._is_kept = place == "device"
        self._kept: dict[Entry, torch.Tensor] = {}
        self._usable: dict[Entry, torch.Tensor] = {}
        self._staging: torch.Tensor | None = None

    def begin(self, is_current: bool) -> None:
        """`is_current`: the node holds exactly what the last capture saw."""
        self._usable = self._kept if is_current else {}
        self._kept = {}

    def end(self) -> None:
        self._usable = {}

    def compare(self, entry: Entry, tensor: torch.Tensor, dtype: torch.dtype, old: Array | None) -> Iterator[Compared]:
        """`tensor` is cast to `dtype`, which gives `entry`. `old` is the node's copy."""
        if not entry.size:
            return
        flat = _flat(tensor.detach())
        width = max(BITS[entry.dtype] // 8, 1)
        kept = self._usable.pop(entry, None)
        is_known = kept is not None and kept.device == tensor.device
        if self._is_kept and not is_known:
            with torch.inference_mode(False):  # a later publish, outside that mode, must be able to write to it
                kept = torch.empty(entry.size, dtype=torch.uint8, device=tensor.device)
        for start in range(0, entry.size, SLAB_BYTES):
            stop = start + SLAB_BYTES
            new = flat[start // width : stop // width].to(dtype).view(torch.uint8)
            if old is None:
                yield from _whole_segments(entry, start, new)
            else:
                before = (
                    kept[start:stop] if kept is not None and is_known else self._stream(old[start:stop], new.device)
                )
                yield from _changes(entry, start, before, new)
            if kept is not None:
                kept[start:stop] = new
        if kept is not None:
            wait_for([kept])
            self._kept[entry] = kept

    def _stream(self, content: Array, device: torch.device) -> torch.Tensor:
        """The buffer is free again once the slab's changes have reached the host."""
        if self._staging is None:
            with torch.inference_mode(False):
                self._staging = torch.empty(
                    SLAB_BYTES, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
                )
        return self._staging[: len(content)].copy_(_from_numpy(content)).to(device, non_blocking=True)


def _whole_segments(entry: Entry, start: int, new: torch.Tensor) -> Iterator[Compared]:
    content = to_host(new)
    for at in range(0, len(content), SEGMENT_BYTES):
        yield Compared(entry, start + at, Change(None, content[at : at + SEGMENT_BYTES]), 0)


def _changes(entry: Entry, start: int, old: torch.Tensor, new: torch.Tensor) -> Iterator[Compared]:
    width = layout_of(entry.dtype).width
    lanes = new.view(views.INTEGERS[width])
    per_segment = SEGMENT_BYTES // width
    differs = lanes != old.view(lanes.dtype)
    by_segment = torch.nn.functional.pad(differs, (0, -len(lanes) % per_segment)).view(-1, per_segment)
    counts = to_host(by_segment.sum(1, dtype=torch.int32)).view(np.int32).tolist()
    sizes = [min(SEGMENT_BYTES, len(new) - at) for at in range(0, len(new), SEGMENT_BYTES)]
    is_whole = [count * (POSITION_BYTES + width) >= size for count, size in zip(counts, sizes, strict=True)]
    if any(is_whole):
        by_segment[[number for number, whole in enumerate(is_whole) if whole]] = False
    found = by_segment.view(-1).nonzero().view(-1)
    positions = to_host((found % per_segment).int()).view(np.uint32)
    values = to_host(lanes[found]).view(LANE_TYPES[width])
    taken = 0
    for number, (count, whole) in enumerate(zip(counts, is_whole, strict=True)):
        at = number * SEGMENT_BYTES
        if whole:
            change = Change(None, to_host(new[at : at + SEGMENT_BYTES]))
        else:
            change = Change(positions[taken : taken + count], values[taken : taken + count])
            taken = taken + count
        yield Compared(entry, start + at, change, count)


class DeviceTensor:
    """A live tensor's bytes, to write changes to. A strided tensor is staged on its device until `finish`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._integers = views.as_integers(tensor)
        self._flat = _flat(self._integers)
        self._bytes = self._flat.view(torch.uint8)

    def write(self, start: int, content: Array) -> None:
        for at in range(0, len(content), SLAB_BYTES):
            slab = to_device(content[at : at + SLAB_BYTES], self._bytes.device)
            self._bytes[start + at : start + at + len(slab)] = slab

    def scatter(self, changes: list[tuple[int, Array, Array]]) -> None:
        """Each is a segment's start in bytes, and its positions and values. No lane may be named twice."""
        width = changes[0][2].itemsize
        device = self._bytes.device
        lanes = self._bytes.view(views.INTEGERS[width])
        starts = np.array([(start // width, len(values)) for start, _, values in changes], np.int64)
        positions = to_device(np.concatenate([positions for _, positions, _ in changes]).view(np.int32), device)
        values = to_device(np.concatenate([values for _, _, values in changes]).view(np.uint8), device)
        firsts, counts = to_device(starts, device).unbind(1)
        lanes[firsts.repeat_interleave(counts, output_size=len(positions)) + positions] = values.view(lanes.dtype)

    def checksum(self) -> int:
        total = torch.zeros((), dtype=torch.int64, device=self._bytes.device)
        block_bytes = 4 * checksum.BLOCK_WORDS
        for start in range(0, len(self._bytes), SLAB_BYTES):
            slab = self._bytes[start : start + SLAB_BYTES]
            if len(slab) % block_bytes or slab.storage_offset() % 4:
                slab = torch.cat([slab, slab.new_zeros(-len(slab) % block_bytes)])
            words = slab.view(torch.int32).view(-1, checksum.BLOCK_WORDS).long().bitwise_and_(0xFFFFFFFF)
            blocks = start // block_bytes + torch.arange(len(words), device=words.device)
            total += (words.mul_(_word_keys(words.device)).sum(1) * checksum.block_key(blocks)).sum()
        return int(to_host(total).view(np.uint64)[0])

    def finish(self) -> None:
        if not self._integers.is_contiguous():
            self._integers.copy_(self._flat.view(self._integers.shape))


@cache
def _word_keys(device: torch.device) -> torch.Tensor:
    return to_device(checksum.WORD_KEYS.astype(np.int64), device)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """With a stride of 1 even for a single element, as a view of another dtype needs."""
    contiguous = views.as_integers(tensor.resolve_conj().resolve_neg()).contiguous().view(tensor.dtype)
    return contiguous.as_strided((tensor.numel(),), (1,))


def _from_numpy(content: Array) -> torch.Tensor:
    """Only to be read, while `content` lives. It goes by address because torch warns of read-only arrays."""
    if not content.flags.writeable:
        memory = (ctypes.c_byte * content.nbytes).from_address(address_of(content))
        content = np.frombuffer(memoryview(memory), content.dtype).reshape(content.shape)
    return torch.from_numpy(content)
