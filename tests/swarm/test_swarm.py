"""The swarm protocol without sockets. The lab checks every version that any node reports against what was published."""

import os
from itertools import pairwise

import msgspec
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.protocol import messages, parts, records
from p2psync.store import retention
from p2psync.swarm import events
from p2psync.swarm.actions import Dial
from p2psync.swarm.peers import mesh
from p2psync.swarm.state.throughput import Throughput
from p2psync.system import memory
from tests.support.lab import ROOT_KEY, Lab
from tests.support.weights import Run, clone

SHAPES = {f"layer.{number}": (120, 100) for number in range(24)}
BIG_STEP = 1e-5  # about 15% of the weights: a patch of several chunks


@pytest.fixture(autouse=True)
def small_parts(monkeypatch, no_fsync):
    monkeypatch.setattr(parts, "CHUNKS_PER_PART", 2)


def started(folder, steps=1, followers=("a",), **network):
    lab = Lab(folder, **network)
    run = Run(shapes=SHAPES)
    trainer = lab.add("trainer")
    for name in followers:
        lab.add(name, ["trainer"])
    lab.run(2)
    for _ in range(steps):
        trainer.publish(run.step())
        lab.converge()
    return lab, run, trainer


def count(node, kind):
    return sum(isinstance(message, kind) for message in node.received)


@pytest.mark.parametrize("seed", range(30))
def test_converges_under_loss_duplication_reordering_and_churn(tmp_path, seed):
    lab = Lab(tmp_path, seed, loss=seed % 4 / 12, duplication=0.1, jitter=seed % 3 / 5, corruption=0.02, rate=2e6)
    run = Run(seed, SHAPES)
    random = lab.random
    trainer = lab.add("trainer")
    start = run.state()
    for step in range(14):
        name = random.choice("abcde")
        if name not in lab.nodes:
            peers = [random.choice([node.name for node in lab.nodes.values() if node.listens]), "trainer"]
            lab.add(name, peers, listens=random.random() < 0.8, base=start if random.random() < 0.3 else None)
        elif random.random() < 0.5:
            lab.nodes[name].stop()
        if step and random.random() < 0.15:
            run.masters[f"added.{step}"] = run.masters.pop(random.choice(list(run.masters)))
        trainer.publish(run.step(random.choice([3e-7, BIG_STEP, 1e-3])) if step else start)
        lab.run(random.choice([0.01, 0.2, 1.5]))
    lab.converge()
    lab.run(until=lambda: sum(report.held.version == 14 for _, report in trainer.swarm.reports()) >= len(lab.nodes) - 1)


def test_chunks_are_forwarded_before_the_patch_is_whole(tmp_path):
    lab = Lab(tmp_path, rate=1e5)
    trainer = lab.add("trainer", ["middle"], False)
    middle = lab.add("middle")
    last = lab.add("last", ["middle"], False)
    lab.run(2)
    trainer.publish(Run(shapes=SHAPES).state())
    lab.run(until=lambda: last.counters.chunks_received > 0)
    assert middle.version == 0
    lab.converge()
    assert trainer.id not in last.links
    lab.run(until=lambda: [report.held.version for _, report in trainer.swarm.reports()] == [1, 1])


def test_a_late_chunk_is_asked_from_another_neighbour(tmp_path):
    lab, run, trainer = started(tmp_path, followers="ab")
    a = lab.nodes["a"]
    lab.tamper = lambda sender, receiver, message: (
        None if (sender, receiver, type(message)) == (trainer, a, messages.Chunk) else message
    )
    trainer.publish(run.step(BIG_STEP))
    lab.converge()
    assert a.counters.retransmissions > 0
    assert a.counters.bans == 0


def test_a_neighbour_that_only_sends_bad_chunks_is_banned(tmp_path):
    lab, run, trainer = started(tmp_path, followers="ab", rate=1e5)
    a = lab.nodes["a"]
    b = lab.nodes["b"]

    def spoil(sender, _, message):
        is_spoilt = sender is b and isinstance(message, messages.Chunk)
        return msgspec.structs.replace(message, data=message.data[::-1]) if is_spoilt else message

    lab.tamper = spoil
    trainer.publish(run.step(1e-2))
    lab.converge()
    lab.run(10)
    assert a.counters.bans == 1
    assert b.id not in a.links


