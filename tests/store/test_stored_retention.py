"""A home remembers how many versions it keeps."""

import errno
from unittest import mock

import pytest

from p2psync.store.retention import Limits
from p2psync.store.store import Residence
from tests.support.keeping import Keeper, Trainer

DENSE = 1.0


def restart(node, **limits):
    node.limits = Limits(**limits)
    node.restart()
    node.maintain()


def feed(node, trainer, count, rate=DENSE):
    for _ in range(count):
        node.follow(trainer, trainer.publish(rate))
        node.maintain()


@pytest.fixture
def trainer(tmp_path, no_fsync):
    return Trainer(tmp_path / "trainer", {"w": (400, 1000)})


@pytest.mark.parametrize("residence", Residence)
def test_a_start_without_the_setting_keeps_to_the_stored_one(tmp_path, trainer, residence):
    node = Keeper(tmp_path / "node", residence, keep_versions=100)
    feed(node, trainer, 14)
    restart(node)
    feed(node, trainer, 6)
    assert node.kept() == list(range(1, 21))

    restart(node, keep_versions="default")
    restart(node)
    feed(node, trainer, 6)
    assert node.kept()[0] > 16


@pytest.mark.parametrize("stored", [None, b"", b"0", b"\xff\xfe", b"default"])
def test_a_home_that_has_no_usable_setting_keeps_as_many_as_it_has(tmp_path, trainer, stored):
    node = Keeper(tmp_path / "node", keep_versions=100)
    feed(node, trainer, 14)
    (node.home / "keep_versions").unlink()
    if stored is not None:
        (node.home / "keep_versions").write_bytes(stored)
    restart(node)
    assert node.kept() == list(range(1, 15))

    for _ in range(4):  # and the number does not creep up with each start
        feed(node, trainer, 7)
        restart(node)
    assert set(range(29, 43)) <= set(node.kept())
    assert node.kept()[0] > 20


def test_the_first_version_after_such_a_start_costs_none_that_the_home_had(tmp_path, trainer):
    node = Keeper(tmp_path / "node", keep_versions=100)
    feed(node, trainer, 1)
    trainer.publish(DENSE)
    trainer.publish(DENSE)
    node.skip_to(trainer)  # which leaves version 1 with a snapshot of its own
    feed(node, trainer, 4)
    before = node.kept()
    (node.home / "keep_versions").unlink()
    restart(node)
    feed(node, trainer, 1)
    assert node.kept() == [*before, 8] and before[:2] == [1, 3]


def test_a_setting_that_a_full_disk_refused_does_not_give_way_to_the_one_before(tmp_path, trainer, monkeypatch):
    node = Keeper(tmp_path / "node")
    feed(node, trainer, 1)
    with monkeypatch.context() as patch:
        patch.setattr("p2psync.store.home.home.write_whole", mock.Mock(side_effect=OSError(errno.ENOSPC, "full")))
        restart(node, keep_versions=100)
    feed(node, trainer, 13)
    restart(node)
    assert node.kept() == list(range(1, 15))


def test_the_flag_and_the_argument_are_stored(nodes):
    with nodes.publisher(keep_versions=33):
        pass
    with nodes.publisher():
        assert (nodes.folder / "trainer/keep_versions").read_text() == "33\n"
    assert "'default'" in nodes.run("relay", "x", "--keep-versions", "0", status=2)[1]
    with nodes.publisher(keep_versions="default"):
        assert (nodes.folder / "trainer/keep_versions").read_text() == "default 0\n"
