"""A base model in another float dtype than the swarm's."""

from itertools import permutations

import pytest
import torch

from p2psync.checkpoint.cast_base import read_cast_counterpart
from p2psync.tensors.tensor_source import TensorSource


@pytest.mark.parametrize(
    ("held", "wanted"), list(permutations([torch.bfloat16, torch.float16, torch.float32, torch.float64], 2)), ids=str
)
def test_each_segment_is_what_torch_would_cast_it_to(held, wanted):
    values = torch.randn(600_001, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    values[:6] = torch.tensor([-0.0, 1e-7, 1e6, float("-inf"), 1 + 2**-8, 1 + 3 * 2**-8])
    base = TensorSource({"w": values.to(held)})
    swarm = TensorSource({"w": values.to(held).to(wanted)})
    for index, segment in enumerate(swarm.table.segments):
        assert read_cast_counterpart(base, segment).tobytes() == swarm.read(index).tobytes()
