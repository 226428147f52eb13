"""Comparing two slabs on their device, and bringing the changes to the host as a `ChangeBatch`.

The device lays the batch's bytes out itself, so the host does no work for each changed lane.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from p2psync.codec.change_batch import ChangeBatch, Slots
from p2psync.codec.changes import POSITION_BYTES
from p2psync.codec.dtypes import Array
from p2psync.tensors import device, views
from p2psync.tensors.comparing.slabs import BLOCK_BYTES, Slab, padded

T = TypeVar("T")
Numbers = TypeVar("Numbers", Array, torch.Tensor)

_WORD_BYTES = 8
_ADD_BYTES = 0x0101010101010101  # a word times this has the sum of the word's bytes in its top byte
_SCRATCH_PER_LANE = 64  # the bytes of indices that it takes to put one changed lane in its place


class SlabBounds(NamedTuple):
    """Where a slab's segments lie, as int64 tensors on the device with an element for each segment."""

    first_blocks: torch.Tensor
    last_blocks: torch.Tensor
    block_counts: torch.Tensor
    first_lanes: torch.Tensor
    dense_counts: torch.Tensor  # with so many lanes changed, a segment goes whole


class QueuedChanges(NamedTuple):
    """A slab's changes, on their way to the host."""

    slots: Slots
    data: device.Download
    lanes_changed: Array  # int64, for each slot; 0 where there were no old bytes

    def result(self) -> tuple[ChangeBatch, Array]:
        """Returns the changes, in memory of their own, and `lanes_changed`. It waits for them if it must."""
        return ChangeBatch(self.slots, self.data.result()), self.lanes_changed


def one_behind(queued: Iterable[T]) -> Iterator[T]:
    """Yields each item only once the next is made. By then a slab's changes have arrived, with no further wait."""
    held: list[T] = []
    for item in queued:
        held.append(item)
        if len(held) > 1:
            yield held.pop(0)
    yield from held


