"""Whether tensors share bytes, worked out from their addresses and strides. No memory is read, on any device."""

from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
import torch

from p2psync.codec.dtypes import Array

_MOST_WORK = 1_000_000  # of numpy's search, which is exponential at worst. Slices and transposes take a few steps


def bytes_spanned(tensor: torch.Tensor) -> int:
    """Returns the number of bytes from its first to its last, with the gaps between."""
    count = tensor.numel()
    if count and not tensor.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return count * tensor.element_size()


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two of its elements have one address, as after `expand` or `unfold`."""
    if tensor.is_contiguous():
        return False
    # Two such elements first differ on some axis. Both can be moved so that one of them has index 0 there.
    rest = _layout(tensor)
    for _ in range(tensor.ndim):
        if _share_bytes(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


def overlapping_pair(tensors: Mapping[str, torch.Tensor]) -> tuple[str, str] | None:
    """Returns the names of two that share a byte. Views that only interleave, like a matrix's columns, share none."""
    starts = sorted((str(each.device), each.data_ptr(), name) for name, each in tensors.items() if each.numel())
    earlier: list[tuple[str, int, str]] = []  # the device, end and name of each that may reach the next start
    for device, start, name in starts:
        earlier = [(place, end, other) for place, end, other in earlier if place == device and end > start]
        for _, _, other in earlier:
            if _share_bytes(_layout(tensors[other]), _layout(tensors[name])):
                return other, name
        earlier.append((device, start + bytes_spanned(tensors[name]), name))
    return None


def _layout(tensor: torch.Tensor) -> Array:
    """Returns an array at the tensor's address, which may be a device's: it must never be read or printed."""
    width = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{width}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * width for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_bytes(one: Array, other: Array) -> bool:
    """Whether they overlap. It is also True where numpy gives up before ruling that out."""
    return bool(np.may_share_memory(one, other, max_work=_MOST_WORK))  # type: ignore[arg-type]  # any int will do