def test_peers_are_found_through_peers(tmp_path):
    lab, _, trainer = started(tmp_path)
    late = lab.add("late", ["a"])
    lab.run(until=lambda: trainer.id in late.links)


def test_redialling_backs_off_to_ten_seconds_and_says_why(tmp_path):
    lab = Lab(tmp_path)
    dials = []
    node = lab.add("a", ["trainer"])
    carry_out = node._carry_out
    node._carry_out = lambda action: (isinstance(action, Dial) and dials.append(lab.now), carry_out(action))
    lab.run(120)
    gaps = [later - earlier for earlier, later in pairwise(dials)]
    assert gaps[0] < 1
    assert 5 < max(gaps) < 10.5
    assert node.swarm._mesh.problem() == ("no peer can be reached (/dns/trainer/tcp/1: connection refused)", False)
    lab.add("trainer")
    lab.run(11, until=lambda: node.links)


def test_a_silent_neighbour_is_dropped(tmp_path):
    lab, _, trainer = started(tmp_path)
    lab.tamper = lambda sender, receiver, message: None
    lab.run(40, until=lambda: not trainer.swarm._state.neighbours)


def test_a_full_node_points_a_newcomer_to_others(tmp_path, monkeypatch):
    monkeypatch.setattr(mesh, "MAX_NEIGHBOURS", 4)
    lab = Lab(tmp_path)
    trainer = lab.add("trainer")
    for name in "abcd":
        lab.add(name, ["trainer"], listens=name == "a")
    lab.run(3)
    refusal = trainer.swarm.handle(events.Connected("newcomer", "newcomer", None), lab.now)
    assert [type(action).__name__ for action in refusal] == ["StatusChanged", "Send", "Disconnect"]
    assert [(lead.peer, lead.addresses) for lead in refusal[1].message.others] == [
        (lab.nodes["a"].id, ["/dns/a/tcp/1"])
    ]


def test_a_newcomer_needs_no_trainer(tmp_path):
    lab, _, trainer = started(tmp_path, steps=3)
    trainer.stop()
    late = lab.add("late", ["a"])
    lab.converge()
    assert late.counters.segments_received == len(SHAPES)


def test_a_moving_head_never_restarts_a_download(tmp_path):
    lab, run, trainer = started(tmp_path, steps=2, followers="", rate=1e5)
    late = lab.add("late", ["trainer"])
    while not late.version:
        trainer.publish(run.step())
        lab.run(0.25)
        assert trainer.version < 60
    assert trainer.version > 10
    assert count(late, messages.SegmentData) == len(SHAPES)
    lab.converge()


@pytest.mark.parametrize("few_tensors_change", [False, True])
def test_catching_up_takes_the_way_with_fewer_bytes(tmp_path, few_tensors_change):
    lab, run, trainer = started(tmp_path)
    lab.nodes["a"].stop()
    seals = []
    for _ in range(8):
        if few_tensors_change:
            run.masters["layer.0"] = 0.02 * torch.randn(120, 100)
        seals.append(trainer.publish(run.state() if few_tensors_change else run.step()))
    assert trainer.replica.log.seals[-8:] == tuple(seals)
    a = lab.add("a", ["trainer"])
    assert a.version == 1
    lab.converge()
    assert (a.counters.segments_received, bool(a.counters.chunks_received)) == (
        (1, False) if few_tensors_change else (0, True)
    )


def test_a_node_away_for_longer_than_patches_are_kept_skips_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "REPLAY_LIMIT", 3)
    monkeypatch.setattr(retention, "LOG_LIMIT", 4)
    lab, run, trainer = started(tmp_path)
    lab.nodes["a"].stop()
    for _ in range(10):
        trainer.publish(run.step())
    a = lab.add("a", ["trainer"])
    lab.converge()
    assert a.counters.segments_received == len(SHAPES)


