"""A home whose files changed while the node was away, or behind its back."""

import os
from contextlib import nullcontext
from pathlib import Path
from random import Random

import pytest

from p2psync.errors import Error, HomeError
from p2psync.protocol.records import Position
from p2psync.store.home.home import Home
from p2psync.store.jobs import Jobs
from p2psync.swarm.actions import Assemble, EstimateFetch
from tests.faults.lives import BACK_AT, LAST, ROLES, Life, Story, is_exact, open_store, small_scale
from tests.support.disk import quick_folder, read_image, write_image

pytestmark = pytest.mark.faults

STRAYS = [
    "log/notes.patch",
    "log/0-0-07.patch",
    "log/0-0-3.patch",
    "log/0-0-99.patch/",
    "log/0-0-99999999999999999999.patch",
    "log/.DS_Store",
    "snapshot/01.pack",
    "snapshot/٣.pack",
    "snapshot/77.pack",
    "snapshot/9.pack/",
    "snapshot/1x-2-3.base",
    "snapshot/0-0-2.base",
    "snapshot/.origin.0123abcd.tmp",
    "scratch/folder/",
]


@pytest.fixture(scope="module")
def story():
    with small_scale(), quick_folder() as folder:
        yield Story(Path(folder).resolve())


@pytest.fixture
def tmp_path(no_fsync):
    with quick_folder() as folder:
        yield Path(folder).resolve()


def lived(story, role):
    life = Life(story, story.empty_home(role))
    for step in life.steps():
        step()
    return life


def flipped(content, offset, bit):
    return content[:offset] + bytes([content[offset] ^ 1 << bit]) + content[offset + 1 :]


