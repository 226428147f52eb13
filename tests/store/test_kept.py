"""Which versions a home keeps, what it costs on disk, and reading them beside the store."""

import errno
import os
import re

import pytest
import torch

from p2psync.errors import FormatError, HomeError, NoRoomError, NotKeptError
from p2psync.protocol.records import NOTHING, Position
from p2psync.store import retention
from p2psync.store.disk import compaction
from p2psync.store.disk.audit import audit
from p2psync.store.disk.kept_versions import open_kept
from p2psync.store.home.home import Home
from p2psync.store.memory.residence import Residence
from p2psync.store.pins import Pins
from p2psync.store.store import Store
from p2psync.units import parse_bytes
from tests.support.disk import read_image
from tests.support.keeping import Keeper, Trainer, bytes_in, rebuilds
from tests.support.lab import ROOT

pytestmark = pytest.mark.usefixtures("no_fsync")

LARGE = {f"layer.{number}": (500, 500) for number in range(4)}
LARGE_BYTES = 2_000_000


@pytest.fixture
def short_log(monkeypatch):
    monkeypatch.setattr(retention, "REPLAY_LIMIT", 5)
    monkeypatch.setattr(compaction, "_STEP_BYTES", 1)


@pytest.fixture
def trainer(tmp_path):
    return Trainer(tmp_path / "trainer")


def advance(trainer, count, *others, **options):
    for _ in range(count):
        seal = trainer.publish(**options)
        for other in others:
            other.follow(trainer, seal)
            other.maintain()
        trainer.maintain()


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize("residence", Residence)
@pytest.mark.parametrize("keep", [1, 3, 11])
def test_the_newest_versions_outlast_compactions_and_restarts(trainer, tmp_path, short_log, residence, keep):
    node = Keeper(tmp_path / "node", residence, keep_versions=keep)
    for version in range(1, 25):
        if version == 9:
            trainer.run.masters["added"] = torch.ones(5)
        node.follow(trainer, trainer.publish())
        node.jobs.maintain()  # one segment, so that a snapshot mixes versions
        if version % 3 == 0:
            node.maintain()
        if version % 7 == 0:
            node.restart()
        kept = node.kept()
        assert kept[-keep:] == list(range(1, version + 1))[-keep:]
        assert {position.version for position in node.store.kept} >= set(kept[-keep:])
        assert len(kept) <= keep + 10
        assert rebuilds(node.home, kept[0], trainer.states[kept[0]])
    assert all(rebuilds(node.home, version, trainer.states[version]) for version in kept)
    assert len(node.store.log.seals) <= max(keep, 10)


@pytest.mark.parametrize("residence", Residence)
def test_versions_outlast_a_skip_and_a_trainer_that_starts_from_nothing(trainer, tmp_path, residence):
    node = Keeper(tmp_path / "node", residence, keep_versions=6)
    advance(trainer, 3, node)
    advance(trainer, 4)
    node.skip_to(trainer)
    advance(trainer, 1, node)
    afresh = Trainer(tmp_path / "afresh", {"other": (30, 30)})
    advance(afresh, 1, node, version=20)
    node.restart()
    assert node.kept() == [1, 2, 3, 7, 8, 20]
    assert all(rebuilds(node.home, it, (trainer.states | afresh.states)[it]) for it in node.kept())
    with pytest.raises(NotKeptError, match=r"version 5 is not kept in .*, which keeps 1 to 3, 7 to 8, 20$"):
        open_kept(node.home, 5)


def test_a_number_that_two_terms_used_means_the_later(trainer, tmp_path):
    node = Keeper(tmp_path / "node", keep_versions=9)
    heir = Trainer(tmp_path / "heir")
    advance(trainer, 3, node)
    heir.run.step(1e-3)
    heir.publish(position=Position(0, 1, 2))
    node.skip_to(heir)
    assert rebuilds(node.home, 2, heir.states[2]) and rebuilds(node.home, None, heir.states[2])
    assert rebuilds(node.home, Position(0, 0, 2), trainer.states[2])


