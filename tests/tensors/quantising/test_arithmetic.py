"""The CPU's kernels and the torch operations for any device give the same bits, for every bf16 value."""

import pytest
import torch

from p2psync.codec.table import Entry
from p2psync.errors import UsageError
from p2psync.tensors import device, views
from p2psync.tensors.quantising.dequantising import dequantised
from p2psync.tensors.quantising.formats import layer_in
from p2psync.tensors.quantising.quantiser import LayerJob, Quantiser
from p2psync.tensors.sharding.dtensors import LocalShard
from p2psync.tensors.sharding.regions import Region
from tests.support.weights import assert_same, clone

FORMATS = ["fp8", "fp8-block", "int4"]


def quantise(weights, format_name, dtype=torch.bfloat16):
    layer = layer_in(format_name, Entry("w", views.code_of(dtype), tuple(weights.shape)), 32)
    jobs = [LayerJob(layer, weights, dtype)]
    quantiser = Quantiser()
    quantiser.measure(jobs, 2)
    return layer, clone(dict(quantiser.encode(jobs, 2)))


def every_bf16():
    """In order and shuffled within binades, so that values meet near and far maxima. The last blocks are partial."""
    values = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    shuffled = values.view(32, -1)[:, torch.randperm(2048, generator=torch.Generator().manual_seed(0))]
    return torch.cat([values, shuffled.flatten(), values[: 288 * 457 - 2 * len(values)]]).view(457, 288)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("is_fp32", [False, True])
def test_the_kernels_agree_with_torch(monkeypatch, small_slabs, format_name, is_fp32):
    weights = every_bf16()
    if is_fp32:
        low_bits = torch.randint(4, weights.shape, dtype=torch.int32) * 0x4000  # with ties
        weights = (weights.float().view(torch.int32) | low_bits).view(torch.float32)
    by_kernel = quantise(weights, format_name)[1]
    assert_same(quantise(weights.bfloat16(), format_name)[1], by_kernel)
    monkeypatch.setattr(device, "is_on_device", lambda tensor: True)
    assert_same(quantise(weights, format_name)[1], by_kernel)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format_name", FORMATS)
def test_each_weight_comes_back_within_half_a_step(format_name, dtype):
    weights = (0.02 * torch.randn(200, 288) * torch.logspace(-2, 2, 200)[:, None]).to(dtype)
    layer, state = quantise(weights, format_name, dtype)
    content = dequantised(layer, lambda entry: views.bytes_of(state[entry.name]), "F32")
    error = (torch.from_numpy(content).view(torch.float32).view(weights.shape) - weights.float()).abs()
    scales = state[layer.scales.name].float().repeat_interleave(layer.block[0], 0).repeat_interleave(layer.block[1], 1)
    scales = scales[:200, :288]
    # In int4, a block's maximum lies half a step beyond the last value, and a scale may be rounded down.
    bound = 0.53 * scales if layer.is_packed else torch.maximum(weights.float().abs() / 16, scales / 1024)
    assert (error <= bound).all() and error.any()


def test_int4_refuses_columns_that_are_cut_within_a_word():
    entry = Entry("w", "BF16", (4, 64))
    region = Region(entry.shape, 2, (((0, 4),), ((0, 22),)))
    shard = LocalShard(torch.ones(4, 22, dtype=torch.bfloat16), entry, region, object(), 3)
    with pytest.raises(UsageError, match="its columns in multiples of 8"):
        LayerJob(layer_in("int4", entry, 32), shard, torch.bfloat16)