@pytest.mark.parametrize("base_version", [1, 6])
def test_only_what_differs_from_a_base_is_fetched(tmp_path, base_version):
    lab, _, _ = started(tmp_path, steps=6)
    base = clone(lab.published[base_version])
    base["layer.3"][5, 5] += 1
    late = lab.add("late", ["a"], base=base)
    lab.run(until=lambda: late.version)
    assert late.version == 6
    assert late.counters.segments_received == 1
    assert late.received_bytes < 0.2 * late.replica.current.weights.table.size


def test_a_damaged_segment_is_repaired_and_never_patched(tmp_path):
    lab, run, trainer = started(tmp_path)
    a = lab.nodes["a"]
    a.replica.current.weights.read(23)[100] ^= 1
    trainer.publish(run.step())
    lab.converge()
    assert a.counters.segments_received == 1


def test_damage_that_no_patch_touches_is_repaired_when_it_is_noticed(tmp_path):
    lab = Lab(tmp_path)
    trainer = lab.add("trainer", ["a"], listens=False)
    a = lab.add("a")
    for seed in range(2):
        trainer.publish(Run(seed, SHAPES).state())
        lab.converge()
    a.replica.current.weights.read(23)[100] ^= 1
    lab.add("late", ["a"], listens=False)
    lab.converge()
    assert a.counters.segments_received == 1


def test_one_refusal_of_a_chunk_does_not_cost_a_download_of_the_model(tmp_path):
    lab, run, trainer = started(tmp_path)
    refusals = []

    def refuse_once(_, __, message):
        if isinstance(message, messages.Chunk) and not refusals:
            refusals.append(message := messages.Refusal(message.attempt, message.index))
        return message

    lab.tamper = refuse_once
    trainer.publish(run.step())
    lab.converge()
    assert (len(refusals), lab.nodes["a"].counters.segments_received) == (1, 0)


def test_with_no_room_for_two_versions_a_node_skips_ahead_in_place(tmp_path, monkeypatch):
    lab, run, trainer = started(tmp_path)
    lab.nodes["a"].stop()
    for _ in range(6):
        trainer.publish(run.step(0.02))
    a = lab.add("a", ["trainer"])
    weights = a.replica.current.weights
    monkeypatch.setattr(memory, "available_memory", lambda: 0)
    lab.run(until=lambda: a.version != 1)
    assert a.version == 0
    lab.converge()
    assert a.replica.current.weights is weights


def test_a_node_that_gave_up_its_version_never_takes_an_older_one(tmp_path, monkeypatch):
    lab, run, trainer = started(tmp_path, steps=2, followers="ab")
    a = lab.nodes["a"]
    lab.nodes["b"].stop()
    trainer.publish(run.step())
    lab.converge()
    trainer.publish(run.step() | {"added": torch.ones(1)})
    with monkeypatch.context() as short_of_memory:
        short_of_memory.setattr(memory, "available_memory", lambda: 0)
        lab.run(until=lambda: a.jobs.last_error)
    assert (a.version, a.replica.tip) == (0, None)
    trainer.stop()
    lab.add("b", ["a"])
    lab.run(30)  # the lab fails if it reports version 2
    assert lab.add("a", ["b"]).version in (0, 3)
    lab.add("trainer", ["a"])
    lab.converge()


def test_a_full_disk_only_delays_a_node(tmp_path, monkeypatch):
    lab, run, trainer = started(tmp_path)
    a = lab.nodes["a"]
    with monkeypatch.context() as full:
        full.setattr(a.replica.log, "append", lambda *_: os.write(-1, b""))
        trainer.publish(run.step())
        lab.run(until=lambda: a.jobs.last_error)
    assert a.version == 1
    lab.converge()
    assert (a.jobs.last_error, a.counters.segments_received) == (None, 0)


def test_forged_and_foreign_records_get_a_ban(tmp_path):
    lab, _, trainer = started(tmp_path, followers="ab")
    a = lab.nodes["a"]
    seal = trainer.replica.current.seal
    header = msgspec.structs.replace(seal.header, position=records.Position(0, 0, 9))
    forged = records.sign(msgspec.structs.replace(seal, header=header), Ed25519PrivateKey.generate())
    foreign = records.sign(
        msgspec.structs.replace(seal, header=msgspec.structs.replace(header, swarm=bytes(32))), ROOT_KEY
    )
    for sender, record in [(trainer, forged), (lab.nodes["b"], foreign)]:
        a.deliver(sender.id, messages.Records([record.raw]))
        assert sender.id not in a.links
    assert a.swarm._history.head == seal


