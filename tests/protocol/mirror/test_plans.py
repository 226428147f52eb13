"""What a mirror's writer keeps, and which way a reader takes."""

import pytest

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
from p2psync.protocol.records import Position
from tests.protocol.mirror.seals import SNAPSHOT_BYTES, chain, sealed
from tests.support.lab import ROOT

INVITE = Invite(ROOT, bytes(32), 1)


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
