"""A relay's store: it follows, serves and repairs a swarm's weights with none of them in memory."""

import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import msgspec
import numpy as np
import psutil
import pytest
import torch

from p2psync.codec import dense
from p2psync.codec.frames import HEADER
from p2psync.protocol.records import NOTHING
from p2psync.store import retention
from p2psync.store.disk import compaction
from p2psync.store.home.home import Home
from p2psync.store.jobs import Jobs
from p2psync.store.memory import weights
from p2psync.store.memory.residence import Residence
from p2psync.store.store import Store
from p2psync.swarm.actions import Assemble, CheckSegment, Commit, EstimateFetch
from p2psync.swarm.events import Outcome
from p2psync.system.files import RawFile
from p2psync.tensors.tensor_source import TensorSource
from tests.support import lab as lab_module
from tests.support.lab import ROOT, Lab, author, holds, open_replica
from tests.support.weights import Run

pytestmark = pytest.mark.usefixtures("no_fsync")

SHAPES = {f"layer.{number}": (120, 100) for number in range(6)}
ALL = range(len(SHAPES))
SMALL_STEP = 1e-6  # changes every segment, with a sparse frame


def open_archive(folder):
    home = Home(folder)
    home.create()
    return Store(home, ROOT, 1, Residence.NOWHERE)


def is_segment_of(segment, state):
    expected = TensorSource(state).read(segment.index)
    return segment.position != NOTHING and np.array_equal(dense.decode(segment.payload, len(expected)), expected)


def serves(store, state):
    table = TensorSource(state).table
    return all(is_segment_of(store.serve_segment(table.digest, index), state) for index in range(len(table.segments)))


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


class Trainer:
    def __init__(self, folder):
        self.replica = open_replica(folder)
        self.run = Run(shapes=SHAPES)
        self.states = {}

    def publish(self, rate=SMALL_STEP):
        self.state = self.states[len(self.states) + 1] = self.run.step(rate)
        return author(self.replica, self.state, os.urandom(16))

    def segment(self, index):
        return self.replica.serve_segment(self.replica.state().table, index)


class Follower:
    """A store that is given the protocol's jobs directly."""

    def __init__(self, trainer, folder, open_store=open_archive):
        self.trainer = trainer
        self.folder = folder
        self.store = open_store(folder)
        self.jobs = Jobs(self.store, nullcontext)

    @property
    def version(self):
        return self.store.state().held.version

    def restarted(self, open_store=open_archive):
        return Follower(self.trainer, self.folder, open_store)

    def receive(self, seal):
        theirs = self.trainer.replica.log.find(seal.attempt)
        patch = self.store.log.arriving(seal.attempt)
        for part in theirs.parts:
            patch.write(part, part.offset, theirs.file.read(part.offset, part.length))

    def commit(self, seal):
        outcome = self.jobs.do(Commit(seal, ()))[-1].outcome
        self.store.log.discard(seal.attempt)
        return outcome

    def follow(self, versions=1, rate=SMALL_STEP, maintain=True):
        for _ in range(versions):
            self.receive(seal := self.trainer.publish(rate))
            assert self.commit(seal) is Outcome.DONE
            if maintain:
                self.maintain()
        return self

    def maintain(self):
        while self.store.is_suspect or not self.jobs.is_maintained:
            self.jobs.maintain()

    def skip_ahead(self):
        seal = self.trainer.replica.held
        manifest = self.trainer.replica.serve_manifest(origin=False).manifest
        self.jobs.do(EstimateFetch("peer", seal, manifest))
        assert self.jobs.do(Assemble(seal, seal.position))[-1].outcome is Outcome.DONE

    def offer(self, segment):
        return self.jobs.do(CheckSegment("peer", segment))[-1].outcome

    def fetch_missing(self):
        missing = sorted(self.store.state().missing)
        assert [self.offer(self.trainer.segment(index)) for index in missing] == [Outcome.DONE] * len(missing)
        return missing


@pytest.fixture
def trainer(tmp_path):
    return Trainer(tmp_path / "trainer")