def test_by_default_small_patches_keep_twelve_versions_and_dense_ones_no_old_snapshot(trainer, monkeypatch):
    monkeypatch.setattr(retention, "REPLAY_LIMIT", 16)
    shelves = []
    for version in range(1, 35):
        advance(trainer, 1)
        assert trainer.kept()[-12:] == list(range(1, version + 1))[-12:]
        shelves.append(len(list(trainer.home.path.glob("kept/*"))))
    assert (max(shelves), sum(shelves[15:31])) == (1, 11)
    for _ in range(20):
        advance(trainer, 1, rate=0.02)
        assert not list(trainer.home.path.glob("kept/*"))


def test_a_version_can_be_read_after_its_files_are_gone(trainer, short_log):
    advance(trainer, 7)
    kept = open_kept(trainer.home, 6)
    expected = open_kept(trainer.home, 6).read(0).copy()
    advance(trainer, 25)
    assert 6 not in trainer.kept()
    assert (kept.read(0) == expected).all()


def test_a_disk_without_hard_links_only_keeps_fewer(trainer, short_log, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    advance(trainer, 7)
    assert (trainer.kept(), "takes no hard links" in caplog.text) == ([5, 6, 7], True)


@pytest.mark.operations
@pytest.mark.parametrize("residence", Residence)
@pytest.mark.parametrize(("rate", "share"), [(3e-6, 2.25), (3e-5, 3.0), (0.02, 2.7)])
def test_a_home_stays_under_its_limit_after_every_write(tmp_path, monkeypatch, residence, rate, share):
    monkeypatch.setattr(compaction, "_STEP_BYTES", 1)
    limit = int(share * LARGE_BYTES)
    mapped = LARGE_BYTES if residence is Residence.MAPPED_FILE else 0  # a file with no name, which `bytes_in` misses
    trainer = Trainer(tmp_path / "trainer", LARGE)
    node = Keeper(tmp_path / "node", residence, max_disk=limit + mapped, keep_versions=50)
    pins = Pins(node.store, ROOT)
    sizes = []
    bases = set()
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *given: (pwrite(*given), sizes.append(bytes_in(node.home.path)))[0])
    for version in range(1, 61):
        seal = trainer.publish(rate)
        if version == 40:
            node.skip_to(trainer)
        elif not 35 < version < 40:
            node.follow(trainer, seal)
        if version % 9 == 0:
            pins.serve_manifest(f"peer-{version}", False, NOTHING, 0.0)
        node.maintain() if version % 2 else node.jobs.maintain()
        trainer.maintain()
        bases.update(node.home.path.glob("snapshot/*.base"))
    assert 0.85 * limit < max(sizes) <= limit
    assert len(bases) > 3
    assert all(rebuilds(node.home, version, trainer.states[version]) for version in node.kept())
    assert node.kept()[-1] == 60


def test_old_patches_give_way_first_then_pins_then_kept_versions(tmp_path, short_log):
    trainer = Trainer(tmp_path, keep_versions=50, max_disk=10**9)
    pins = Pins(trainer.store, ROOT)
    quota = trainer.store.quota
    advance(trainer, 12)
    pins.serve_manifest("peer", False, NOTHING, 0.0)
    (for_peer,) = tmp_path.glob("scratch/pin-*")
    Pins(trainer.store, ROOT, "mirror").serve_manifest("mirror", False, NOTHING, 0.0)
    (for_mirror,) = set(tmp_path.glob("scratch/pin-*")) - {for_peer}
    advance(trainer, 4)

    def spares():
        paths = tmp_path / "log/0-0-14.patch", for_peer, tmp_path / "kept/1", tmp_path / "kept/3", for_mirror
        return [path.exists() for path in paths]

    seen = [spares()]
    for most in range(bytes_in(tmp_path), 0, -500):
        quota.free_up(10**9 - (128 << 10) - most)
        if spares() != seen[-1]:
            seen.append(spares())
    assert seen[0] == [True] * 5 and [False, False, False, True, True] in seen and seen[-1] == [False] * 5
    assert all(state == sorted(state) for state in seen)
    assert trainer.kept() == [15, 16]


