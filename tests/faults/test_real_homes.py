"""Node processes on a file system that really fills up, and under a umask that hides nothing."""

import errno
import os
import stat
import subprocess

import pytest
from safetensors.torch import save_file

import p2psync
from p2psync.protocol.invite import Invite
from p2psync.store.home.home import Home
from tests.support.processes import LOOPBACK, PATIENCE, eventually, read_until
from tests.support.weights import Run, assert_same

pytestmark = pytest.mark.faults

NO_SPACE = os.strerror(errno.ENOSPC)


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "small").mkdir()
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "p2psync", folder], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this user cannot mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    with pytest.raises(OSError, match=NO_SPACE):
        (folder / "filler").write_bytes(bytes(17 << 20))
    return folder / "filler"


def test_a_trainer_on_a_full_disk_says_so_and_goes_on(small_disk, nodes):
    run = Run()
    publisher = nodes.publisher("small/trainer")
    subscriber = nodes.subscriber(publisher.invite)
    subscriber.wait(publisher.publish(first := run.state()), PATIENCE)
    filler = fill(small_disk)
    with pytest.raises(p2psync.NodeError, match=NO_SPACE):
        publisher.wait(publisher.publish(run.step()), nodes=1, timeout=PATIENCE)
    assert_same(subscriber.state_dict(), first)
    assert publisher.status()["reason"] == "disk_full"
    filler.unlink()
    subscriber.wait(publisher.publish(state := run.step()), PATIENCE)
    assert_same(subscriber.state_dict(), state)
    eventually(lambda: publisher.status()["reason"] is None)


def test_a_watching_trainer_outlasts_a_full_disk(small_disk, nodes, tmp_path):
    run = Run()
    folder = tmp_path / "checkpoints"
    folder.mkdir()
    save_file(run.state(), folder / "step-1.safetensors")
    command = nodes.start("publish", "--home", "small/trainer", "--listen", LOOPBACK, "--watch", folder)
    read_until(command, "Published version 1")
    subscriber = nodes.subscriber(small_disk / "trainer/invite")
    filler = fill(small_disk)
    save_file(state := run.step(), folder / "step-2.safetensors")
    assert NO_SPACE in next(line for line in command.stderr if "trying again" in line)
    filler.unlink()
    subscriber.wait(2, PATIENCE)
    assert_same(subscriber.state_dict(), state)


def test_a_follower_on_a_full_disk_says_so_restarts_and_goes_on(small_disk, nodes):
    def says_why():
        with pytest.raises(TimeoutError) as caught:
            subscriber.wait(2, timeout=0.2)
        return NO_SPACE in str(caught.value)

    run = Run()
    publisher = nodes.publisher()
    subscriber = nodes.subscriber(publisher.invite, "small/worker")
    subscriber.wait(publisher.publish(first := run.state()), PATIENCE)
    filler = fill(small_disk)
    publisher.publish(second := run.step())
    eventually(says_why)
    subscriber.close()
    subscriber = nodes.subscriber(publisher.invite, "small/worker")
    eventually(says_why)
    assert_same(subscriber.state_dict(), first)
    filler.unlink()
    assert subscriber.wait(2, PATIENCE) == 2
    assert_same(subscriber.state_dict(), second)


@pytest.fixture
def no_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def open_to_others(paths):
    return [str(path) for path in paths if stat.S_IMODE(path.lstat().st_mode) & 0o077]


def test_a_home_is_its_owners_alone_and_its_log_holds_no_secret(no_umask, nodes):
    run = Run()
    publisher = nodes.publisher()
    subscriber = nodes.subscriber(publisher.invite)
    for rate in [0.02] * 7 + [3e-7]:  # enough for a compaction
        subscriber.wait(publisher.publish(run.step(rate)), PATIENCE)
    homes = [Home(nodes.folder / name) for name in ("trainer", "worker")]
    eventually(lambda: all(any(home.path.glob("snapshot/*.base")) for home in homes))
    subscriber.close()
    publisher.close()
    keys = [homes[0].root_key(), *(home.identity() for home in homes)]
    raw = [Invite.decode(publisher.invite).secret, *(key.private_bytes_raw() for key in keys)]
    pems = [path.read_text().splitlines()[1][-40:] for home in homes for path in home.path.glob("*.key")]
    for home in homes:
        assert not open_to_others([home.path, *home.path.rglob("*")])
        log = (home / "node.log").read_text()
        assert "started as" in log
        for secret in [publisher.invite[70:110], *pems, *(it.hex() for it in raw), *(repr(it)[2:-1] for it in raw)]:
            assert secret not in log


def test_the_log_stays_private_when_it_is_rotated(no_umask, nodes):
    (home := Home(nodes.folder / "trainer")).create()
    (home / "node.log").touch(0o600)
    os.truncate(home / "node.log", 4 << 20)
    nodes.publisher().close()
    assert not open_to_others([home / "node.log", home / "node.log.1"])