@pytest.fixture
def relay(trainer, tmp_path):
    return Follower(trainer, tmp_path / "relay")


@pytest.fixture
def short_log(monkeypatch):
    """A compaction every three patches, of one segment a step."""
    monkeypatch.setattr(retention, "REPLAY_LIMIT", 3)
    monkeypatch.setattr(retention, "LOG_LIMIT", 4)
    monkeypatch.setattr(compaction, "_STEP_BYTES", 1)


@pytest.fixture
def lab_with_relays(monkeypatch):
    """Makes labs in which a node whose name starts with 'relay' keeps an archive."""

    def open_store(folder, base=None):
        return open_archive(folder) if folder.name.startswith("relay") else open_replica(folder, base)

    monkeypatch.setattr(lab_module, "open_replica", open_store)
    monkeypatch.setattr(
        lab_module, "holds", lambda store, state: (holds if store.is_in_memory else serves)(store, state)
    )
    return Lab


def test_a_relay_takes_no_shared_memory_and_a_restart_decodes_nothing(trainer, relay, short_log, monkeypatch):
    seals = [trainer.publish() for _ in range(8)]
    monkeypatch.setattr(weights, "shared_memory", lambda size: pytest.fail("it took shared memory"))
    for seal in seals:
        relay.receive(seal)
        relay.commit(seal)
        relay.maintain()
    assert serves(relay.store, trainer.state)
    read = RawFile.read
    longest = []
    monkeypatch.setattr(RawFile, "read", lambda file, at, length: (longest.append(length), read(file, at, length))[1])
    monkeypatch.setattr(dense, "decode", lambda *_: pytest.fail("it decoded a segment"))
    assert relay.restarted().store.state() == relay.store.state()
    assert max(longest) < 2000  # a trailer, and no dense frame


def test_disk_use_and_open_files_stay_bounded(trainer, relay):
    seals = [trainer.publish() for _ in range(60)] + [trainer.publish(0.02) for _ in range(20)]
    for seal in seals:
        trainer.replica.log.discard(seal.attempt)
    before = psutil.Process().num_fds()
    for seal in seals:
        relay.receive(seal)
        relay.commit(seal)
        relay.maintain()
        if seal.position.version in (60, 80):
            assert serves(relay.store, trainer.states[seal.position.version])
            assert psutil.Process().num_fds() <= before + 20  # the trainer's log keeps 16 open
    assert len(relay.store.tip.weights.chain.patches) < 5
    assert sum(path.stat().st_size for path in relay.folder.rglob("*") if path.is_file()) < 5 * 144_000


def test_a_compaction_ends_although_the_table_changes_with_every_version(trainer, relay, short_log):
    for step in range(24):
        trainer.run.masters.pop(f"added.{step - 2}", None)
        trainer.run.masters[f"added.{step}"] = torch.ones(step + 1)
        relay.follow(maintain=False).jobs.maintain()
        assert serves(relay.store, trainer.state)
    assert not (relay.folder / "log" / "0-0-8.patch").exists()
    assert serves(relay.restarted().store, trainer.state)


@pytest.mark.parametrize("stores", [(open_archive, open_replica), (open_replica, open_archive)])
def test_one_home_serves_a_relay_and_a_follower_at_any_point_of_a_compaction(trainer, tmp_path, short_log, stores):
    node = Follower(trainer, tmp_path / "home", stores[0])
    for version in range(1, 13):
        node.follow(maintain=False).jobs.maintain()
        for open_store in stores:
            copy = shutil.copytree(node.folder, tmp_path / f"{open_store.__name__}-{version}")
            restarted = Follower(trainer, copy, open_store)
            assert (restarted.version, serves(restarted.store, trainer.state)) == (version, True)
    assert not (node.folder / "log" / "0-0-1.patch").exists()
    assert serves(node.restarted(stores[1]).follow(5).restarted(stores[0]).store, trainer.state)


