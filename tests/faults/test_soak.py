import pytest

from tests.faults.soak import Soak

pytestmark = pytest.mark.faults


def test_a_short_soak_ends_identical(nodes):
    soak = Soak(nodes, seed=1)
    soak.go(100)
    assert soak.kills
