"""When a node stops waiting for peers and turns to the mirror, and what it accepts from there."""

from random import Random

import pytest
from msgspec.structs import replace

from p2psync.protocol.addresses import address_at
from p2psync.swarm import actions, events
from p2psync.swarm.config import SwarmConfig
from p2psync.swarm.swarm import Swarm
from tests.protocol.mirror.seals import chain, sealed
from tests.support.lab import ROOT, ROOT_KEY

V = chain(3)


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