def test_a_crash_at_any_write_leaves_a_version_that_is_not_older_or_none(trainer, relay, short_log, tmp_path):
    crashes = []

    def copying_home_before(write):
        def copy_and_write(*arguments, **options):
            if not crashes or crashes[-1] is not None:
                crashes.append(None)
                folder = shutil.copytree(relay.folder, tmp_path / f"crash-{len(crashes)}")
                crashes[-1] = (folder, relay.store.floor.version, relay.version)
            return write(*arguments, **options)

        return copy_and_write

    seals = [trainer.publish() for _ in range(10)]
    segments = [trainer.segment(index) for index in ALL]
    with pytest.MonkeyPatch.context() as patched:
        for name in ("pwrite", "replace", "unlink"):
            patched.setattr(os, name, copying_home_before(getattr(os, name)))
        for seal in seals[:6]:
            relay.receive(seal)
            relay.commit(seal)
            relay.maintain()
        relay.skip_ahead()
        for segment in segments:
            relay.offer(segment)
    assert (relay.version, len(crashes) > 40) == (10, True)
    for folder, floor, held in crashes:
        restarted = Follower(trainer, folder)
        assert restarted.store.floor.version >= floor
        if restarted.version:
            assert restarted.version >= floor
            assert serves(restarted.store, trainer.states[restarted.version])
        else:
            assert not held or restarted.store.tip.seal == seals[-1]


@pytest.mark.parametrize("open_store", [open_archive, open_replica])
def test_a_download_goes_on_across_versions_and_restarts_and_is_served_meanwhile(trainer, tmp_path, open_store):
    trainer.publish()
    node = Follower(trainer, tmp_path / "home", open_store)
    node.skip_ahead()
    old = [trainer.segment(index) for index in ALL]
    assert node.offer(old[0]) is Outcome.DONE
    assert node.follow(2).offer(old[1]) is Outcome.DONE
    node = node.follow().restarted(open_store)
    assert (node.version, node.store.state().missing) == (0, {2, 3, 4, 5})
    served = [node.store.serve_segment(old[0].table, index) for index in (0, 1, 2)]
    assert [segment.position.version for segment in served] == [4, 4, 0]
    assert all(is_segment_of(segment, trainer.state) for segment in served[:2])
    assert node.offer(msgspec.structs.replace(old[2], payload=old[3].payload)) is Outcome.BAD
    assert [node.offer(segment) for segment in old[2:]] == [Outcome.DONE] * 4
    assert (node.version, serves(node.store, trainer.state)) == (4, True)


@pytest.mark.parametrize("open_store", [open_archive, open_replica])
def test_a_peer_is_not_blamed_when_the_log_cannot_roll_its_segment(trainer, tmp_path, open_store):
    trainer.publish()
    node = Follower(trainer, tmp_path / "home", open_store)
    node.skip_ahead()
    old = trainer.segment(0)
    flip(node.follow().folder / "log" / "0-0-2.patch", 4 + HEADER.size + 20)
    holding, checked = node.jobs.do(CheckSegment("peer", old))
    assert (checked.outcome, holding.oldest_usable.version) == (Outcome.RETRY, 2)
    node.fetch_missing()
    assert serves(node.store, trainer.state)


def test_the_log_stays_short_during_a_slow_download(trainer, relay, short_log):
    trainer.publish()
    relay.skip_ahead()
    stale = trainer.segment(5)
    for index in range(5):
        for _ in range(5):
            relay.follow(maintain=False).jobs.maintain()
        assert relay.offer(trainer.segment(index)) is Outcome.DONE
    assert len(relay.store.log.seals) < 15
    assert relay.offer(stale) is Outcome.RETRY
    relay.maintain()
    assert relay.restarted().store.state().missing == {5}
    assert relay.fetch_missing() == [5]
    assert serves(relay.store, trainer.state)


