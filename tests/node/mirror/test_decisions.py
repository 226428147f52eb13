"""What a writer keeps, which way a reader takes, and when it stops waiting for peers."""

from random import Random

import pytest
from msgspec.structs import replace

from p2psync.protocol.addresses import address_at
from p2psync.protocol.invite import Invite
from p2psync.protocol.mirror.object_bodies import Index, IndexItem
from p2psync.protocol.mirror.object_names import name_of
from p2psync.protocol.mirror.reader_plan import (
    EstimateSnapshot,
    ReaderState,
    StartFrom,
    TakePatches,
    TakeSegments,
    next_step,
)
from p2psync.protocol.mirror.writer_plan import PATCHES_PER_SNAPSHOT, MirrorChain
from p2psync.protocol.records import NOTHING, Header, Position, Seal, sign, swarm_id
from p2psync.swarm import actions, events
from p2psync.swarm.config import SwarmConfig
from p2psync.swarm.swarm import Swarm
from tests.support.lab import ROOT, ROOT_KEY

INVITE = Invite(ROOT, bytes(32), 1)
SNAPSHOT_BYTES = 1000


def sealed(parent, size=100, epoch=0, step=None):
    ancestry = (NOTHING, b"") if parent is None else (parent.position, parent.root)
    position = Position(0, epoch, ancestry[0].version + 1)
    header = Header(swarm_id(ROOT), position.version.to_bytes(16), position, *ancestry, SNAPSHOT_BYTES)
    return sign(Seal(b"", header, bytes(32), 1, size, 0, 0, step, parent.digest if parent else b""), ROOT_KEY)


def chain(count, size=100):
    """By version."""
    seals = [None]
    for _ in range(count):
        seals.append(sealed(seals[-1], size))
    return seals


def snapshot(seal):
    return IndexItem(seal, 1, SNAPSHOT_BYTES)


def patches(seals):
    return tuple(IndexItem(seal, 1, seal.patch_bytes) for seal in seals)


V = chain(14)
INDEX = Index((snapshot(V[1]), snapshot(V[12])), patches(V[2:]))
FULL = {V[1].digest: SNAPSHOT_BYTES, V[12].digest: SNAPSHOT_BYTES}
HEAD = V[14].position


@pytest.mark.parametrize(("size", "snapshots"), [(100, [133, 144]), (1, [65, 129])])
def test_snapshots_come_by_bytes_or_by_count_and_two_are_kept(size, snapshots):
    seals = chain(2 * PATCHES_PER_SNAPSHOT + 20, size)
    line = MirrorChain(seals[1], Index())
    for patch in patches(seals[2:]):
        if line.is_snapshot_due:
            line.add_snapshot(snapshot(line.last))
        line.add_patch(patch)
    assert [it.seal.position.version for it in line.index.snapshots] == snapshots
    assert list(line.index.seals) == seals[snapshots[0] :]


def test_a_new_trainer_keeps_the_line_up_to_its_own_ancestor():
    handover = sealed(V[10], epoch=1)
    line = MirrorChain.resumed(INDEX, handover, [handover])
    assert line.index == Index(INDEX.snapshots[:1], patches(V[2:11])) and not line.is_snapshot_due
    assert line.patches_to(handover, [handover]) == [handover]
    line.add_patch(*patches([handover]))
    assert line.is_snapshot_due
    later = sealed(sealed(handover, epoch=1), epoch=1)
    assert line.patches_to(later, [later]) is None and MirrorChain.resumed(INDEX, later, [later]) is None


def test_only_a_writers_own_or_earlier_objects_are_pruned():
    line = MirrorChain(V[14], Index(INDEX.snapshots[1:], patches(V[13:])))
    old = name_of(INVITE, V[12], "patch", 0)
    under_way = name_of(INVITE, V[14], "snapshot")
    doomed = [old, f".{old}.0123abcd.tmp", name_of(Invite(ROOT, bytes(32), 0), sealed(V[14], epoch=5), "patch")]
    kept = [
        *("head", "notes", f"{old}.bak", f"x{old}", f"{under_way}.3", f".{under_way}.3.0123abcd.tmp"),
        name_of(INVITE, sealed(V[3], epoch=1), "patch"),
        name_of(Invite(ROOT, bytes(32), 2), V[1], "snapshot"),
        *line.names(INVITE),
    ]
    assert line.surplus(INVITE, kept + doomed, [under_way]) == doomed
    assert line.is_whole_in(INVITE, kept) and not line.is_whole_in(INVITE, kept[:-1])


