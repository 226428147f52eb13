"""The manual's commands, as they stand, on hosts of their own."""

import sys
from contextlib import closing

import pytest

from tests.network.reader import Reader
from tests.support.manual import blocks

pytestmark = pytest.mark.network


@pytest.fixture
def reader(lab, tmp_path):
    with closing(Reader(lab, tmp_path)) as started:
        yield started


def test_getting_started(reader):
    reader.follow("docs/getting-started.md")
    reader.assert_follows()
    assert (reader.place() / "profile.png").stat().st_size
    (program,) = blocks("docs/getting-started.md", "python")
    (reader.place() / "live.py").write_text(program)
    assert reader.type(f"{sys.executable} live.py").count("bytes") == 3


def test_two_machines(reader):
    reader.follow("docs/two-machines.md")
    reader.assert_follows("worker.example")
    reader.assert_follows("second.example")


def test_behind_nat(reader):
    reader.follow("docs/nat.md")
    reader.assert_follows("worker.example")
    reader.assert_follows("office.example")


def test_simulation(reader):
    reader.follow("docs/simulation.md")
    assert (reader.place() / "7b.png").stat().st_size
    (scenario,) = blocks("docs/simulation.md", "toml")
    (reader.place() / "own.toml").write_text(scenario)
    assert "12" in reader.type("p2psync simulate own.toml")
