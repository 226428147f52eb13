"""Which seals count: grants, terms and forks."""

import msgpack
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

import p2psync
from p2psync.protocol import messages
from p2psync.protocol.credentials import Credentials
from p2psync.protocol.records import NOTHING, Grant, Header, Position, Seal, open_seal, public_key_of, sign, swarm_id
from p2psync.swarm import events
from p2psync.swarm.sync.seal_history import SealHistory
from tests.faults.world import World
from tests.support.lab import ROOT, ROOT_KEY, ROOTS, author, open_replica
from tests.support.weights import Run

STRANGER = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))


def granted(generation, root=ROOT_KEY):
    key = Ed25519PrivateKey.from_private_bytes(bytes([generation]) * 32)
    return Credentials(key, sign(Grant(b"", swarm_id(ROOT), generation, public_key_of(key)), root))


def seal_at(position, parent=None, by=ROOTS, weights=0):
    ancestry = (NOTHING, b"") if parent is None else (parent.position, parent.root)
    header = Header(swarm_id(ROOT), bytes(16), Position(*position), *ancestry, 0, by.raw_grant)
    return sign(Seal(b"", header, bytes([weights]) * 32, 1, 4, 4, 0, None, parent.digest if parent else b""), by.key)


def line(length):
    seals = [seal_at((0, 0, 1))]
    while len(seals) < length:
        seals.append(seal_at((0, 0, len(seals) + 1), seals[-1]))
    return seals


@pytest.mark.parametrize(
    ("generation", "by", "message"),
    [
        (2, granted(1), "key of another generation"),
        (0, granted(1), "key of another generation"),
        (1, ROOTS, "key of another generation"),
        (1, granted(1, root=STRANGER), "forged"),
        (1, Credentials(STRANGER, granted(1).grant), "forged"),
    ],
)
def test_a_key_signs_only_the_generation_that_the_root_key_gave_it(generation, by, message):
    assert open_seal(seal_at((1, 0, 1), by=granted(1)).raw, ROOT).position == (1, 0, 1)
    with pytest.raises(p2psync.FormatError, match=message):
        open_seal(seal_at((generation, 0, 1), by=by).raw, ROOT)


def test_a_member_cannot_make_a_fork_out_of_one_seal():
    raw = seal_at((0, 0, 1)).raw
    for twin in (msgpack.packb([*msgpack.unpackb(raw), None]), raw[:1] + b"\xcc" + raw[1:]):
        with pytest.raises(p2psync.FormatError, match="shortest form"):
            open_seal(twin, ROOT)


def test_only_the_ancestors_of_a_new_term_stay_valid():
    one, two, three, four = line(4)
    stolen_two = seal_at((0, 0, 2), one, weights=1)
    handover = seal_at((1, 0, 3), three, granted(1))
    stolen_three = seal_at((0, 0, 3), stolen_two)  # with the true root, and a false past
    history = SealHistory()
    history.add([four, handover])
    assert history.add([stolen_two, stolen_three, four, seal_at((0, 9, 99))]) == []
    assert history.add([one, two, three]) == [three, two, one]
    assert history.line_from(one, 9) == [two, three, handover]
    assert (history.head, history.fork) == (handover, None)
    assert [history.is_superseded(it.position) for it in (two, three, four, handover)] == [False, False, True, False]


def test_what_is_a_fork():
    one, two, three = line(3)
    other_two = seal_at((0, 0, 2), one, weights=1)
    cases = {
        "one position": ([two, other_two], True),
        "another parent at that position": ([two, seal_at((0, 0, 3), other_two)], True),
        "a parent before the other seal": ([two, seal_at((0, 0, 3), one)], True),
        "a gap": ([one, seal_at((0, 0, 3), one)], False),
        "seals that are missing between": ([one, three], False),
        "a start from nothing": ([two, seal_at((0, 0, 3))], False),
        "another epoch": ([two, seal_at((0, 1, 2), one)], False),
        "the same seal": ([two, two], False),
    }
    for name, (seals, is_fork) in cases.items():
        for order in (seals, seals[::-1]):
            history = SealHistory()
            for seal in order:
                history.add([seal])
            assert (history.fork is not None) == is_fork, name