@pytest.mark.parametrize("residence", Residence)
def test_a_limit_that_is_too_small_names_one_that_will_do(tmp_path, residence):
    trainer = Trainer(tmp_path / "trainer", LARGE)
    node = Keeper(tmp_path / "node", residence, max_disk=3_000_000)
    seal = trainer.publish()
    with pytest.raises(NoRoomError, match=r"max_disk is 3,000,000 bytes, but weights of 2\.00 MB need") as refusal:
        node.follow(trainer, seal)
    least, ample = (int(parse_bytes(text)) for text in re.findall(r"[0-9.]+ MB", str(refusal.value))[1:])
    node = Keeper(node.home.path, residence, max_disk=least)
    node.follow(trainer, seal)
    advance(trainer, 2, node)
    seal = trainer.publish(0.02)
    with pytest.raises(NoRoomError, match=f"the patch of version 4 needs more; {ample / 1e6:.2f} MB leaves room"):
        node.follow(trainer, seal)
    assert node.store.held.position.version == 3
    with pytest.raises(NoRoomError, match="weights of"):
        Keeper(node.home.path, residence, max_disk=3_000_000)
    Keeper(node.home.path, residence, max_disk=ample).follow(trainer, seal)


def test_an_audit_of_a_sound_home_finds_nothing_and_changes_nothing(trainer, short_log):
    advance(trainer, 8)
    before = read_image(trainer.home.path)
    progress = []
    result = audit(trainer.home, 2, lambda *told: progress.append(told))
    assert (result.findings, result.small_files_parse, result.root) == ([], True, trainer.store.held.root)
    assert result.position == result.floor == Position(0, 0, 8)
    assert (result.kept, progress[-1]) == (trainer.store.kept, (32_000, 32_000))
    assert 0 < bytes_in(trainer.home.path) - result.disk_bytes < 1000
    assert read_image(trainer.home.path) == before


@pytest.mark.parametrize(
    ("name", "offset", "newest"),
    [
        ("log/0-0-7.patch", 60, 6),
        ("log/0-0-8.patch", -3, 7),
        ("snapshot/1.pack", 3000, 5),
        ("snapshot/0-0-5.base", 400, 5),
        ("kept/1/0-0-3.patch", -3, 8),
        ("kept/1/versions", 50, 8),
        ("floor.copy", 2, 8),
        ("invite", 20, None),
        ("format", 2, None),
    ],
)
def test_an_audit_names_the_damaged_file(trainer, short_log, name, offset, newest):
    advance(trainer, 8)
    flip(trainer.home / name, offset)
    result = audit(trainer.home)
    assert trainer.home / name in [finding.path for finding in result.findings]
    assert (result.position and result.position.version, result.small_files_parse) == (newest, newest is not None)
    assert newest is None or rebuilds(trainer.home, newest, trainer.states[newest])


def test_a_damaged_segment_is_never_read_as_a_kept_version(trainer):
    advance(trainer, 3)
    flip(trainer.home / "log" / "0-0-1.patch", 3000)
    with pytest.raises(HomeError, match=r"version 2 cannot be rebuilt from .*'layer\.0' is damaged"):
        open_kept(trainer.home, 2).read(0)


def test_a_home_of_a_newer_format_is_left_as_it_is(trainer):
    advance(trainer, 2)
    (trainer.home / "format").write_text("p2psync home 3\nwith more to say\n")
    before = read_image(trainer.home.path)
    for use in (Home.lock, Home.create, open_kept):
        with pytest.raises(FormatError, match="upgrade p2psync"):
            use(trainer.home)
    assert "upgrade p2psync" in audit(trainer.home).findings[0].problem
    assert read_image(trainer.home.path) == before


def test_a_start_removes_a_lent_folder_only_once_its_client_is_gone(trainer):
    (abandoned := trainer.home / ".lent-0123").mkdir()
    with trainer.home.lend_folder() as folder:
        (abandoned / "lock").touch()
        Store(trainer.home, ROOT, 1, Residence.MEMORY)
        assert (folder.exists(), abandoned.exists()) == (True, False)
    assert not folder.exists()


def test_a_folder_of_the_users_named_share_is_no_share(trainer):
    advance(trainer, 2)
    (trainer.home / "share").mkdir()
    assert Keeper(trainer.home.path).store.held.position.version == 2
