"""A worker's store: what a restart finds, also after damage."""

import errno
import os
import shutil

import numpy as np
import pytest

from p2psync.checkpoint.out_folder import OutFolder
from p2psync.checkpoint.reader import Checkpoint
from p2psync.checkpoint.writer import write_checkpoint
from p2psync.codec import dense
from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.changes import Change
from p2psync.codec.table import Entry, Table
from p2psync.errors import CheckpointError, FormatError, HomeError, NoRoomError
from p2psync.protocol.records import NOTHING
from p2psync.store import retention
from p2psync.store.disk import compaction
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.home.home import Home
from p2psync.store.memory import changeset
from p2psync.store.memory.residence import Residence
from p2psync.store.store import Store
from p2psync.swarm.events import Outcome
from p2psync.system import memory
from p2psync.tensors.tensor_source import TensorSource
from tests.support.lab import ROOT, author, holds, open_replica
from tests.support.weights import Run

pytestmark = pytest.mark.usefixtures("no_fsync")


def publish(replica, state, maintain=True):
    seal = author(replica, state, os.urandom(16))
    while maintain and replica.maintain():
        pass
    return seal


def start_assembling(replica, source):
    replica.assemble(SealedManifest(source.current.seal, source.current.weights.manifest()))


def copy_segment(source, index):
    return source.serve_segment(source.current.weights.table.digest, index)


def test_a_restart_at_any_point_of_a_compaction_finds_the_last_version(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "REPLAY_LIMIT", 3)
    monkeypatch.setattr(compaction, "_STEP_BYTES", 1)
    run = Run()
    replica = open_replica(home := tmp_path / "home")
    for version in range(1, 20):
        publish(replica, state := run.step(), maintain=False)
        replica.maintain()  # one segment, so each snapshot mixes several versions
        restarted = open_replica(shutil.copytree(home, tmp_path / f"restart-{version}"))
        assert restarted.current.seal.position.version == version
        assert holds(restarted, state)
    assert not (home / "log" / "0-0-1.patch").exists()
    assert restarted.state().has_origin


def test_disk_use_stays_bounded_when_everything_changes(tmp_path):
    run = Run()
    replica = open_replica(tmp_path)
    for _ in range(30):
        publish(replica, run.step(0.02))
    used = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert used < 5 * replica.current.weights.table.size


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("place", [100, -5])
def test_a_damaged_log_gives_not_ready_and_never_an_older_version(tmp_path, version, place):
    run = Run()
    replica = open_replica(tmp_path)
    for _ in range(3):
        publish(replica, run.step())
    path = tmp_path / "log" / f"0-0-{version}.patch"
    data = bytearray(path.read_bytes())
    data[place] ^= 0x10
    path.write_bytes(data)
    for _ in range(2):
        restarted = open_replica(tmp_path)
        assert (restarted.current, restarted.floor.version) == (None, 3)


def test_a_start_that_runs_out_of_descriptors_removes_no_patch(tmp_path, monkeypatch):
    run = Run()
    store = open_replica(tmp_path)
    for _ in range(3):
        publish(store, state := run.step())
    real_open = os.open
    opened = set()

    def open_each_patch_once(path, *arguments, **options):
        """Listing the log succeeds, and replaying it does not."""
        if str(path).endswith(".patch") and path in opened:
            raise OSError(errno.EMFILE, "Too many open files")
        opened.add(path)
        return real_open(path, *arguments, **options)

    with monkeypatch.context() as exhausted:
        exhausted.setattr(os, "open", open_each_patch_once)
        with pytest.raises(OSError, match="Too many open files"):
            open_replica(tmp_path)
    assert holds(open_replica(tmp_path), state)


def test_a_failed_compaction_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "REPLAY_LIMIT", 1)
    run = Run()
    replica = open_replica(tmp_path)
    publish(replica, run.step())
    publish(replica, state := run.step(), maintain=False)
    before = os.listdir(tmp_path / "snapshot")
    replica.current.weights.read(3)[0] ^= 1
    assert (replica.maintain(), replica.is_suspect, replica.find_damage()) == (False, True, [3])
    assert os.listdir(tmp_path / "snapshot") == before
    assert not list(tmp_path.glob("scratch/*.pack"))
    assert holds(open_replica(tmp_path), state)


def test_a_base_model_that_shrinks_on_disk_is_only_of_no_help(tmp_path):
    source = open_replica(tmp_path / "source")
    path = tmp_path / "base.safetensors"
    publish(source, Run().state())
    write_checkpoint(path, source.current.weights)
    (home := Home(tmp_path / "new")).create()
    replica = Store(home, ROOT, 1, Residence.MEMORY, Checkpoint(path))
    os.truncate(path, 1000)
    assert replica.estimate_fetch(source.current.weights.manifest()) > 10**6
    start_assembling(replica, source)
    assert len(replica.state().missing) == 4


def test_an_out_folder_leaves_the_users_own_versions_alone(tmp_path):
    (tmp_path / "version-7").mkdir()
    with pytest.raises(CheckpointError, match="did not make"):
        OutFolder(tmp_path)
    assert os.listdir(tmp_path) == ["version-7"]


def test_one_shard_of_several_is_not_a_checkpoint(tmp_path):
    publish(replica := open_replica(tmp_path / "home"), Run().state())
    write_checkpoint(tmp_path / "model-00001-of-00004.safetensors", replica.current.weights)
    with pytest.raises(CheckpointError, match="one of 4 shards"):
        Checkpoint(tmp_path)


