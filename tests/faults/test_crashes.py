"""A home that is stopped at every write, sync and rename: by a power cut, by kill -9, or by a full disk."""

import errno
import fnmatch
import os
from contextlib import suppress
from pathlib import Path

import pytest

from p2psync.errors import HomeError
from p2psync.store.home.home import Home
from p2psync.store.retention import Limits
from tests.faults import lives
from tests.faults.lives import AWAY_AFTER, BACK_AT, LAST, ROLES, Life, Story, is_exact, open_store, small_scale
from tests.support.disk import Disk, Killed, quick_folder, read_image, write_image
from tests.support.keeping import INVITE, rebuilds

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def story():
    with small_scale(), quick_folder() as folder:
        yield Story(Path(folder).resolve())


def new_life(story, role):
    (folder := story.empty_home("disk")).mkdir()
    return Disk(folder), Life(story, folder / role)


def record(story, role, ignores_sync=lambda label: False):
    """The disk, and what had been told to others by the time of each operation."""
    (disk, life), told = new_life(story, role), []

    def note(*_):
        told.append((life.reported, life.handed_out, life.is_skipping))

    disk.before = note
    disk.ignores_sync = ignores_sync
    with disk.recording():
        for step in life.steps():
            step()
    note()
    assert (life.reported, len(told)) == (LAST, len(disk.operations) + 1)
    return disk, told


def distinct_crashes(disk, told):
    """Each home once, with the most that had been promised when it could arise. Scratch is never read again."""
    homes = {}
    for count, promised in enumerate(told):
        for way, image in disk.crashes(count).items():
            key = frozenset(item for item in image.items() if "/scratch/" not in item[0])
            reported, handed_out, is_skipping = promised
            where = f"{way} after operation {count}, {disk.operations[count - 1][:2]}"
            homes[key, is_skipping] = image, reported, handed_out, is_skipping, where
    return list(homes.values())


def check_crash(story, role, image, reported, handed_out, is_skipping, where, states=None):
    folder = story.empty_home(role)
    write_image(image, story.folder)
    try:
        store = story.check(folder, reported, states, may_be_unready=is_skipping or not reported)
        assert store.home.position("reserved").version >= handed_out, "a number would be used again"
        assert not [*folder.rglob("*.tmp"), *folder.glob("scratch/*")], "litter is left"
    except Exception as error:
        error.add_note(where)
        raise


@pytest.mark.parametrize("role", ROLES)
def test_after_any_crash_a_home_has_its_version_and_catches_up(story, role, record_property):
    disk, told = record(story, role)
    done = {(operation.kind, os.path.splitext(operation.label)[1]) for operation in disk.operations}
    assert done >= {(kind, suffix) for kind in ("rename", "unlink") for suffix in (".patch", ".pack", ".base")}
    crashes = distinct_crashes(disk, told)
    for crash in crashes:
        check_crash(story, role, *crash)
        story.converge(role, crash[1])
    record_property("crashes", f"{role}: {len(told)} points, {len(crashes)} distinct homes")


@pytest.mark.parametrize(
    ("role", "synced"),
    [
        ("trainer", ""),
        ("trainer", "trainer"),
        ("trainer", "*/.reserved.*"),
        ("trainer", "*/scratch/*.pack"),
        ("follower", "*/scratch/" + "?" * 32),
        ("follower", "*/log"),
        ("follower", "*/snapshot/*.pack"),
        ("relay", "*/snapshot"),
        ("relay", "*/snapshot/.*.base.*"),
    ],
)
def test_the_harness_notices_a_missing_sync(story, role, synced):
    crashes = distinct_crashes(*record(story, role, lambda label: fnmatch.fnmatch(label, synced)))
    with pytest.raises((AssertionError, HomeError), match=r"went back|lost a version|used again|is damaged"):
        [check_crash(story, role, *crash) for crash in crashes]


