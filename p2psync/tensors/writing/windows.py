"""Seeing extents of live tensors as a few flat buffers on their device, so that one operation covers many of them.

A *window* is such a buffer, of about `device.SLAB_BYTES` at most, in which each extent starts on a block of the
checksum. A long run of a contiguous tensor is a window as it stands. Small and strided tensors are *packed*: copied
into scratch memory, with zeros between them, and copied back if they change.
"""

from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from p2psync.codec.dtypes import Array
from p2psync.codec.rows import cut_into_batches
from p2psync.codec.runs import indices_in_runs, starts_of
from p2psync.tensors import device, views
from p2psync.tensors.boxes import boxes
from p2psync.tensors.described import DescribedTensors
from p2psync.tensors.writing.extents import BLOCK_BYTES, Extents, blocks_in

_LONG_SPANS_PER_SLAB = 8  # a shorter span costs less to pack than its own kernel launches would
_WORD_BYTES = 4  # the widest lane, and the checksum's word


class Window(NamedTuple):
    """Which extents a window has, and where. It holds no bytes."""

    chosen: Array  # the indices of its extents, among those that were cut
    offsets: Array  # in bytes, of each extent within the window
    size: int  # in bytes, a multiple of `BLOCK_BYTES`
    is_packed: bool
    spans: Extents  # its extents, with those that are neighbours in both the tensor and the window joined
    span_firsts: Array  # for each span, the place in `chosen` of its first extent


def cut_into_windows(live: DescribedTensors, extents: Extents, packs_all: bool = False) -> list[Window]:
    """Returns windows that have each of the extents once. Those must be on one device.

    `packs_all` gives the fewest windows, in the extents' order, for a caller that waits for each.
    """
    long_span = device.SLAB_BYTES // _LONG_SPANS_PER_SLAB
    is_viewable = _is_viewable(live, extents, long_span) & (not packs_all)
    # Spans that will be packed are kept short, so that a packed window ends soon after it is full.
    stretches = extents.starts // np.where(is_viewable, device.SLAB_BYTES, long_span)
    is_unpadded = extents.sizes % BLOCK_BYTES == 0
    is_first = np.ones(len(extents.sizes), np.bool_)
    is_first[1:] = (np.diff(extents.tensors) != 0) | (np.diff(stretches) != 0)
    is_first[1:] |= np.diff(extents.starts) != extents.sizes[:-1]
    is_first[1:] |= ~(is_unpadded[1:] & is_unpadded[:-1])
    firsts = np.flatnonzero(is_first)
    counts = np.diff(firsts, append=len(is_first))
    spans = extents.select(firsts)._replace(sizes=np.add.reduceat(extents.sizes, firsts))

    def window_of(numbers: Array, is_packed: bool) -> Window:
        chosen = firsts[numbers].repeat(counts[numbers]) + indices_in_runs(counts[numbers])
        padded = BLOCK_BYTES * blocks_in(extents.sizes[chosen])
        span_firsts = starts_of(counts[numbers])
        return Window(chosen, starts_of(padded), int(padded.sum()), is_packed, spans.select(numbers), span_firsts)

    stands_alone = (is_viewable & is_unpadded)[firsts] & (spans.sizes >= long_span)
    windows = [window_of(numbers, is_packed=False) for numbers in np.flatnonzero(stands_alone)[:, None]]
    packed = np.flatnonzero(~stands_alone)
    batches = cut_into_batches(BLOCK_BYTES * blocks_in(spans.sizes[packed]), device.SLAB_BYTES - long_span)
    return windows + [window_of(packed[batch], is_packed=True) for batch in batches]


def _is_viewable(live: DescribedTensors, extents: Extents, long_span: int) -> Array:
    """Returns whether each extent is of a long, contiguous tensor, and so aligned that torch can view it as words."""
    is_fit = live.is_dense & (live.structure.sizes >= long_span) & (live.addresses % _WORD_BYTES == 0)
    for number in np.intersect1d(np.flatnonzero(is_fit), extents.tensors).tolist():
        tensor = live.tensors[number]
        is_fit[number] = tensor.storage_offset() * tensor.itemsize % _WORD_BYTES == 0
    is_viewable: Array = is_fit[extents.tensors] & (extents.starts % _WORD_BYTES == 0)
    return is_viewable


class OpenWindow:
    """A window's bytes on the device, as `content`, which is flat uint8. It never waits for the device.

    A packed window lies at the start of `scratch`, and what is written to it reaches the tensors only in `write_back`.
    """

    def __init__(self, live: DescribedTensors, window: Window, scratch: torch.Tensor) -> None:
        self._live = live
        self._window = window
        self._is_dense = live.is_dense[window.spans.tensors]
        self._in_tensors = _flat_bytes(live, window.spans.select(self._is_dense))
        if window.is_packed:
            self.content = scratch[: window.size]
            self._pack()
        else:
            (self.content,) = self._in_tensors

    def write_back(self, is_changed: Array) -> None:
        """Copies the changed extents of a packed window to their tensors. `is_changed` has a flag for each extent."""
        if not self._window.is_packed:
            return
        is_span_changed = np.logical_or.reduceat(is_changed, self._window.span_firsts)
        flags = is_span_changed[self._is_dense].tolist()
        if any(flags):
            torch._foreach_copy_(list(compress(self._in_tensors, flags)), list(compress(self._in_window, flags)))
        for box, in_window in self._strided_boxes(is_span_changed):
            views.as_integers(box).copy_(in_window)

    def _pack(self) -> None:
        sizes = self._window.spans.sizes
        gaps = -sizes % BLOCK_BYTES
        if gaps.any():
            self.content.zero_()
        self._slots = torch.split(self.content, np.column_stack([sizes, gaps]).ravel().tolist())[::2]
        self._in_window = list(compress(self._slots, self._is_dense.tolist()))
        if self._in_tensors:
            torch._foreach_copy_(self._in_window, self._in_tensors)
        for box, in_window in self._strided_boxes(np.ones_like(self._is_dense)):
            in_window.copy_(views.as_integers(box.resolve_conj().resolve_neg()))

    def _strided_boxes(self, is_chosen: Array) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields views of the chosen spans of strided tensors, each with integers of its shape in the window."""
        spans = self._window.spans
        for span in np.flatnonzero(is_chosen & ~self._is_dense).tolist():
            tensor = self._live.tensors[spans.tensors[span]]
            slot = self._slots[span].view(views.INTEGERS[tensor.itemsize])
            first = int(spans.starts[span]) // tensor.itemsize
            filled = 0
            for box in boxes(tensor, first, first + len(slot)):
                yield box, slot[filled : filled + box.numel()].view(box.shape)
                filled += box.numel()


def _flat_bytes(live: DescribedTensors, spans: Extents) -> list[torch.Tensor]:
    """Returns a uint8 view of each span. Their tensors must be contiguous."""
    tensors = [live.tensors[number] for number in spans.tensors.tolist()]
    # Not `view(-1)`: the stride must be 1 even for a single element, as a view of another dtype needs.
    flat = [tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in tensors]
    for span in np.flatnonzero(spans.sizes < live.structure.sizes[spans.tensors]).tolist():
        flat[span] = flat[span].narrow(0, int(spans.starts[span]), int(spans.sizes[span]))
    return flat
