"""The seeded fault simulation, and proof that it notices when a guard is gone."""

import pytest
from msgspec.structs import replace

from p2psync.protocol import messages
from p2psync.protocol.records import sign
from p2psync.simulator.versions import DIGEST
from p2psync.store import store
from p2psync.store.memory import decoder
from p2psync.swarm import actions, events, swarm
from p2psync.swarm.sync import publisher_term, seal_history, signing
from p2psync.swarm.transfer import errands
from tests.faults.busy import LOGGED, Busy
from tests.faults.simulation import run_seed
from tests.support import lab

pytestmark = pytest.mark.faults

SEEDS = 200
AT_ONCE = 20


@pytest.mark.parametrize("first", range(0, SEEDS, AT_ONCE))
def test_the_promises_hold_through_any_mix_of_mishaps(first):
    for seed in range(first, first + AT_ONCE):
        assert run_seed(seed)["versions checked"]


@pytest.mark.parametrize("is_forked", [False, True])
def test_a_skip_that_is_under_way_stops_at_a_fork(is_forked):
    busy = Busy("assembling")
    busy.store.held = LOGGED[0].seal
    busy.handle(busy.store.state())
    busy.keep_talking(0.25)
    goal = LOGGED[-1].seal
    request = next(it for it in busy.take(messages.Get, "honest") if it.key == DIGEST and it.indexes)
    if is_forked:
        busy.handle(events.Heard(sign(replace(goal, root=bytes(32)), lab.ROOT_KEY)))
    for index in request.indexes:
        busy.hear("honest", messages.SegmentData(DIGEST, index, goal.position, b"data"))
    assert any(isinstance(it, actions.CheckSegment) for it in busy.done) != is_forked
    busy.keep_talking(1)
    assert any(it.key == DIGEST and it.indexes for it in busy.take(messages.Get)) != is_forked


@pytest.mark.parametrize("seed", [7, 8])
def test_a_seed_replays_exactly(seed):
    assert run_seed(seed) == run_seed(seed)


def promote_whatever_is_whole(self):
    if self.tip is not None and not self.tip.weights.missing:
        self._promote()


def commit_only_the_hashes(self, manifest, threads):
    self._target.hashes = list(manifest.hashes)
    return self._target


def prepared_from_the_start(self, name, value):
    vars(self)[name] = True if name == "is_prepared" else value


GUARDS = {
    "two seals are compared": (seal_history, "conflict", lambda earlier, later: False),
    "a fork halts a node": (swarm.Swarm, "_is_halted", lambda self: False),
    "evidence is kept on disk": (lab, "save_evidence", lambda home, seals: None),
    "a replaced trainer stops": (publisher_term.PublisherTerm, "obstacle", lambda self: None),
    "a takeover syncs first": (publisher_term.PublisherTerm, "_has_synced", lambda self: True),
    "a number is reserved": (lab.Home, "save_position", lambda *arguments: None),
    "a damaged home does not go back": (store.Store, "_promote_if_whole", promote_whatever_is_whole),
    "a patch is decoded onto its parent": (decoder.Draft, "commit", commit_only_the_hashes),
    "every owner is prepared before a seal": (signing._OwnerProgress, "__setattr__", prepared_from_the_start),
    "errands are run": (errands.ErrandRunner, "handle_get", lambda *arguments: None),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_it_fails_without_a_guard_and_names_the_seed(guard, monkeypatch):
    monkeypatch.setattr(*GUARDS[guard])
    with pytest.raises(AssertionError) as failure:  # noqa: PT012
        for seed in range(SEEDS):
            run_seed(seed)
    assert failure.value.__notes__[-1].endswith(f"python -m tests.faults.simulation {seed}")