def broken(kind, version):
    return {(kind, V[version].digest)}


@pytest.mark.parametrize(
    ("standing", "costs", "faults", "step"),
    [
        (ReaderState(), {}, (), EstimateSnapshot(snapshot(V[1]))),
        (ReaderState(), FULL, (), StartFrom(snapshot(V[12]), HEAD)),
        (ReaderState(), {V[1].digest: 0, V[12].digest: 10_000}, (), StartFrom(snapshot(V[12]), HEAD)),
        (ReaderState(), FULL, broken("snapshot", 12), StartFrom(snapshot(V[1]), HEAD)),
        (ReaderState(V[11]), {}, (), TakePatches(patches(V[12:]))),
        (ReaderState(V[5]), FULL, (), TakePatches(patches(V[6:]))),
        (ReaderState(V[5]), {V[12].digest: 300}, (), StartFrom(snapshot(V[12]), HEAD)),
        (ReaderState(V[11]), FULL, broken("patch", 12), StartFrom(snapshot(V[12]), HEAD)),
        (ReaderState(V[12]), FULL, broken("patch", 13), None),
        (ReaderState(sealed(V[4], step=1)), FULL, (), StartFrom(snapshot(V[12]), HEAD)),
        (ReaderState(V[12], 0.5, V[12].position), {}, (), TakeSegments(snapshot(V[12]))),
        (ReaderState(V[9], 0.1, V[1].position), FULL, (), TakePatches(patches(V[10:13]))),
        (ReaderState(V[14], 0.1, HEAD, HEAD), FULL, (), StartFrom(snapshot(V[12]), HEAD)),
        (ReaderState(floor=Position(0, 0, 15)), FULL, (), None),
    ],
)
def test_a_reader_takes_the_way_that_gets_furthest_for_the_fewest_bytes(standing, costs, faults, step):
    assert next_step(INDEX, standing, costs, faults) == step


def test_a_base_model_goes_by_the_first_snapshot_while_that_is_cheaper():
    index = Index((snapshot(V[1]), snapshot(V[5])), patches(V[2:7]))
    costs = {V[1].digest: 0, V[5].digest: SNAPSHOT_BYTES}
    assert next_step(index, ReaderState(), costs, ()) == StartFrom(snapshot(V[1]), V[6].position)


@pytest.fixture
def swarm():
    return Swarm(SwarmConfig(ROOT, ROOT_KEY, 0), Random(0), 0.0)


@pytest.mark.parametrize(("bytes_per_second", "turns_to_the_mirror"), [(0, True), (1000, True), (5_000_000, False)])
def test_peers_get_their_chance_and_a_trickle_does_not_count(swarm, bytes_per_second, turns_to_the_mirror):
    head = replace(V[1], header=replace(V[1].header, model_bytes=10**9))

    def is_due(now):
        return actions.FetchFromMirror(actions.MirrorVerdict.FETCH) in swarm.handle(events.MirrorOffered(head), now)

    assert is_due(0.0)
    dialling = Swarm(SwarmConfig(ROOT, ROOT_KEY, 0, given_peers=[address_at("peer", 1)]), Random(0), 0.0)
    assert dialling.handle(events.MirrorOffered(head), 0.0) == [actions.FetchFromMirror(actions.MirrorVerdict.WAIT)]
    swarm.handle(events.Connected("peer", "127.0.0.1", None), 0.0)
    answers = []
    for second in range(1, 20):
        swarm._state.counters.useful_bytes += bytes_per_second
        answers.append(is_due(second))
    assert not answers[0] and set(answers[5:]) == {turns_to_the_mirror}


@pytest.mark.parametrize(
    ("news", "is_taken"), [((), True), ([sealed(V[1], step=1)], False), ([sealed(V[1], epoch=1)], False)]
)
def test_a_mirrors_snapshot_does_not_count_past_a_fork_or_a_takeover(swarm, news, is_taken):
    swarm.handle(events.StoreState(held=V[1].position, tip=V[1]), 0.0)
    for seal in [*V[2:4], *news]:
        swarm.handle(events.Mirrored((seal,)), 0.0)
    done = swarm.handle(events.MirroredSnapshot(V[3], b"manifest", V[3].position), 0.0)
    assert (actions.Assemble(V[3], V[3].position, b"manifest") in done) == is_taken
