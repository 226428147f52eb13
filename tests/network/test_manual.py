"""The manual's commands, as they stand, on hosts of their own."""

import sys
from contextlib import closing

import pytest

from tests.network.reader import VERSIONS, Reader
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


def test_operating(reader):
    """The pages that begin with a swarm that runs."""
    reader.follow("docs/two-machines.md", keep=lambda line: "--base" not in line)
    reader.assert_follows("worker.example")
    reader.follow("docs/troubleshooting.md")
    reader.host = "trainer.example"
    reader.follow("docs/versions.md")
    reader.assert_holds("v2", step=2)
    reader.assert_follows("worker.example", version=VERSIONS + 1, step=2)


def test_keys(reader):
    real = {"CHECKPOINT": "checkpoints/checkpoint-1", "/somewhere/safe": "safe", "worker-1.example": "worker.example"}
    reader.follow("docs/two-machines.md", keep=lambda line: "join" not in line and "doctor" not in line)
    reader.host = "worker.example"
    reader.type("p2psync join invite --home run/worker --out weights/ --listen 0.0.0.0:4001")
    reader.host = "trainer.example"
    reader.stop("run/trainer")
    for line in ("cp run/trainer/invite run/trainer/root.key .", "mkdir safe"):
        reader.type(line)
    reader.follow("docs/keys.md", placeholders=real)
    reader.assert_follows("worker.example", version=VERSIONS + 1, step=1)


def test_a_mirror(reader):
    real = {"CHECKPOINT": "--watch checkpoints --listen none", "s3://my-bucket": "bucket"}  # test-mirror has S3
    reader.follow("docs/mirror.md", placeholders=real)
    reader.type("p2psync export --home run/worker -o newest")
    reader.assert_holds("newest")
