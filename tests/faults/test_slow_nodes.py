"""Nodes that were away, or are slower than the patch rate. The lab checks each version that a node reports."""

import os
import time

import msgspec
import pytest
import torch

from p2psync.codec import dense
from p2psync.protocol import messages
from p2psync.protocol.records import NOTHING
from p2psync.store import pins, retention
from p2psync.store.pins import Pins
from p2psync.swarm import actions, events
from tests.store.test_relay_store import open_archive, serves
from tests.support import lab as lab_module
from tests.support.lab import ROOT, Lab, LabNode, author, holds, open_replica
from tests.support.processes import PATIENCE, eventually
from tests.support.weights import Run, assert_same

pytestmark = pytest.mark.faults

SHAPES = {f"layer.{number}": (120, 100) for number in range(12)}  # about 200 kB as a snapshot
STEP, INTERVAL = 1e-4, 2.0  # a patch of about 60 kB
SLOW, FAST = 1e4, 4.5e4  # bytes a second


class PinningNode(LabNode):
    """Serves as a real node's uploads do."""

    def __init__(self, lab, name, peers, listens):
        self.asked_pins = 0
        super().__init__(lab, name, peers, listens, None)
        self.pins = Pins(self.replica, ROOT)
        self.planner = self.swarm._planner

    def _carry_out(self, action):
        now = self.lab.now
        match action:
            case actions.ServeManifest(peer, origin, pin_after):
                self.asked_pins += pin_after is not None
                pin_after = None if self.name.startswith("deaf") else pin_after
                if manifest := self.pins.serve_manifest(peer, origin, pin_after, now):
                    self._send(peer, manifest)
            case actions.ServePiece(peer, key, index) if messages.is_table(key):
                self.pins.expire(now)
                self._send(peer, segment := self.pins.serve_segment(peer, key, index, now), is_bulk=True)
                self.lab.after(0.01, lambda: self.handle(events.Sent(peer, key, index, len(segment.payload))))
            case _:
                super()._carry_out(action)


