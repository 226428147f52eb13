"""Copying tensors into a slab on their own device, with no scratch memory but the slab."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from p2psync.tensors import views
from p2psync.tensors.boxes import boxes
from p2psync.tensors.comparing.slabs import Slab, padded


def pack(
    slab: Slab, tensors: Sequence[torch.Tensor] | Mapping[int, torch.Tensor], dtypes: Sequence[torch.dtype]
) -> torch.Tensor:
    """Returns the slab's bytes as new uint8, with each tensor cast to its dtype. It does not wait for the device.

    `tensors` and `dtypes` are indexed like the entries that were cut into slabs.
    """
    parts = slab.parts()
    allocate = torch.empty if slab.sizes.sum() == slab.size else torch.zeros
    packed = allocate(slab.size, dtype=torch.uint8, device=tensors[parts[0].tensor].device)
    # One call copies a whole list in a few launches, provided that all its pairs have the same two dtypes.
    targets: dict[tuple[torch.dtype, torch.dtype], list[torch.Tensor]] = defaultdict(list)
    sources: dict[tuple[torch.dtype, torch.dtype], list[torch.Tensor]] = defaultdict(list)
    packed_as: dict[torch.dtype, torch.Tensor] = {}
    offset = 0
    for number, start, size in parts:
        tensor, dtype = _as_copied(tensors[number], dtypes[number])
        if dtype not in packed_as:
            packed_as[dtype] = packed.view(dtype)
        count = size // dtype.itemsize
        first = start // dtype.itemsize
        target = packed_as[dtype].as_strided((count,), (1,), offset // dtype.itemsize)
        if tensor.is_contiguous() and not _is_lazy(tensor):
            targets[tensor.dtype, dtype].append(target)
            sources[tensor.dtype, dtype].append(tensor.as_strided((count,), (1,), tensor.storage_offset() + first))
        else:
            _copy_strided(target, tensor, first)
        offset += padded(size)
    for pair in targets:
        torch._foreach_copy_(targets[pair], sources[pair])
    return packed


def _is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its values are not those in its memory. `copy_` works them out."""
    return tensor.is_conj() or tensor.is_neg()


def _as_copied(tensor: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.dtype]:
    """Returns the view to copy from, and the dtype to copy to. What needs no arithmetic goes as integers."""
    if dtype != tensor.dtype or _is_lazy(tensor):
        return tensor.detach(), dtype
    integers = views.as_integers(tensor)
    return integers, integers.dtype


def _copy_strided(target: torch.Tensor, tensor: torch.Tensor, first: int) -> None:
    """Fills the flat `target` with the tensor's elements from `first` on, in row-major order."""
    filled = 0
    for box in boxes(tensor, first, first + len(target)):
        target[filled : filled + box.numel()].view(box.shape).copy_(box)
        filled += box.numel()
