"""Whose calls a node takes, and how they cross the swarm, in virtual time."""

import pytest
from msgspec.structs import replace

from p2psync.protocol import messages
from p2psync.protocol.call_records import PIECE_BYTES, Answer, open_call
from p2psync.protocol.records import public_key_in, sign
from p2psync.swarm import actions, events
from p2psync.swarm.rpc import calls
from tests.faults.world import Host, World
from tests.support.lab import ROOT, ROOTS
from tests.support.weights import Run
from tests.swarm.test_terms import STRANGER, granted

ID = bytes(range(16))


@pytest.fixture
def world(tmp_path, no_fsync, monkeypatch):
    """A chain of trainer, middle and worker, in which only the middle can be dialled."""
    carry_out = Host._carry_out

    def note_calls(self, action):
        if isinstance(action, actions.Forward):
            self._send(action.peer, action.message, is_bulk=True)
        elif isinstance(action, actions.CallAction):
            world.done.append((self.name, action))
        else:
            carry_out(self, action)

    monkeypatch.setattr(Host, "_carry_out", note_calls)
    monkeypatch.setattr(Host, "can_reach", lambda self, other: "middle" in (self.name, other.name))
    world = World(tmp_path, 0)
    world.done = []
    world.state = Run(shapes={"w": (50,)}).state()
    world.middle = world.start("middle")
    world.trainer, world.worker = world.start("trainer1", ["middle"], ROOTS), world.start("worker", ["middle"])
    world.trainer.publish(world.state)
    world.run(until=lambda: world.worker.version)
    world.worker.handle(events.Serving(world.worker.held, 1))
    world.run(2)
    return world


def call(world, payload=b"ask", id_=ID, caller=None):
    (caller or world.trainer).handle(events.Calling(id_, public_key_in(world.worker.id), payload))
    world.run(1)


def performed(world):
    return [action.payload for _, action in world.done if isinstance(action, actions.Perform)]


def recorded_call(world):
    """One that was stopped on its way to the worker."""
    world.tamper = lambda _, receiver, it: (
        None if receiver is world.worker and isinstance(it, messages.CallData) else it
    )
    call(world)
    return next(message for message in world.middle.received if isinstance(message, messages.CallData))


def test_a_long_call_crosses_a_member_and_waits_for_slow_work(world):
    world.duplication, world.jitter, payload = 0.3, 0.05, world.random.randbytes(3 * PIECE_BYTES + 1)
    call(world, payload)
    world.run(100)
    assert world.done == [("worker", actions.Perform(ID, payload))]
    world.worker.handle(events.Performed(ID, payload[::-1]))
    world.run(1)
    assert world.done[1:] == [("trainer1", actions.Return(ID, payload[::-1])), ("worker", actions.Abandon(ID))]


def test_calls_that_queue_behind_each_other_on_a_slow_link_are_not_lost(world):
    world.rate = 1e5
    for number in range(8):
        call(world, bytes(300_000), bytes([number]) * 16)
    world.run(60)
    assert [type(action) for _, action in world.done] == [actions.Perform] * 8


def test_calls_keep_to_the_limit_on_uploads(world):
    world.trainer.swarm._state.upload_limit.rate, started = 1e5, world.now
    call(world, bytes(1_000_000))
    world.run(until=lambda: performed(world))
    assert 9 < world.now - started < 12


def test_a_call_is_lost_with_its_worker_even_if_old_signs_of_life_are_replayed(world):
    call(world)
    world.run(3)
    world.worker.stop()
    sign_of_life = [it for it in world.trainer.received if isinstance(it, messages.AnswerData)][-1]
    for _ in range(int(calls.LOST_SECONDS) + 1):
        world.trainer.deliver(world.middle.id, sign_of_life)
        world.run(1)
    assert world.done[-1] == ("trainer1", actions.Return(ID, None))


def test_a_node_that_has_not_opted_in_takes_no_call(world):
    world.worker.handle(events.Serving(world.worker.held, 0))
    call(world)
    assert performed(world) == []


def test_a_call_cannot_be_replayed(world):
    message = recorded_call(world)
    world.worker.deliver(world.middle.id, message)
    world.tamper = lambda sender, receiver, it: it
    world.trainer.handle(events.HungUp(ID))
    for pause in (1, 30, 200):
        world.run(pause)
        world.worker.deliver(world.middle.id, message)
    assert performed(world) == [b"ask"]


def test_a_member_can_forge_neither_a_call_nor_an_answer(world):
    true_call = open_call(recorded_call(world).record, ROOT)
    world.worker.deliver(world.middle.id, messages.CallData(sign(replace(true_call, data=b"mine"), STRANGER).raw))
    answer = Answer(b"", true_call.swarm, ID, true_call.node, 0, 1, b"mine")
    world.trainer.deliver(world.middle.id, messages.AnswerData(sign(answer, STRANGER).raw))
    assert (world.worker.counters.bans, world.trainer.counters.bans) == (1, 1)
    assert world.done == [("trainer1", actions.Return(ID, None))]


@pytest.mark.parametrize("successor", [{"credentials": ROOTS, "takeover": True}, {"credentials": granted(1)}])
def test_only_the_current_trainer_is_obeyed(world, successor):
    message = recorded_call(world)
    world.tamper = lambda sender, receiver, it: it
    world.trainer.stop()
    heir = world.start("heir", ["middle"], **successor)
    seal = heir.publish(world.state)
    world.run(until=lambda: world.worker.held == seal.position)
    world.worker.deliver(world.middle.id, message)
    world.run(6)
    call(world, b"from the heir", ID[::-1], heir)
    assert performed(world) == [b"from the heir"]