class Training(Lab):
    def __init__(self, folder, servers=(), seed=0):
        super().__init__(folder, seed)
        self.weights = Run(shapes=SHAPES)
        self.trainer = self.join("trainer", [])
        for name in servers:
            self.join(name, ["trainer"])
        self.run(2)
        self.train(2)

    def join(self, name, peers, rate=None):
        """A node with a rate does not listen, and hears of no other peers than these."""
        self.nodes[name] = node = PinningNode(self, name, peers, listens=rate is None)
        node.swarm._state.download_limit.rate = rate
        if rate is not None:
            node.swarm._mesh.handle_peers = lambda neighbour, message: None
        return node

    def train(self, steps):
        for _ in range(steps):
            self.trainer.publish(self.weights.step(STEP))
            self.run(INTERVAL)

    def train_until(self, check, most=60):
        for _ in range(most):
            if check():
                return
            self.train(1)
        assert check()

    def train_until_skip(self, node, most=60):
        earlier = node.planner.last_skip
        self.train_until(lambda: node.planner.last_skip is not earlier, most)

    def train_until_pinned(self, node):
        """Returns the neighbour whose pin it is fetching."""
        context = node.swarm._state
        self.train_until(lambda: context.pin and node.swarm._segments.remaining > len(SHAPES) // 2)
        return node.links[context.pin.peer]


@pytest.fixture
def small_world(monkeypatch, no_fsync):
    """Short logs, and an archive for a node whose name starts with 'relay'."""
    monkeypatch.setattr(retention, "REPLAY_LIMIT", 5)
    monkeypatch.setattr(retention, "_SLACK_BYTES", 0)

    def open_store(folder, base=None):
        return open_archive(folder) if folder.name.startswith("relay") else open_replica(folder, base)

    def has_weights(store, state):
        return (holds if store.is_in_memory else serves)(store, state)

    monkeypatch.setattr(lab_module, "open_replica", open_store)
    monkeypatch.setattr(lab_module, "holds", has_weights)


def pin_folders(store):
    return list(store.home.scratch.glob("pin-*"))


@pytest.mark.parametrize(("server", "name"), [("follower", "slow"), ("relay", "slow"), ("follower", "relay-slow")])
def test_a_slow_node_gets_one_whole_version_after_another(tmp_path, small_world, server, name):
    lab = Training(tmp_path, [server])
    slow = lab.join(name, [server], SLOW)
    source = lab.nodes[server].replica
    lab.train_until(lambda: name in lab.highest)
    for turn in range(3):
        before = lab.highest[name]
        base = source.disk.snapshot.base_position
        chunks = slow.counters.chunks_received
        lab.train_until_pinned(slow)
        pinned = slow.swarm._state.tip.version
        assert slow.version == (before if name == "slow" else 0)  # clients keep the old one
        assert not slow.swarm._state.takes_pushes
        if turn == 1:
            lab.weights.masters["renamed"] = lab.weights.masters.pop("layer.0")
        lab.train_until_skip(slow)
        assert [position.version for position in slow.planner.last_skip] == [before, pinned]
        assert source.disk.snapshot.base_position > base and lab.trainer.version > pinned + 5
        assert slow.counters.chunks_received == chunks
    assert slow.planner.shortfall.received == pytest.approx(SLOW, rel=0.5)
    assert slow.planner.shortfall.published == pytest.approx(lab.trainer.replica.held.patch_bytes / INTERVAL, rel=0.5)
    assert slow.replica.disk.snapshot.size < 3.2 * slow.replica.tip.weights.table.size
    lab.converge()
    slow.swarm._state.download_limit.rate, segments = None, slow.counters.segments_received
    lab.train(3)
    assert (slow.version, slow.counters.segments_received) == (lab.trainer.version, segments)
    assert slow.planner.shortfall is None


def test_a_slow_node_s_snapshot_stays_bounded(tmp_path, small_world):
    lab = Training(tmp_path)
    slow = lab.join("slow", ["trainer"], SLOW)
    # A large model leaves no time between skips.
    slow.jobs.maintain = lambda: setattr(slow.jobs, "is_maintained", True) or []
    lab.train_until(lambda: slow.version)
    for _ in range(5):
        lab.train_until_skip(slow)
    assert slow.replica.disk.snapshot.size < 3.2 * slow.replica.tip.weights.table.size


def test_neither_a_burst_nor_a_first_download_passes_for_slowness(tmp_path, small_world, monkeypatch):
    monkeypatch.setattr(retention, "REPLAY_LIMIT", 64)
    lab = Training(tmp_path)
    node = lab.join("node", ["trainer"], FAST)
    said = []
    for step in range(30):
        if step == 12:
            for _ in range(9):
                lab.trainer.publish(lab.weights.step(STEP))
                lab.run(0.1)
        lab.train(1)
        said.append(node.planner.shortfall)
    lab.converge()
    assert (any(said), lab.trainer.asked_pins) == (False, 0)


@pytest.mark.parametrize("fault", ["restart", "silence", "trickle"])
def test_a_pin_that_fails_is_taken_again_elsewhere(tmp_path, small_world, fault):
    lab = Training(tmp_path, "ab")
    slow = lab.join("slow", "ab", SLOW)
    keeper = lab.train_until_pinned(slow)
    since = lab.now
    passed = [since]

    def hold_back(sender, _, message):
        if sender is keeper and isinstance(message, messages.SegmentData):
            if fault == "silence" or lab.now < passed[-1] + 15:
                return None
            passed.append(lab.now)
        return message

    if fault == "restart":
        keeper.pins = Pins(keeper.replica, ROOT)
    else:
        lab.tamper = hold_back
    lab.train_until(lambda: (pin := slow.swarm._state.pin) and pin.peer != keeper.id, 7 if fault == "restart" else 25)
    pinned = slow.swarm._state.pin.seal.position.version
    lab.train_until(lambda: slow.version == pinned)


def test_a_pin_outlasts_a_broken_connection(tmp_path, small_world):
    lab = Training(tmp_path)
    slow = lab.join("slow", ["trainer"], SLOW)
    lab.train_until_pinned(slow)
    pinned = slow.swarm._state.tip.version
    slow._hang_up(lab.trainer.id)
    slow.handle(events.Disconnected(lab.trainer.id))
    lab.train_until(lambda: slow.version)
    assert slow.version == pinned


def test_a_peer_that_ignores_pins_is_asked_ever_less_and_does_no_harm(tmp_path, small_world):
    lab = Training(tmp_path, ["deaf"])
    slow = lab.join("slow", ["deaf"], SLOW)
    lab.train(50)
    assert slow.planner.shortfall and 2 <= lab.nodes["deaf"].asked_pins <= 7
    lab.converge()
    assert slow.counters.bans == 0


def test_a_node_that_was_away_says_what_it_skipped(tmp_path, small_world):
    lab = Training(tmp_path, ["away"])
    assert lab.nodes["away"].planner.last_skip is None
    lab.nodes["away"].stop()
    lab.train(12)
    away = lab.join("away", ["trainer"])
    lab.converge()
    lab.train(2)
    assert [position.version for position in away.planner.last_skip] == [2, 14]
    assert (away.version, lab.trainer.asked_pins) == (16, 0)


@pytest.mark.parametrize("lie", ["silence", "stale"])
def test_neighbours_that_only_claim_to_be_ahead_cost_one_turn_each(tmp_path, small_world, lie):
    liars = [f"liar-{number}" for number in range(5)]
    lab = Training(tmp_path, ["away", "honest", *liars])
    stale = lab.trainer.replica.serve_manifest(False)
    asked = []
    lab.nodes["away"].stop()
    lab.train(12)

    def withhold(sender, receiver, message):
        if sender.name == "honest" and receiver.name == "away" and len(asked) < len(liars):
            return msgspec.structs.replace(message, held=NOTHING) if isinstance(message, messages.Status) else message
        if sender.name in liars and isinstance(message, messages.ManifestData):
            asked.append(sender.name)
            return stale if lie == "stale" else None
        return message

    lab.tamper, away = withhold, lab.join("away", ["honest", *liars], 1e7)
    lab.run(32, until=lambda: away.version == lab.trainer.version)
    assert sorted(asked[: len(liars)]) == liars


def test_a_withheld_patch_is_waited_for_only_once(tmp_path, small_world):
    lab = Training(tmp_path, ["starved", "a", "b"])
    starved = lab.nodes["starved"]
    unanswered = []

    def withhold(sender, receiver, message):
        if receiver is starved and isinstance(message, messages.ManifestData) and not unanswered:
            return unanswered.append(sender.name)
        return None if receiver is starved and isinstance(message, messages.Chunk) else message

    lab.tamper = withhold
    lab.train(1)
    lab.run(200, until=lambda: starved.version == lab.trainer.version)
    assert unanswered


def test_a_manifest_that_comes_late_still_counts(tmp_path, small_world):
    lab = Training(tmp_path, "abcd")

    def delay(sender, receiver, message):
        if not isinstance(message, messages.ManifestData):
            return message
        return lab.after(9.5, lambda: receiver.deliver(sender.id, message))

    lab.tamper, late = delay, lab.join("late", "abcd", 1e7)
    late.swarm._chunks.want = lambda transfers: None  # so that it needs the manifest
    lab.run(20, until=lambda: late.version)


class Keeper:
    """A trainer's store, with no network."""

    def __init__(self, folder):
        self.store = open_replica(folder)
        self.run = Run(shapes=SHAPES)
        self.states = {}
        self.pins = Pins(self.store, ROOT)
        self.publish(2)

    def publish(self, count=1):
        for _ in range(count):
            author(self.store, self.run.step(STEP), os.urandom(16))
            weights = self.store.current.weights
            contents = [weights.read(index).tobytes() for index in range(len(weights.hashes))]
            self.states[self.store.held.position.version] = weights.table.digest, contents
            while self.store.maintain():
                pass

    def pin(self, peer, after=0, now=0.0):
        self.pins.serve_manifest(peer, False, NOTHING._replace(version=after), now)

    def version_for(self, peer, now=0.0, table_of=None):
        """Of the segments that the peer gets, all of which must be exact."""
        table, contents = self.states[table_of or max(self.states)]
        segments = [self.pins.serve_segment(peer, table, index, now) for index in range(len(contents))]
        (version,) = {segment.position.version for segment in segments}
        expected = self.states[version][1]
        assert [dense.decode(it.payload, len(expected[it.index])).tobytes() for it in segments] == expected
        return version


def test_at_most_two_versions_are_pinned_and_others_share_them(tmp_path, small_world):
    keeper = Keeper(tmp_path)
    for peer in "abc":
        keeper.pin(peer)
        keeper.publish(6)
    keeper.pin("d", after=8)
    assert [keeper.version_for(peer) for peer in "abcd"] == [2, 8, 8, 20]
    assert len(pin_folders(keeper.store)) == 2
    keeper.pin("a", after=2)
    keeper.publish()
    keeper.pin("a", after=2, now=1)  # as when it is asked twice
    keeper.publish()
    assert (keeper.version_for("a"), len(pin_folders(keeper.store))) == (20, 2)


@pytest.mark.parametrize("end", ["idle", "old", "survey"])
def test_a_pin_ends_and_frees_its_disk(tmp_path, small_world, end):
    keeper = Keeper(tmp_path)
    keeper.pin("a")
    keeper.publish(12)
    now = pins.LIFE_SECONDS - 2 if end == "old" else 1000
    keeper.version_for("a", now)
    keeper.pins.expire(now + 1)
    assert (keeper.version_for("a", now), len(pin_folders(keeper.store))) == (2, 1)
    if end == "survey":
        keeper.pins.serve_manifest("a", False, None, now)
    else:
        keeper.pins.expire(now + (pins.IDLE_SECONDS if end == "idle" else 2))
    assert (keeper.version_for("a", now), pin_folders(keeper.store)) == (14, [])


def test_a_pin_rolls_segments_through_a_table_change(tmp_path, small_world):
    keeper = Keeper(tmp_path)
    keeper.run.masters = {"added": torch.ones(9), **keeper.run.masters}
    keeper.publish()
    keeper.pin("a")
    del keeper.run.masters["layer.3"]
    keeper.publish(8)
    assert keeper.version_for("a", table_of=3) == 3


def test_a_compaction_while_the_files_are_linked_does_not_spoil_the_pin(tmp_path, small_world, monkeypatch):
    keeper = Keeper(tmp_path)
    link = os.link

    def link_too_late(source, target):
        monkeypatch.setattr(os, "link", link)
        keeper.publish(12)
        link(source, target)

    monkeypatch.setattr(os, "link", link_too_late)
    keeper.pin("a")
    keeper.publish()
    assert (keeper.version_for("a"), len(pin_folders(keeper.store))) == (14, 1)


@pytest.mark.parametrize("fault", ["no links", "damage"])
def test_a_pin_that_cannot_be_made_or_read_leaves_the_peer_served_as_usual(tmp_path, small_world, monkeypatch, fault):
    keeper = Keeper(tmp_path)
    if fault == "no links":
        monkeypatch.setattr(os, "link", lambda source, target: os.write(-1, b""))
    keeper.pin("a")
    keeper.publish(12)
    assert len(pin_folders(keeper.store)) == (fault == "damage")
    for path in keeper.store.home.scratch.glob("pin-*/*"):
        path.write_bytes(path.read_bytes()[:100])
    assert keeper.version_for("a") == 14


def test_a_real_slow_node_skips_from_one_exact_version_to_the_next_and_says_so(nodes):
    run = Run(shapes=SHAPES)
    publisher = nodes.publisher()
    states = {}
    seen = {}
    slow = nodes.subscriber(publisher.invite, max_download=50_000)
    problem = None
    give_up_at = time.monotonic() + 2 * PATIENCE
    while len(seen) < 3:
        assert time.monotonic() < give_up_at
        state = run.step(1e-3)
        states[publisher.publish(state)] = state
        time.sleep(0.3)
        problem = slow._session.status().problem or problem
        if problem and (skipped := slow.skipped):
            model = {name: torch.empty_like(tensor) for name, tensor in state.items()}
            assert_same(model, states[slow.apply(model)])
            seen[skipped] = publisher.version
    assert all(before + 1 < after < head for (before, after), head in seen.items())
    assert "slower than the patch rate" in problem and problem.count("Mbit/s") == 2
    slow.wait(publisher.version, PATIENCE)
    eventually(lambda: slow._session.status().problem is None)
    log = "".join(path.read_text() for path in (nodes.folder / "worker").rglob("*.log"))
    assert "slower than the patch rate" in log and "skipped from version {} to {}".format(*min(seen)) in log
