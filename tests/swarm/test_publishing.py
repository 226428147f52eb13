"""The order of a trainer's steps, as its driver sees them."""

from random import Random

import p2psync
from p2psync.protocol.records import NOTHING, Position, Seal, sign
from p2psync.swarm import actions, events
from p2psync.swarm.config import SwarmConfig, TermConfig
from p2psync.swarm.status import TermPhase
from p2psync.swarm.swarm import Swarm
from tests.support.lab import ROOT, ROOT_KEY, ROOTS
from tests.swarm.test_terms import granted, seal_at

ATTEMPT = bytes(range(16))


def steps(swarm, event):
    return [it for it in swarm.handle(event, 0.0) if isinstance(it, actions.BeginTerm | actions.PublishStep)]


def trainer(held=None, credentials=ROOTS):
    """One that knows no address, and so has nobody to listen to."""
    position = NOTHING if held is None else held.position
    term = TermConfig(credentials, position, takeover=False, is_guest=False)
    swarm = Swarm(SwarmConfig(ROOT, ROOT_KEY, 0, "trainer", term=term), Random(0), 0.0)
    swarm.handle(events.StoreState(held=position, tip=held), 0.0)
    assert swarm.term_status().phase is TermPhase.LISTENING
    assert steps(swarm, events.Tick()) == [actions.BeginTerm()]
    return swarm


def active_trainer():
    swarm = trainer()
    assert steps(swarm, events.HandoverRequested(ATTEMPT, None, NOTHING)) == []
    swarm.handle(events.PublishEnded(), 0.0)
    return swarm


def test_a_version_is_reserved_then_encoded_then_committed():
    swarm = active_trainer()
    first = Position(0, 0, 1)
    assert steps(swarm, events.PublishRequested(ATTEMPT, None, NOTHING, 8)) == [actions.Reserve(first)]
    before = swarm.status()
    (encode,) = steps(swarm, events.Reserved())
    assert (before.term.reserved, swarm.status().term.reserved, encode.header.position) == (NOTHING, first, first)
    seal = sign(Seal(b"", encode.header, bytes(32), 1, 4, 4, 0, None, b""), encode.key)
    assert steps(swarm, events.Produced(seal)) == [actions.CommitDraft()]


def test_a_number_is_spent_once_it_is_on_disk_and_no_sooner():
    swarm = active_trainer()
    versions = []
    for is_stored in (False, True, True):
        (reserve,) = steps(swarm, events.PublishRequested(ATTEMPT, None, NOTHING, 8))
        versions.append(reserve.position.version)
        if is_stored:
            swarm.handle(events.Reserved(), 0.0)
        swarm.handle(events.PublishEnded(), 0.0)
    assert versions == [1, 1, 2]


def test_a_new_key_is_active_only_after_its_handover():
    held = seal_at((0, 0, 3))
    swarm = trainer(held, granted(1))
    assert steps(swarm, events.HandoverRequested(ATTEMPT, held, held.position)) == [actions.Reserve(Position(1, 0, 3))]
    (encode,) = steps(swarm, events.Reserved())
    assert (encode.header.position, encode.parent) == ((1, 0, 3), held)
    assert swarm.term_status().phase is TermPhase.HANDOVER
    swarm.handle(events.PublishEnded(), 0.0)
    assert swarm.term_status().is_active


def test_a_trainer_that_has_a_rival_is_refused():
    swarm = active_trainer()
    swarm.handle(events.Heard(seal_at((0, 0, 1))), 0.0)
    (refusal,) = steps(swarm, events.PublishRequested(ATTEMPT, None, NOTHING, 8))
    assert isinstance(refusal.error, p2psync.ForkError)
