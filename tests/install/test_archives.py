"""What the wheel and the sdist hold."""

import tarfile
import zipfile

import pytest

import p2psync
from tests.install.environments import CHECKOUT, run

pytestmark = pytest.mark.slow


def tracked():
    return set(run("git", "ls-files", cwd=CHECKOUT).splitlines())


def test_the_sdist_holds_the_repository_less_its_ci(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == tracked() - {".ci/run"} | {"PKG-INFO"}


def test_the_wheel_holds_the_package_its_scenarios_and_the_licence(wheel):
    info = f"p2psync-{p2psync.__version__}.dist-info/"
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.startswith(info)}
        assert archive.read(info + "licenses/LICENSE") == (CHECKOUT / "LICENSE").read_bytes()
        assert "License-Expression: Apache-2.0" in archive.read(info + "METADATA").decode().splitlines()
    scenarios = {f"p2psync/simulator/scenarios/{path.name}" for path in CHECKOUT.glob("simulations/*.toml")}
    assert names == {name for name in tracked() if name.startswith("p2psync/")} | scenarios
    assert "p2psync/py.typed" in names
