import shutil
import sys
import tarfile

import pytest

from tests.install.environments import CHECKOUT, uv


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The wheel is built from the sdist, so it also shows that the sdist is whole."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, CHECKOUT)
    return folder


@pytest.fixture(scope="session")
def wheel(built):
    (path,) = built.glob("*.whl")
    return path


@pytest.fixture(scope="session")
def sdist(built):
    (path,) = built.glob("*.tar.gz")
    return path


@pytest.fixture(scope="session")
def suite(sdist, tmp_path_factory):
    """The sdist without its package, so that its tests can only import the installed one."""
    folder = tmp_path_factory.mktemp("suite")
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    (root,) = folder.iterdir()
    shutil.rmtree(root / "p2psync")
    return root