def test_skipping_ahead_keeps_the_segments_that_only_the_log_held(trainer, relay):
    relay.follow(3)
    trainer.run.masters["layer.4"] += 1
    trainer.publish(0)
    relay.skip_ahead()
    assert (relay.version, relay.store.log.seals, relay.fetch_missing()) == (0, (), [4])
    assert serves(relay.restarted().store, trainer.state)


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda home: flip(next(home.glob("snapshot/*.pack")), 5000), [0]),
        (lambda home: flip(home / "log" / "0-0-4.patch", 4 + HEADER.size + 20), [0]),
        (lambda home: os.truncate(next(home.glob("snapshot/*.pack")), 0), list(ALL)),
        (lambda home: (home / "log" / "0-0-4.patch").unlink(), list(ALL)),
    ],
    ids=["pack", "frame", "emptied pack", "lost patch"],
)
def test_damage_that_shows_in_serving_is_fetched_again_and_then_leaves_the_home(
    trainer, relay, short_log, damage, lost
):
    damage(relay.follow(5).folder)
    assert relay.store.serve_segment(relay.store.state().table, 0).position == NOTHING
    relay.maintain()
    assert (relay.version, relay.fetch_missing()) == (0, [0])
    relay.maintain()
    assert [0, *relay.fetch_missing()] == lost
    relay.follow()
    assert serves(relay.store, trainer.state)
    assert holds(open_replica(relay.folder), trainer.state)


def test_damage_that_shows_in_compacting_costs_only_that_segment(trainer, relay, short_log):
    flip(next(relay.follow(5).folder.glob("snapshot/*.pack")), 5000)
    relay.follow()
    assert [path.name for path in relay.folder.glob("snapshot/*.base")] == ["0-0-6.base"]
    assert relay.restarted().store.state().missing == {0}
    assert (relay.version, relay.fetch_missing()) == (0, [0])
    assert serves(relay.restarted().store, trainer.state)


@pytest.mark.parametrize("place", [4, 8, 10, 20], ids=["segment", "codec", "length", "hash"])
def test_a_damaged_header_is_refused_and_never_gives_an_older_version(trainer, relay, place):
    relay.follow(3).receive(seal := trainer.publish())
    flip(relay.folder / "scratch" / seal.attempt.hex(), place)
    assert (relay.commit(seal), relay.version) == (Outcome.BAD, 3)
    flip(relay.folder / "log" / "0-0-2.patch", place)
    for _ in range(2):
        restarted = relay.restarted()
        assert (restarted.version, restarted.store.floor.version) == (0, 3)


def test_a_compaction_on_a_full_disk_gives_its_space_back_and_keeps_what_arrived_meanwhile(
    trainer, relay, short_log, monkeypatch
):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer.publish()
    relay.skip_ahead()
    for index in range(5):
        relay.offer(trainer.segment(index))
    relay.follow(3, maintain=False).jobs.maintain()
    assert (relay.fetch_missing(), relay.version) == ([5], 4)
    packs = set(relay.folder.rglob("*.pack")) - {next(relay.folder.glob("scratch/*.pack"))}
    with monkeypatch.context() as full:
        full.setattr(os, "pwrite", no_space)
        relay.maintain()
    assert (relay.jobs.last_error.errno, set(relay.folder.rglob("*.pack"))) == (errno.ENOSPC, packs)
    assert (relay.version, relay.fetch_missing()) == (4, [])
    assert serves(relay.follow().store, trainer.state)


