"""`TensorWriter` with each placement and backend, on a version that no node holds."""

import numpy as np
import pytest
import torch

from p2psync.codec.checksum import checksum
from p2psync.tensors import views
from p2psync.tensors.sharding.regions import Region
from p2psync.tensors.writing.backends import DeviceBackend, HostBackend
from p2psync.tensors.writing.placements import NodeTensor, RoundedPlacement, ShardPlacement, WholePlacement
from p2psync.tensors.writing.tensor_writer import TensorWriter

WEIGHTS = torch.arange(1.0, 25).view(4, 6) / 7
COLUMNS = ((0, 4),), ((2, 5),)
PLACEMENTS = {  # each with what the live tensor must come to hold
    "whole": (WholePlacement(), WEIGHTS),
    "shard": (ShardPlacement(Region((4, 6), 4, COLUMNS)), WEIGHTS[:, 2:5]),
    "rounded": (RoundedPlacement("BF16", None), WEIGHTS.bfloat16()),
    "rounded shard": (RoundedPlacement("BF16", Region((4, 6), 2, COLUMNS)), WEIGHTS[:, 2:5].bfloat16()),
}

pytestmark = [
    pytest.mark.parametrize("backend", [HostBackend, DeviceBackend]),
    pytest.mark.parametrize(("placement", "expected"), PLACEMENTS.values(), ids=PLACEMENTS),
]


def node_tensor():
    table = views.table_of({"w": WEIGHTS})
    content = np.array(views.bytes_of(WEIGHTS))
    return NodeTensor(table, table.tensors["w"], content, checksum(content, 0))


def test_a_wrong_tensor_is_copied_and_an_exact_one_is_left_alone(backend, placement, expected):
    live = torch.zeros(expected.shape, dtype=expected.dtype)
    versions = [live._version]
    for _ in range(2):
        assert TensorWriter(placement, backend(live), [live]).update(node_tensor(), [])
        assert torch.equal(live, expected)
        versions.append(live._version)
    assert versions[0] < versions[1] == versions[2]


@pytest.mark.parametrize("steps", [None, []])
def test_damage_in_the_nodes_copy_is_noticed(backend, placement, expected, steps):
    live = torch.zeros(expected.shape, dtype=expected.dtype)
    source = node_tensor()
    source.content[4 * 2 + 3] ^= 1  # the exponent of a value that every placement holds
    assert not TensorWriter(placement, backend(live), [live]).update(source, steps)