def damages(content, flips):
    """By name; None is deletion. Half of the flips are near the ends, where the headers and trailers are."""
    random = Random(len(content))
    size = len(content)
    ends = [*range(min(50, size)), *range(max(size - 30, 0), size)]
    for offset in random.choices(ends, k=flips // 2) + random.choices(range(size), k=flips // 2):
        yield f"bit {(bit := random.randrange(8))} of byte {offset}", flipped(content, offset, bit)
    yield from {"cut by one": content[:-1], "halved": content[: size // 2], "emptied": b"", "deleted": None}.items()
    yield from {"zeroed": bytes(size), "extended": content + random.randbytes(100)}.items()


@pytest.mark.parametrize("role", ROLES)
def test_damage_to_any_file_gives_the_version_or_not_ready_and_is_repaired(story, role, record_property):
    whole = read_image(lived(story, role).folder)
    count = 0
    for name in [name for name, content in whole.items() if content and name != "format"]:
        for how, content in damages(whole[name], flips=24):
            image = {key: value for key, value in (whole | {name: content}).items() if key != name or value is not None}
            write_image(image, folder := story.empty_home(role))
            try:
                for _ in range(2):  # the first start removes files, and must not forget what they showed
                    store = story.check(folder, LAST)
                assert role != "trainer" or store.home.position("reserved").version == LAST
                if store.held is None:
                    story.converge(role, LAST)
                    count += 1
            except Exception as error:
                error.add_note(f"{name}: {how}")
                raise
    assert count > 50
    record_property("damage", f"{role}: {30 * (sum(map(bool, whole.values())) - 1)} cases, {count} needed peers")


@pytest.mark.parametrize("role", ROLES[1:])
@pytest.mark.parametrize("lost", ["log", "snapshot", ("log", "snapshot")])
def test_a_home_that_lost_whole_folders_keeps_its_floor(story, role, lost):
    image = read_image(lived(story, role).folder)
    write_image({name: it for name, it in image.items() if not name.startswith(lost)}, story.empty_home(role))
    story.check(story.folder / role, LAST)
    story.converge(role, LAST)


@pytest.mark.parametrize("role", ROLES[1:])
def test_stray_files_do_no_harm(story, role):
    image = read_image(lived(story, role).folder)
    strays = {name.rstrip("/"): None if name.endswith("/") else Random(0).randbytes(300) for name in STRAYS}
    base = next(name for name in image if name.endswith(".base"))
    strays |= {"log/0-0-500.patch": image[f"log/0-0-{LAST}.patch"], "snapshot/0-0-500.base": image[base]}
    write_image(strays | image, folder := story.empty_home(role))
    assert story.check(folder, LAST, may_be_unready=False).floor.version == LAST
    assert not any((folder / name).exists() for name in ("log/0-0-3.patch", "snapshot/77.pack", "log/0-0-500.patch"))


def test_a_node_that_waits_for_a_version_that_nobody_has_says_how_to_go_on(story):
    folder = lived(story, "follower").folder
    (folder / "log" / "0-0-500.patch").write_bytes(b"it may have been a patch")
    jobs = Jobs(open_store(folder), nullcontext)
    seal = story.patches[BACK_AT][0]
    jobs.do(EstimateFetch("peer", seal, story.manifests[BACK_AT]))
    jobs.do(Assemble(seal, seal.position))
    assert jobs.store.held is None
    assert "must reach 500" in str(jobs.last_error) and "remove 'floor' and 'floor.copy'" in str(jobs.last_error)
    for name in ("floor", "floor.copy"):
        (folder / name).unlink()
    story.check(folder, LAST, may_be_unready=False)


@pytest.mark.parametrize("name", ["reserved", "floor"])
def test_no_flipped_bit_changes_a_position(tmp_path, name):
    (home := Home(tmp_path)).save_position(name, position := Position(1, 2, 345))
    whole = read_image(tmp_path)
    for file, content in whole.items():
        for damaged in [flipped(content, offset, bit) for offset in range(len(content)) for bit in range(8)]:
            (tmp_path / file).write_bytes(damaged)
            assert home.position(name) == position
        (tmp_path / file).write_bytes(content)
    write_image({file: flipped(content, 5, 0) for file, content in whole.items()}, tmp_path)
    with pytest.raises(HomeError, match=f"{name} is damaged: it fails its check. Remove it"):
        home.position(name)
    (tmp_path / name).unlink()
    home.save_position(name, position)
    assert read_image(tmp_path) == whole


@pytest.mark.parametrize("name", ["format", "identity.key", "root.key", "invite"])
def test_a_file_that_peers_cannot_repair_is_read_right_or_named(tmp_path, name):
    def secrets():
        (home := Home(tmp_path)).create()
        return home.invite(), home.root_key().private_bytes_raw(), home.identity().private_bytes_raw()

    Home(tmp_path).create()
    Home(tmp_path).own_swarm()
    expected = secrets()
    content = (tmp_path / name).read_bytes()
    cases = [flipped(content, offset, bit) for offset in range(len(content)) for bit in range(8)]
    reasons = []
    for damaged in cases + [content[:length] for length in range(len(content))]:
        (tmp_path / name).write_bytes(damaged)
        try:
            assert secrets() == expected
        except Error as error:
            reasons.append(str(error).replace(str(tmp_path), ""))
    assert len(reasons) > len(content)
    assert all(name in reason for reason in reasons)
    assert name == "format" or not any(content[40:56].decode() in reason for reason in reasons)


def test_a_home_that_lost_its_format_file_says_how_to_mend_it(story):
    folder = lived(story, "follower").folder
    (folder / "format").unlink()
    with pytest.raises(HomeError, match="write 'p2psync home 2' to its 'format' file"):
        open_store(folder)
    (folder / "format").write_text("p2psync home 2")
    story.check(folder, LAST, may_be_unready=False)


@pytest.mark.parametrize("role", ROLES[1:])
def test_scrubbing_finds_damage_that_nobody_asks_for(story, role):
    life = lived(story, role)
    store = life.store
    segments = life.store.tip_segments
    for _ in range(segments):
        store.scrub()
    assert not store.is_suspect
    if role == "relay":
        for pack in life.folder.glob("snapshot/*.pack"):
            os.truncate(pack, pack.stat().st_size - 1)
    else:
        store.current.weights.read(segments - 1)[0] ^= 1
    for _ in range(segments):
        store.scrub()
    assert store.is_suspect
    life.jobs.maintain()
    missing = store.state().missing
    assert (store.held, len(missing)) == (None, 1)
    store.offer_segment(story.segments[LAST][min(missing)])
    assert is_exact(store, story.states[LAST])


@pytest.mark.parametrize("role", ROLES[1:])
def test_a_logged_patch_that_the_next_one_passes_over_is_not_replayed(story, role):
    """A trainer whose `record` failed at its very end builds on the version before."""
    life = Life(story, story.empty_home("trainer"))
    life.start()
    life.publish(1)
    before = read_image(life.folder)
    life.publish(2)
    dead_end = (life.folder / "log" / "0-0-2.patch").read_bytes()
    write_image(before, story.empty_home("trainer"))
    life.reported = 1
    life.start()
    life.store.home.save_position("reserved", Position(0, 0, 2))
    life.publish(3)
    write_image(read_image(life.folder) | {"log/0-0-2.patch": dead_end}, story.empty_home(role))
    story.check(story.folder / role, 3, may_be_unready=False)