def test_a_download_resumes_after_a_restart(tmp_path):
    source = open_replica(tmp_path / "source")
    state = Run().state()
    publish(source, state)
    replica = open_replica(tmp_path / "new")
    start_assembling(replica, source)
    assert replica.offer_segment(copy_segment(source, 0)) is Outcome.DONE
    replica = open_replica(tmp_path / "new")
    assert (replica.current, replica.state().missing) == (None, {1, 2, 3})
    for index in (1, 2, 3):
        replica.offer_segment(copy_segment(source, index))
    assert holds(open_replica(tmp_path / "new"), state)


def test_a_segment_that_arrives_while_its_frame_is_passed_over_is_still_moved_on(tmp_path):
    run = Run()
    source = open_replica(tmp_path / "source")
    replica = open_replica(tmp_path / "new")
    publish(source, run.state())
    start_assembling(replica, source)
    old_segments = [copy_segment(source, index) for index in range(4)]
    seal = publish(source, state := run.step())
    theirs = source.log.find(seal.attempt)
    patch = replica.log.arriving(seal.attempt)
    for part in theirs.parts:
        patch.write(part, part.offset, theirs.file.read(part.offset, part.length))
    replica.decode_ahead(patch, seal.parts - 1)
    replica.offer_segment(old_segments[0])
    verified = replica.verify(seal, patch)
    replica.record(verified.sealed, patch)
    verified.commit()
    assert replica.state().missing == {1, 2, 3}
    assert [replica.offer_segment(segment) for segment in old_segments[1:]] == [Outcome.DONE] * 3
    assert holds(replica, state)


def test_clients_keep_the_old_version_while_a_node_skips_ahead(tmp_path):
    run = Run()
    source = open_replica(tmp_path / "source")
    replica = open_replica(tmp_path / "behind")
    for each in (source, replica):
        publish(each, first := run.state())
    publish(source, run.step())
    start_assembling(replica, source)
    replica.offer_segment(copy_segment(source, 0))
    assert replica.state().held.version == 1
    assert holds(replica, first)


def test_a_node_serves_what_it_has_assembled_and_the_rest_from_its_current_version(tmp_path):
    run = Run()
    source = open_replica(tmp_path / "source")
    replica = open_replica(tmp_path / "behind")
    for each in (source, replica):
        publish(each, first := run.state())
    publish(source, second := run.step())
    start_assembling(replica, source)
    replica.offer_segment(copy_segment(source, 0))
    for index, version, state in [(0, 2, second), (1, 1, first)]:
        served = copy_segment(replica, index)
        expected = TensorSource(state).read(index)
        assert served.position.version == version
        assert np.array_equal(dense.decode(served.payload, len(expected)), expected)


def test_a_newcomer_never_serves_a_segment_that_is_missing_or_damaged(tmp_path):
    source = open_replica(tmp_path / "source")
    replica = open_replica(tmp_path / "new")
    seal = publish(source, Run().state())
    start_assembling(replica, source)
    for index in (0, 1):
        replica.offer_segment(copy_segment(source, index))
    replica.tip.weights.read(1)[5] ^= 1
    positions = [replica.serve_segment(replica.state().table, index).position for index in (0, 1, 2, 99)]
    assert positions == [seal.position, NOTHING, NOTHING, NOTHING]
    assert (replica.is_suspect, replica.find_damage()) == (True, [1])


def test_a_model_that_does_not_fit_is_refused_with_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 10**9)
    with pytest.raises(NoRoomError, match=r"need 14\.00 GB of memory, and 1\.00 GB.*--weights-on-disk.*--only"):
        open_replica(tmp_path).new_draft(None, Table([Entry("w", "BF16", (7 * 10**9,))]))


def test_changes_spill_to_disk_past_their_budget(tmp_path):
    writer = changeset.ChangeWriter(tmp_path, budget=1000)
    changes = [Change(np.arange(100, dtype=np.uint32), np.full(100, number, np.uint16)) for number in range(3)]
    for number, change in enumerate(changes):
        writer.add(ChangeBatch.of({number: change}))
    assert os.fstat(writer.file.descriptor).st_dev == tmp_path.stat().st_dev
    read = writer.changes().read
    assert all(np.array_equal(read(number), change) for number, change in enumerate(changes))


def test_a_folder_with_files_of_its_own_is_not_taken_for_a_home(tmp_path):
    (tmp_path / "scratch").mkdir()
    with pytest.raises(HomeError, match="not a p2psync home"):
        Home(tmp_path).create()
    assert os.listdir(tmp_path) == ["scratch"]


@pytest.mark.parametrize(
    "slot",
    [(2, 0, 1, 2), (-1, 0, 1, 2), (0, 4, 1, 2), (0, -4, 1, 2), (0, 0, 2**61, 4), (0, 0, 9, 0), (0, 0, 1, 8)],
)
def test_changes_from_another_process_must_lie_in_their_file_and_table(tmp_path, slot):
    writer = changeset.ChangeWriter(tmp_path, budget=1000)
    writer.add(ChangeBatch.of({1: Change(np.ones(1, np.uint32), np.ones(1, np.uint16))}))
    assert changeset.ChangeSet.decode(writer.file, writer.changes().encode_slots(), segments=2).segments.tolist() == [1]
    with pytest.raises(FormatError, match="outside their file or their table"):
        changeset.ChangeSet.decode(writer.file, np.array(slot, np.int64).tobytes(), segments=2)
