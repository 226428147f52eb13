from contextlib import closing

import pytest

from tests.support.processes import Nodes


@pytest.fixture(scope="module")
def module_nodes(tmp_path_factory):
    """Like `nodes`, for all the tests of a file."""
    with closing(Nodes(tmp_path_factory.mktemp("module"))) as started:
        yield started
