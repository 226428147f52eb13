"""`BatchWriter` with each placement and backend, on a version that no node holds."""

import numpy as np
import pytest
import torch

from p2psync.codec.checksum import checksum
from p2psync.ipc.lease import Checksums
from p2psync.store.memory.weights import Weights
from p2psync.tensors import views
from p2psync.tensors.described import DescribedTensors
from p2psync.tensors.errors import BadCopyError
from p2psync.tensors.sharding.regions import Region
from p2psync.tensors.writing.backends import HOST
from p2psync.tensors.writing.batch_writer import BatchWriter
from p2psync.tensors.writing.placements import ConvertedPlacement, NodeVersion, Target, WholePlacement
from p2psync.tensors.writing.shard_placement import ShardPlacement

WEIGHTS = torch.arange(1.0, 25).view(4, 6) / 7
TABLE = views.table_of({"w": WEIGHTS})
COLUMNS = ((0, 4),), ((2, 5),)


def targets(dtype, region=None):
    return [Target("w", 0, TABLE.tensors["w"], dtype, region)]


PLACEMENTS = {  # each with what the live tensor must come to hold
    "whole": (WholePlacement(TABLE, targets("F32")), WEIGHTS),
    "shard": (ShardPlacement(TABLE, targets("F32", Region((4, 6), 4, COLUMNS))), WEIGHTS[:, 2:5]),
    "rounded": (ConvertedPlacement(TABLE, targets("BF16"), np.array([48])), WEIGHTS.bfloat16()),
    "rounded shard": (
        ConvertedPlacement(TABLE, targets("BF16", Region((4, 6), 2, COLUMNS)), np.array([24])),
        WEIGHTS[:, 2:5].bfloat16(),
    ),
}

pytestmark = [
    pytest.mark.parametrize("route", [HOST, 0], ids=["host", "device"]),
    pytest.mark.parametrize(("placement", "expected"), PLACEMENTS.values(), ids=PLACEMENTS),
]


def node_version(steps):
    weights = Weights(TABLE)
    weights.fill(0, views.bytes_of(WEIGHTS))
    return NodeVersion(weights, Checksums(TABLE, np.array([checksum(weights.read(0), 0)], np.uint64)), steps)


def test_a_wrong_tensor_is_copied_and_an_exact_one_is_left_alone(route, placement, expected):
    live = torch.zeros(expected.shape, dtype=expected.dtype)
    versions = [live._version]
    for _ in range(2):
        BatchWriter(placement, route).update(DescribedTensors.of({"w": live}), node_version([]), 1)
        assert torch.equal(live, expected)
        versions.append(live._version)
    assert versions[0] < versions[1] == versions[2]


@pytest.mark.parametrize("steps", [None, []])
def test_damage_in_the_nodes_copy_is_noticed(route, placement, expected, steps):
    live = torch.zeros(expected.shape, dtype=expected.dtype)
    version = node_version(steps)
    version.weights.read(0)[4 * 2 + 3] ^= 1  # the exponent of a value that every placement holds
    with pytest.raises(BadCopyError, match="'w'"):
        BatchWriter(placement, route).update(DescribedTensors.of({"w": live}), version, 1)