def upload_bounds(slabs: Sequence[Slab], target: torch.device) -> list[SlabBounds]:
    """Sends the bounds of all slabs at once. Later, a small copy might have to queue behind a whole slab's."""
    columns = []
    for slab in slabs:
        first_blocks = slab.offsets // BLOCK_BYTES
        block_counts = slab.padded_sizes // BLOCK_BYTES
        last_blocks = first_blocks + block_counts - 1
        columns.append([first_blocks, last_blocks, block_counts, slab.offsets // slab.width, _dense_counts(slab)])
    uploaded = device.queue_upload(np.concatenate(columns, axis=1), target)
    return [SlabBounds(*part) for part in torch.split(uploaded, [len(slab.sizes) for slab in slabs], dim=1)]


def find_changes(slab: Slab, bounds: SlabBounds, old: torch.Tensor | None, new: torch.Tensor) -> QueuedChanges:
    """Compares two packed slabs, and waits for the device once.

    A segment goes whole if there is no `old`, or if its changes would be no smaller.
    """
    if old is None:
        zeros = np.zeros(len(slab.sizes), np.int64)
        slots = np.column_stack([slab.segments, slab.offsets, slab.sizes, zeros])
        return QueuedChanges(slots, device.Download(new), zeros)
    found = _differing_lanes(slab, bounds, old, new)
    counts = found.counts_on_host

    # The host lays out the slots as the device lays out the bytes: first the sparse changes, then the whole segments.
    is_whole = counts >= _dense_counts(slab)
    sparse_counts = np.where(is_whole, 0, counts)
    sparse_sizes = POSITION_BYTES * (sparse_counts + _value_words(sparse_counts, slab.width))
    whole_sizes = np.where(is_whole, slab.padded_sizes, 0)
    wholes_start = padded(int(sparse_sizes.sum()))
    offsets = np.where(is_whole, wholes_start + _starts_of(whole_sizes), _starts_of(sparse_sizes))
    lengths = np.where(is_whole, slab.sizes, counts)
    widths = np.where(is_whole, 0, slab.width)
    slots = np.column_stack([slab.segments, offsets, lengths, widths])

    data = new.new_zeros(wholes_start + int(whole_sizes.sum()))
    if len(found.lanes):
        _gather_sparse(bounds, found, new.view(views.INTEGERS[slab.width]), data)
    if is_whole.any():
        _gather_whole(bounds, found, new, data[wholes_start:])
    return QueuedChanges(slots[counts > 0], device.Download(data), counts[counts > 0])


class _Found(NamedTuple):
    """What comparing a slab gives. The tensors are on the device."""

    lanes: torch.Tensor  # int64, ascending: the slab's lanes that differ, without those of whole segments
    counts: torch.Tensor  # int64: how many lanes differ in each segment
    is_whole: torch.Tensor
    counts_on_host: Array


def _dense_counts(slab: Slab) -> Array:
    return -(-slab.sizes // (POSITION_BYTES + slab.width))


def _value_words(counts: Numbers, width: int) -> Numbers:
    """Returns the room that so many values take, in units of a position."""
    words: Numbers = (counts * width + (POSITION_BYTES - 1)) // POSITION_BYTES
    return words


def _starts_of(sizes: Numbers) -> Numbers:
    starts: Numbers = sizes.cumsum(0) - sizes
    return starts


def _differing_lanes(slab: Slab, bounds: SlabBounds, old: torch.Tensor, new: torch.Tensor) -> _Found:
    lane_type = views.INTEGERS[slab.width]
    differs = new.view(lane_type) != old.view(lane_type)

    # The flags are added up eight at a time, as words. A sum of booleans would first copy them all to wider integers.
    words = differs.view(torch.int64).view(slab.size // BLOCK_BYTES, -1)
    by_block = words.sum(1).mul_(_ADD_BYTES).bitwise_right_shift_(56)
    totals = by_block.cumsum(0)[bounds.last_blocks]
    counts = totals.diff(prepend=totals.new_zeros(1))
    arriving_counts = device.Download(counts)

    # Leaving the whole segments out is what bounds the indices: one for each five bytes at most, whatever has changed.
    is_whole = counts >= bounds.dense_counts
    is_block_of_whole = is_whole.repeat_interleave(bounds.block_counts, output_size=len(words))
    words.masked_fill_(is_block_of_whole[:, None], 0)
    lanes = differs.nonzero()[:, 0]  # the one wait
    return _Found(lanes, counts, is_whole, arriving_counts.result().view(np.int64))


def _gather_sparse(bounds: SlabBounds, found: _Found, new_lanes: torch.Tensor, data: torch.Tensor) -> None:
    """Writes to the start of `data` each sparse segment's positions, then its values, and then padding."""
    width = new_lanes.itemsize
    positions = data.view(torch.int32)
    values = data.view(new_lanes.dtype)
    counts = found.counts.masked_fill(found.is_whole, 0)
    found_ends = counts.cumsum(0)
    # What to add to an index into `found.lanes`, to get its index into `positions`, and into `values`.
    position_shifts = _starts_of(_value_words(counts, width))
    value_shifts = (position_shifts + found_ends) * (POSITION_BYTES // width) - (found_ends - counts)
    at_once = device.SLAB_BYTES // _SCRATCH_PER_LANE
    for first in range(0, len(found.lanes), at_once):
        lanes = found.lanes[first : first + at_once]
        indices = torch.arange(first, first + len(lanes), device=data.device)
        segments = torch.bucketize(indices, found_ends, right=True)
        positions[position_shifts[segments].add_(indices)] = (lanes - bounds.first_lanes[segments]).int()
        values[value_shifts[segments].add_(indices)] = new_lanes[lanes]


def _gather_whole(bounds: SlabBounds, found: _Found, new: torch.Tensor, data: torch.Tensor) -> None:
    """Fills `data` with the whole segments and their padding, end to end."""
    counts = bounds.block_counts * found.is_whole
    total = len(data) // BLOCK_BYTES
    shifts = bounds.first_blocks - _starts_of(counts)
    blocks = shifts.repeat_interleave(counts, output_size=total)
    blocks += torch.arange(total, device=data.device)
    torch.index_select(_as_blocks(new), 0, blocks, out=_as_blocks(data))


def _as_blocks(content: torch.Tensor) -> torch.Tensor:
    return content.view(torch.int64).view(-1, BLOCK_BYTES // _WORD_BYTES)
