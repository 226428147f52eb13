import os
from contextlib import closing

import pytest
import torch
from hypothesis import HealthCheck, settings

from p2psync.codec.warmup import warm_up
from tests.support.processes import Nodes

pytest_plugins = ["tests.support.no_skips"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        warm_up(["BF16", "U8", "F32"])  # once, so that the many processes of the tests find the kernels cached


@pytest.fixture
def nodes(tmp_path):
    started = Nodes(tmp_path)
    yield started
    started.close()


@pytest.fixture(scope="module")
def module_nodes(tmp_path_factory):
    """Like `nodes`, for all the tests of a file."""
    with closing(Nodes(tmp_path_factory.mktemp("module"))) as started:
        yield started


@pytest.fixture
def no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
