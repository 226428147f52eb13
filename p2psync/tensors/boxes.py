"""Reaching a run of a strided tensor's elements without making a contiguous copy of it."""

from collections.abc import Iterator

import torch


def boxes(tensor: torch.Tensor, first: int, stop: int) -> Iterator[torch.Tensor]:
    """Yields views that hold the elements from `first` to `stop`, in row-major order: at most two for each axis."""
    if stop - first == tensor.numel():
        yield tensor
        return
    per_row = tensor.numel() // len(tensor)
    while first < stop:
        row, into_row = divmod(first, per_row)
        whole_rows = 0 if into_row else (stop - first) // per_row
        if whole_rows:
            yield tensor[row : row + whole_rows]
            first += whole_rows * per_row
        else:
            count = min(per_row - into_row, stop - first)
            yield from boxes(tensor[row], into_row, into_row + count)
            first += count
