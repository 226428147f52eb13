from contextlib import closing

import pytest

from simulations.netlab.availability import why_unavailable
from simulations.netlab.lab import open_lab
from tests.network.swarm import Swarm


@pytest.fixture
def lab():
    if reason := why_unavailable():
        pytest.skip(reason)
    with open_lab() as opened:
        yield opened


@pytest.fixture
def swarm(lab, tmp_path):
    with closing(Swarm(tmp_path)) as started:
        yield started