@pytest.mark.parametrize("role", ROLES)
def test_what_a_node_reports_after_kill_9_survives_a_power_cut(story, role):
    """The restart sees files that the killed process never synced."""
    operations = record(story, role)[0].operations
    for count in [count for count, operation in enumerate(operations) if operation.kind == "sync"]:
        disk, life = new_life(story, role)
        disk.kill_at(count)
        with disk.recording():
            with pytest.raises(Killed):
                [step() for step in life.steps()]
            disk.recover()
            life.start()
        image = disk.crashes(len(disk.operations))["power cut"]
        check_crash(story, role, image, life.reported, life.handed_out, life.is_skipping, f"killed at {count}")


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("stays_full", [True, False], ids=["stays full", "full for a moment"])
def test_on_a_full_disk_a_node_says_why_keeps_its_version_and_goes_on(story, role, stays_full, record_property):
    points = record(story, role)[0].points_needing_space()
    for count in points[:: 1 if stays_full else 3]:
        (disk, life), images = new_life(story, role), []
        disk.fill_at(count, stays_full)
        with disk.recording():
            for step in life.steps():
                try:
                    step()
                    continue
                except (OSError, HomeError) as error:
                    reason = str(error)
                assert os.strerror(errno.ENOSPC) in reason, count
                held = life.store and life.store.held
                assert (
                    is_exact(life.store, life.states[life.reported]) if held else life.is_skipping or not life.reported
                )
                images.append((read_image(disk.folder), life.reported, life.handed_out, life.is_skipping))
                disk.recover()
                step()
            assert is_exact(life.store, story.states[LAST]), count
        images.append((disk.crashes(len(disk.operations))["power cut"], life.reported, life.handed_out, False))
        for image in images:
            check_crash(story, role, *image, f"full at {count}", life.states)
    record_property("full", f"{role}: {len(points)} points")


@pytest.mark.parametrize("role", ROLES)
def test_a_node_starts_again_on_a_disk_with_no_room_for_data(story, role):
    disk, life = new_life(story, role)

    def refuse(kind, label):
        if kind in ("create", "mkdir", "write"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with disk.recording():
        for step in life.steps():
            step()
        life.store.home.save_port(4001)
        disk.before = refuse
        Home(life.folder).save_port(4001)
        story.check(life.folder, LAST, may_be_unready=False)


@pytest.mark.parametrize("role", ROLES[1:])
def test_crashes_during_one_compaction_after_another_leave_no_pile(story, role):
    disk, life = new_life(story, role)
    with disk.recording():
        life.start()
        for version in (1, 2, 3):
            life.follow(version)
        for allowed in [count for count in range(1, 30) for _ in range(2)]:
            disk.kill_at(len(disk.operations) + allowed)
            with suppress(Killed):
                while life.store.maintain():
                    pass
            disk.recover()
            life.start()
            assert len(list(life.folder.glob("*/*.pack"))) <= 1
            assert len(list(life.folder.glob("kept/*"))) <= 1
            assert not list(life.folder.rglob("*.tmp"))
    assert (life.folder / "snapshot" / "0-0-3.base").exists()
    assert is_exact(open_store(life.folder), story.states[3])


@pytest.mark.parametrize("role", ROLES)
def test_no_crash_loses_a_version_that_is_to_be_kept(story, role, monkeypatch):
    monkeypatch.setattr(lives, "LIMITS", Limits(keep_versions=4))
    passed = [*range(1, LAST + 1)] if role == "trainer" else [*range(1, AWAY_AFTER + 1), *range(BACK_AT + 1, LAST + 1)]
    for image, reported, _, is_skipping, where in distinct_crashes(*record(story, role)):
        home = Home(story.empty_home(role))
        write_image(image, story.folder)
        store = open_store(home.path)
        home.save_invite(INVITE)
        # One that was on disk, and not yet reported, counts too.
        newest = max([reported, *(position.version for position in store.kept)])
        while store.maintain():
            pass
        for version in sorted({*passed, *(it.version for it in store.kept)} & {*range(newest + 1)})[-4:]:
            # A relay goes by headers, so it takes a torn last segment of its download for whole until it reads it.
            if not (role == "relay" and is_skipping and version > reported and "half zeros" in where):
                assert rebuilds(home, version, story.states[version]), where