def test_a_replayed_version_moves_nothing(tmp_path):
    lab, _, trainer = started(tmp_path, steps=3)
    a = lab.nodes["a"]
    old = trainer.replica.log.seals[0]
    replay = [part.raw for part in trainer.replica.log.find(old.attempt).parts] + [old.raw]
    assert a.swarm.handle(events.Received(trainer.id, messages.Records(replay)), lab.now) == []
    lab.run(5)
    assert (a.version, a.swarm._history.head.position.version, a.swarm._chunks.transfers) == (3, 3, {})


def test_a_false_manifest_gets_a_ban(tmp_path):
    lab, _, _ = started(tmp_path, steps=2)
    lab.nodes["trainer"].stop()

    def lie(_, __, message):
        is_manifest = isinstance(message, messages.ManifestData)
        return msgspec.structs.replace(message, manifest=message.manifest[:-1] + b"?") if is_manifest else message

    lab.tamper = lie
    late = lab.add("late", ["a"])
    lab.run(until=lambda: late.counters.bans)
    assert late.replica.tip is None


def test_a_trainer_that_dies_halfway_leaves_litter_and_no_fork(tmp_path):
    lab, run, trainer = started(tmp_path)
    a = lab.nodes["a"]

    def die_instead(sealed, patch):
        lab.run(1)
        raise InterruptedError

    trainer.replica.record = die_instead
    with pytest.raises(InterruptedError):
        trainer.publish(run.step(BIG_STEP))
    assert a.version == 1
    assert a.swarm._chunks.transfers
    trainer.stop()
    lab.add("trainer", ["a"]).publish(run.step())
    lab.converge()
    assert a.swarm._chunks.transfers == {}


def test_a_tiny_last_part_does_not_make_a_patch_pass_for_small(tmp_path):
    lab = Lab(tmp_path, rate=2e6)
    trainer = lab.add("trainer")
    workers = [lab.add(name, ["trainer"]) for name in "abcd"]
    lab.run(3)
    seal = trainer.publish({"big": torch.randn(1 << 20), "small": torch.ones(16)})
    lab.converge()
    pushed = [it for node in workers for it in node.received if isinstance(it, messages.Pushing)]
    chunks = trainer.replica.log.find(seal.attempt).parts[-1].chunks
    assert len(chunks) == 1
    assert sum(len(message.indexes) for message in pushed) < 1.2 * chunks.stop


def test_a_snapshot_resumes_after_a_restart_and_comes_from_several_peers(tmp_path):
    lab, _, _ = started(tmp_path, steps=2, followers="ab", rate=3e4)
    senders = set()

    def note_sender(sender, _, message):
        senders.update([sender.name] if isinstance(message, messages.SegmentData) else [])
        return message

    lab.tamper, late = note_sender, lab.add("late", ["trainer", "a", "b"])
    lab.run(until=lambda: late.counters.segments_received >= 10)
    fetched = late.counters.segments_received
    late.stop()
    late = lab.add("late", ["trainer", "a", "b"])
    lab.converge()
    assert late.counters.segments_received == len(SHAPES) - fetched
    assert senders == {"trainer", "a", "b"}


def test_a_pushed_chunk_that_overtakes_its_part_is_kept(tmp_path):
    lab = Lab(tmp_path)
    run = Run(shapes={"w": (5000,)})
    trainer = lab.add("trainer")
    worker = lab.add("worker", ["trainer"])
    trainer.publish(run.state())
    lab.converge()
    lab.run(2)

    def hold_back_the_control_stream(sender, receiver, message):
        if sender is not trainer or isinstance(message, messages.Chunk):
            return message
        lab.after(0.05, lambda: worker.deliver(trainer.id, message))
        return None

    lab.tamper = hold_back_the_control_stream
    worker.swarm._state.throughput = Throughput()
    trainer.publish(run.step())
    lab.converge()
    assert (worker.counters.retransmissions, worker.counters.duplicates) == (0, 0)
    assert worker.swarm._state.throughput.bytes_per_second > 0
