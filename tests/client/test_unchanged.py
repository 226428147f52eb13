"""The publisher's way of making a version only if the weights are not the node's already."""

import torch

from p2psync.client.publisher import skipping_unchanged
from tests.support.processes import PATIENCE


def test_only_a_difference_makes_a_version(nodes):
    publisher = nodes.publisher()
    weights = {"w": torch.zeros(4, dtype=torch.bfloat16)}
    with skipping_unchanged(publisher):
        assert [publisher.publish(weights), publisher.publish(weights)] == [1, 1]
        weights["w"].data[2] = -0.0
        assert [publisher.publish(weights), publisher.publish(weights)] == [2, 2]
        assert publisher.publish(weights | {"empty": torch.zeros(0)}) == 3
        assert publisher.rollback(1) == 4
        assert publisher.publish(weights) == 5
        publisher.files = {"chat_template.jinja": b"a"}
        assert [publisher.publish(weights), publisher.publish(weights)] == [6, 6]
    publisher.wait(nodes=0, timeout=PATIENCE)
    assert publisher.status()["reserved"] == 6
    assert publisher.publish(weights) == 7
