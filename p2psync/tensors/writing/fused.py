"""Writing a version's tensor into a part of an engine's parameter, which may fuse, shard or transpose it.

Unlike the placements of a `TensorWriter`, this maps indices on the parameter's device, and never stages or reads back
the parameter. So its cost follows the change, whatever the strides.
"""

from typing import NamedTuple

import torch


class SliceAxis(NamedTuple):
    """One axis of a `ParameterSlice`. Strides are in elements."""

    source_stride: int
    size: int
    target_stride: int


class ParameterSlice(NamedTuple):
    """A part of a parameter, and the part of the version's tensor, of the same shape, that it holds.

    All values are integers of the parameter's width, which keeps every NaN as it is. vLLM's `Placement` finds these.
    """

    target: torch.Tensor  # a view of the parameter, on its device
    source_offset: int  # in elements of the version's tensor, which is contiguous
    source_strides: tuple[int, ...]

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns a view of the elements of the version's tensor that this slice holds."""
        return whole.as_strided(self.target.shape, self.source_strides, whole.storage_offset() + self.source_offset)

    def copy(self, whole: torch.Tensor) -> None:
        self.target.copy_(self.part_of(whole))

    def scatter(self, indices: torch.Tensor, values: torch.Tensor, whole_length: int) -> None:
        """Writes the values that fall in this slice. `indices` are flat, int64, in the version's tensor, and unique."""
        indices = indices.to(self.target.device)
        values = values.view(self.target.dtype).to(self.target.device)
        target_strides = self.target.stride()
        is_whole_tensor = self.target.numel() == whole_length and self.source_strides == target_strides
        if not is_whole_tensor:
            is_inside, indices = self._locate(indices)
            indices = indices[is_inside]
            values = values[is_inside]
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.target.shape, target_strides, strict=True))
        self.target.as_strided([span], [1]).index_copy_(0, indices, values)

    def source_axes_interleave(self) -> bool:
        """Whether one axis steps inside the span of another, so that `scatter` could not tell where an index lies."""
        span = 0
        for axis in reversed(self._axes()):
            if axis.source_stride <= span:
                return True
            span += (axis.size - 1) * axis.source_stride
        return False

    def _locate(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns which of the indices lie in this slice, and each one's offset from the slice's first element."""
        rest = indices - self.source_offset
        offsets = torch.zeros_like(indices)
        is_inside = rest >= 0
        for axis in self._axes():
            steps = rest // axis.source_stride
            is_inside &= steps < axis.size
            rest = rest - steps * axis.source_stride
            offsets = offsets + steps * axis.target_stride
        is_inside &= rest == 0
        return is_inside, offsets

    def _axes(self) -> list[SliceAxis]:
        """Returns the axes of more than one element, from the outermost in the version's tensor."""
        axes = map(SliceAxis, self.source_strides, self.target.shape, self.target.stride())
        return sorted((axis for axis in axes if axis.size > 1), reverse=True)
