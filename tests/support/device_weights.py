"""Weights for the tests of the device path, and the bounds that those tests hold it to."""

import torch

from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.tensors import device
from tests.support.weights import ALL_DTYPES, random_bits

SLAB_BYTES = 4 * SEGMENT_BYTES
SCRATCH_BYTES = 512_000_000 * SLAB_BYTES // device.SLAB_BYTES  # the promised bound, scaled down as the slab is


def changed(tensor, share, seed=0):
    """Returns a copy, with the same strides, in which about this share of the elements differ."""
    result = tensor.clone()
    integers = result.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])
    is_chosen = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed)) < share
    integers ^= is_chosen.to(integers.dtype)
    return result


def all_changed(state, share, seed=0):
    return {name: changed(tensor, share, seed + number) for number, (name, tensor) in enumerate(state.items())}


def split_into(count, slabs=3):
    """Returns nearly so many slabs of bf16 weights, as `count` tensors whose order is not that of their names."""
    whole = torch.randn(slabs * SLAB_BYTES * 15 // 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    return {f"layers.{number}": part.clone() for number, part in enumerate(whole.chunk(count))}


def odd_weights():
    """Every dtype, and the shapes and strides that a slab's edges can trip over."""
    generator = torch.Generator().manual_seed(0)
    state = {str(dtype): random_bits((33, 10), dtype, generator) for dtype in ALL_DTYPES}
    return state | {
        "scalar": torch.tensor(1.0),
        "empty": torch.ones(0, 3),
        "three bytes": torch.arange(3, dtype=torch.uint8),
        "long": torch.randn(SLAB_BYTES // 2 + 77, generator=generator).bfloat16(),
        "permuted": torch.randn(7, 331, 613, generator=generator).permute(2, 0, 1),
        "bytes": random_bits((SEGMENT_BYTES + 1,), torch.uint8, generator),
    }


def odd_views(state):
    """Adds views that no copy keeps: with gaps, expanded, misaligned, conjugated, negated and tied."""
    pairs = torch.view_as_complex(state["permuted"][:9, :, :2].contiguous())
    return state | {
        "gaps": state["long"][1::3],
        "expanded": state["three bytes"].expand(SLAB_BYTES // 2, 3),
        "misaligned": state["bytes"][1:],
        "conjugated": pairs.conj(),
        "negated": pairs.conj().imag,
        "tied": state["long"],
    }
