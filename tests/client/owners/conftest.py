from contextlib import closing

import pytest

from tests.client.owners.trainer import Trainer, each_makes_groups
from tests.support.processes import PATIENCE, Nodes
from tests.support.ranks import SharedJob


@pytest.fixture(scope="package")
def shared_job(tmp_path_factory):
    with closing(SharedJob(tmp_path_factory, each_makes_groups)) as shared:
        yield shared


@pytest.fixture
def trainer(shared_job, tmp_path):
    with closing(Trainer(shared_job.in_step(), tmp_path / "trainer")) as started:
        yield started


@pytest.fixture(scope="package")
def root_of(tmp_path_factory):
    """The root that weights get from a single process."""
    with closing(Nodes(tmp_path_factory.mktemp("alone"))) as nodes:
        publisher = nodes.publisher()

        def root_of(weights):
            publisher.wait(publisher.publish(weights), nodes=0, timeout=PATIENCE)
            return publisher.status()["root"]

        yield root_of