@pytest.mark.usefixtures("no_fsync")
def test_a_node_that_knows_of_a_new_key_takes_no_weights_signed_with_the_old_one(tmp_path):
    world = World(tmp_path, 0)
    run = Run(shapes={"w": (500,)})
    thief = world.start("thief", credentials=ROOTS)
    thief.publish(run.state())
    newcomer = world.start("newcomer", ["thief"])
    unseen = author(
        open_replica(tmp_path / "trainer"), run.step(), bytes(16), position=Position(1, 0, 1), credentials=granted(1)
    )
    newcomer.swarm._history.add([unseen])

    def hide_the_news(sender, receiver, message):
        if isinstance(message, messages.Status) and sender is thief:
            return replace(message, held=unseen.position)  # so that it is asked for a manifest
        return None if isinstance(message, messages.Records) and receiver is thief else message

    world.tamper = hide_the_news
    world.run(20)
    assert any(isinstance(message, messages.ManifestData) for message in newcomer.received)
    assert newcomer.held == NOTHING


def test_a_restart_does_not_forget_that_the_weights_came_from_a_replaced_key(tmp_path, no_fsync):
    world = World(tmp_path, 0)
    run = Run(shapes={"w": (500,)})
    thief = world.start("thief", credentials=ROOTS)
    worker = world.start("worker", ["thief"])
    honest = thief.publish(run.step())
    stolen = thief.publish(run.step())
    world.run(until=lambda: worker.version == 2)
    thief.stop()
    handover = seal_at((1, 0, 1), honest, granted(1))
    worker.handle(events.Heard(seal_at((1, 0, 2), handover, granted(1))))
    assert not worker.swarm.is_revoked(stolen)  # for all that it knows, it is only behind
    worker.handle(events.Heard(handover))
    assert worker.swarm.is_revoked(stolen)
    worker.stop()

    history = world.start("worker").swarm._history
    assert history.is_revoked(stolen) and not history.is_revoked(honest)
    history.add([seal_at((2, 0, 2), stolen, granted(2))])  # a later key may still choose to build on them
    assert not history.is_revoked(stolen)


@pytest.fixture
def orphaned(tmp_path, no_fsync):
    """A worker at version 3, whose trainer is gone."""
    world = World(tmp_path, 0)
    run = Run(shapes={"w": (500,)})
    trainer = world.start("trainer1", credentials=ROOTS)
    worker = world.start("worker", ["trainer1", "heir"])
    for _ in range(3):
        trainer.publish(run.step())
    world.run(until=lambda: worker.version == 3)
    trainer.stop()
    world.run(60)  # its redialling backs off
    return world, run


@pytest.mark.parametrize(("by", "takeover", "term"), [(ROOTS, True, (0, 1)), (granted(1), False, (1, 0))])
def test_a_new_home_numbers_on_though_the_worker_dials_late_over_a_slow_link(orphaned, by, takeover, term):
    world, run = orphaned
    world.jitter = 0.4
    world.start("empty", ["heir"])
    world.split(["worker"])
    heir = world.start("heir", credentials=by, takeover=takeover)
    world.after(1, lambda: world.split([]))
    seal = heir.publish(run.step())
    assert (seal.position, seal.header.parent.version) == ((*term, 4), 3)


def test_a_new_home_with_no_takeover_waits_to_hear_that_it_needs_one(orphaned):
    world, run = orphaned
    assert isinstance(world.start("heir", credentials=ROOTS).publish(run.step()), p2psync.ForkError)


def test_a_takeover_does_not_take_an_empty_worker_for_the_swarm(orphaned):
    world, run = orphaned
    world.nodes["worker"].stop()
    world.start("empty", ["heir"])
    assert isinstance(world.start("heir", credentials=ROOTS, takeover=True).publish(run.step()), p2psync.NetworkError)


def test_a_new_key_never_signs_weights_that_may_be_a_thiefs(orphaned):
    world, _ = orphaned
    heir = world.start("heir", credentials=granted(1))
    world.run(until=lambda: heir.term.is_active)
    world.run(5)
    assert heir.held == world.nodes["worker"].held == (0, 0, 3)