def test_running_out_of_descriptors_is_not_taken_for_damage(trainer, relay, monkeypatch):
    def too_many(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    relay.follow(2)
    with monkeypatch.context() as exhausted:
        exhausted.setattr(os, "open", too_many)
        assert not serves(relay.store, trainer.state)
        relay.maintain()
    assert (relay.version, serves(relay.store, trainer.state)) == (2, True)


@pytest.mark.parametrize("open_store", [open_archive, open_replica])
def test_segments_served_beside_the_worker_are_of_the_version_that_they_name(trainer, tmp_path, short_log, open_store):
    trainer.publish()
    node = Follower(trainer, tmp_path / "home", open_store)
    table = trainer.segment(0).table
    done = threading.Event()

    def serve():
        served = {}
        while not done.wait(0.0002):
            for segment in (node.store.serve_segment(table, index) for index in ALL):
                served[segment.index, segment.position, segment.payload] = segment
        return [segment for segment in served.values() if segment.position != NOTHING]

    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(serve)
        try:
            for _ in range(4):
                for wanted in (ALL[:3], ALL):  # the second download takes over from an unfinished one
                    trainer.publish()
                    node.skip_ahead()
                    for index in wanted:
                        assert node.follow().offer(trainer.segment(index)) is Outcome.DONE
                node.follow(4)
        finally:
            done.set()
    assert server.result()
    assert all(is_segment_of(segment, trainer.states[segment.position.version]) for segment in server.result())
    assert node.version == len(trainer.states)


def test_a_swarm_behind_nat_runs_through_a_relay(tmp_path, lab_with_relays, short_log):
    lab = lab_with_relays(tmp_path)
    run = Run(shapes=SHAPES)
    relay = lab.add("relay")
    trainer = lab.add("trainer", ["relay"], listens=False)
    early = lab.add("early", ["relay"], listens=False)
    lab.run(2)
    for _ in range(8):
        trainer.publish(run.step())
        lab.converge()
    trainer.stop()
    late = lab.add("late", ["relay"], listens=False)
    lab.converge()
    assert [node.counters.segments_received for node in (relay, early, late)] == [0, 0, len(SHAPES)]


def test_a_relay_that_was_away_too_long_skips_ahead_while_versions_keep_coming(tmp_path, lab_with_relays, short_log):
    lab = lab_with_relays(tmp_path, rate=5e4)
    run = Run(shapes=SHAPES)
    trainer = lab.add("trainer")
    relay = lab.add("relay", ["trainer"])
    trainer.publish(run.step())
    lab.converge()
    relay.stop()
    for _ in range(10):
        trainer.publish(run.step())
    relay = lab.add("relay", ["trainer"])
    assert relay.version == 1
    while relay.version <= 1:
        trainer.publish(run.step())
        lab.run(0.5)
        assert trainer.version < 60
    assert (trainer.version > 13, relay.counters.segments_received) == (True, len(SHAPES))


@pytest.mark.parametrize("seed", range(6))
def test_relays_converge_under_loss_churn_and_new_tables(tmp_path, lab_with_relays, short_log, seed):
    lab = lab_with_relays(tmp_path, seed, loss=seed % 3 / 12, jitter=0.2, corruption=0.02, rate=5e5)
    run = Run(seed, SHAPES)
    random = lab.random
    trainer = lab.add("trainer")
    for step in range(16):
        name = random.choice(["relay-a", "relay-b", "relay-c", "follower"])
        if name not in lab.nodes:
            lab.add(name, [random.choice(list(lab.nodes)), "trainer"])
        elif random.random() < 0.5:
            lab.nodes[name].stop()
        if random.random() < 0.2:
            run.masters[f"added.{step}"] = run.masters.pop(random.choice(list(run.masters)))
        trainer.publish(run.step(random.choice([3e-7, 1e-5, 1e-3])))
        lab.run(random.choice([0.01, 0.2, 1.5]))
    lab.add("relay-late", ["trainer"])
    lab.converge()
    assert all(serves(node.replica, lab.published[16]) for node in lab.nodes.values())


def test_a_manifest_that_is_estimated_again_is_still_there_after_the_next_estimate(trainer, relay):
    """The planner estimates the newest version and then the origin, and may assemble either."""
    estimates = []
    for _ in range(3):
        trainer.publish()
        estimates.append(EstimateFetch("peer", trainer.replica.held, trainer.replica.serve_manifest(False).manifest))
    origin, older, newest = estimates
    jobs = relay.jobs
    for estimate in (newest, older, newest, origin):
        jobs.do(estimate)
    assert jobs.do(Assemble(newest.seal, newest.seal.position))[-1].outcome is Outcome.DONE
    assert jobs.store.tip.seal == newest.seal
