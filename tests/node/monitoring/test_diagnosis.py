"""The one ranking of what holds a node up, and the sentence that a client makes of it."""

import dataclasses
import errno
from itertools import combinations
from types import SimpleNamespace
from typing import NamedTuple

import msgspec
import pytest

import p2psync
from p2psync.ipc.reasons import name_of, why_behind
from p2psync.ipc.status import Failure
from p2psync.node.monitoring.diagnosis import Diagnosis, NodeFacts, diagnose
from p2psync.protocol.conditions import Condition, Reason
from p2psync.protocol.records import NOTHING, Position
from p2psync.store.home.disk_budget import CompactionNeededError, DiskLimitError
from p2psync.swarm.events import StoreState
from p2psync.swarm.status import Shortfall, SwarmStatus, TermPhase, TermStatus
from tests.faults.busy import LOGGED, Busy
from tests.node.monitoring.support import HEAD

HELD = LOGGED[-1].seal.position
FORK = (LOGGED[-1].seal, LOGGED[-1].seal)
DISK_FULL = OSError(errno.ENOSPC, "No space left")
PUBLISHING = TermStatus(TermPhase.ACTIVE, HELD, None)
EMPTY = {"store": StoreState(), "head": NOTHING}

QUIET = NodeFacts(
    swarm=Busy().swarm.status(),
    is_trainer=False,
    trainer_failure=None,
    publish_error=None,
    store_error=None,
    is_repairing=False,
    seconds_blocked=0.0,
    has_mirror=False,
    mirror_problem=None,
    has_engine=False,
    has_engine_failed=False,
)
UP_TO_DATE = {"store": StoreState(held=HELD, segments=10), "head": HELD, "patch_bytes_wanted": 0}


def diagnosis_of(**changes):
    """Diagnose a worker that has peers and the newest version, but for these fields of its facts or its swarm."""
    of_swarm = {name: value for name, value in changes.items() if name in SwarmStatus.__struct_fields__}
    of_node = {name: value for name, value in changes.items() if name not in of_swarm}
    swarm = msgspec.structs.replace(QUIET.swarm, **UP_TO_DATE | of_swarm)
    return diagnose(dataclasses.replace(QUIET, swarm=swarm, **of_node))


class Cause(NamedTuple):
    """One row of the ranking: the facts that bring a cause about, and the diagnosis that they get."""

    facts: dict
    condition: Condition
    words: str | None = None  # a part of the problem's text
    error_kind: str | None = None  # if waiting cannot help


# The gravest first.
RANKING = {
    "replaced": Cause(
        {"trainer_failure": Failure("ReplacedError", "taken over")},
        Condition(Reason.REPLACED),
        "taken over",
        "ReplacedError",
    ),
    "fork": Cause({"fork": FORK}, Condition(Reason.FORK, HEAD), "has forked"),
    "store": Cause({"store_error": DISK_FULL}, Condition(Reason.DISK_FULL), "No space left"),
    "publish": Cause({"publish_error": DiskLimitError("too large")}, Condition(Reason.DISK_LIMIT), "too large"),
    "lease": Cause({"seconds_blocked": 20.5}, Condition(Reason.LEASE, 20), "still reading"),
    "mirror": Cause({"mirror_problem": "it is down"}, Condition(Reason.MIRROR), "it is down"),
    "alone": Cause({"why_alone": "nobody answers"}, Condition(Reason.NO_PEERS), "nobody answers"),
    "slow": Cause({"shortfall": Shortfall(6e6, 2e6)}, Condition(Reason.TOO_SLOW, 2_000_000, 6_000_000), "skips"),
    "cut off": Cause({"why_cut_off": "no route"}, Condition(Reason.NO_TRAINER), "no route"),
    "damaged": Cause({"segments_missing": 3, "is_repairing": True}, Condition(Reason.DAMAGED, 3, 10)),
    "weights": Cause({"segments_missing": 3}, Condition(Reason.FETCHING_WEIGHTS, 7, 10)),
    "patch": Cause({"patch_bytes_here": 3, "patch_bytes_wanted": 4}, Condition(Reason.FETCHING_PATCH, 3, 4)),
    "no source": Cause({"head": Position(0, 0, HEAD + 1)}, Condition(Reason.NO_SOURCE, HEAD + 1)),
    "no version": Cause({"store": StoreState(segments=10), "head": NOTHING}, Condition(Reason.NO_VERSION)),
    "engine failed": Cause({"has_engine_failed": True}, Condition(Reason.ENGINE_FAILED)),
    "engine behind": Cause({"serving": Position(0, 0, 1)}, Condition(Reason.ENGINE_BEHIND, 1)),
    "engine starting": Cause({"has_engine": True}, Condition(Reason.ENGINE_STARTING)),
    "nothing": Cause({}, Condition(Reason.NONE)),
}

# What the ranking alone does not tell.
SPECIAL_CASES = {
    "a fork is reported as one, whatever else stops the trainer": Cause(
        RANKING["replaced"].facts | {"fork": FORK}, Condition(Reason.FORK, HEAD), "taken over", "ReplacedError"
    ),
    "a second trainer": Cause(
        {"trainer_failure": Failure("ForkError", "would fork")}, Condition(Reason.FORK, HEAD), "would fork", "ForkError"
    ),
    "an unsealed version has the reason of its own error": Cause(
        {"trainer_failure": Failure("NodeError", "lost"), "publish_error": DISK_FULL, "store_error": DiskLimitError()},
        Condition(Reason.DISK_FULL),
        "lost",
        "NodeError",
    ),
    "a stranded takeover is not blamed on the disk": Cause(
        {"trainer_failure": Failure("NetworkError", "stranded"), "publish_error": DISK_FULL},
        Condition(Reason.ERROR),
        "stranded",
        "NetworkError",
    ),
    "a refused invite ends a worker's wait": Cause(
        {"why_alone": "refused", "is_invite_refused": True}, Condition(Reason.NO_PEERS), "refused", "InviteError"
    ),
    "a refused invite does not stop a trainer": Cause(
        {"why_alone": "refused", "is_invite_refused": True, "is_trainer": True}, Condition(Reason.NO_PEERS), "refused"
    ),
    "a mirror stands in for peers": Cause(
        {"has_mirror": True, "why_alone": "refused", "is_invite_refused": True}, Condition(Reason.NONE)
    ),
    "a mirror stands in for a route": Cause({"has_mirror": True, "why_cut_off": "no route"}, Condition(Reason.NONE)),
    "a brief lease": Cause({"seconds_blocked": 10.0}, Condition(Reason.NONE)),
    "no peers, and nothing to fetch": Cause({"neighbours": ()}, Condition(Reason.NONE)),
    "no peers, and no version": Cause(EMPTY | {"neighbours": ()}, Condition(Reason.NO_PEERS)),
    "no peers, in a download": Cause({"neighbours": (), "segments_missing": 3}, Condition(Reason.NO_PEERS)),
    "no peers, and damage": Cause(RANKING["damaged"].facts | {"neighbours": ()}, Condition(Reason.DAMAGED, 3, 10)),
    "no peers, and an empty mirror": Cause(
        EMPTY | {"neighbours": (), "has_mirror": True}, Condition(Reason.NO_VERSION)
    ),
    "a new trainer needs no peers": Cause(EMPTY | {"neighbours": (), "term": PUBLISHING}, Condition(Reason.NO_VERSION)),
    "a trainer does not fetch its own version": Cause(
        {"term": PUBLISHING, "patch_bytes_wanted": 4, "head": Position(0, 0, HEAD + 1)}, Condition(Reason.NONE)
    ),
}


@pytest.mark.parametrize("name", RANKING | SPECIAL_CASES)
def test_each_cause_has_its_reason_its_text_and_its_finality(name):
    cause = (RANKING | SPECIAL_CASES)[name]
    found = diagnosis_of(**cause.facts)
    assert found.condition == cause.condition
    if cause.words is None:
        assert found.problem is None
    else:
        assert cause.words in found.problem
    if cause.error_kind is None:
        assert found.failure is None
    else:
        assert found.failure == Failure(cause.error_kind, found.problem)


def test_the_graver_of_any_two_causes_is_the_whole_diagnosis():
    for graver, lesser in combinations(RANKING, 2):
        if (graver, lesser) == ("replaced", "fork"):  # the first of the special cases
            continue
        both = RANKING[lesser].facts | RANKING[graver].facts
        assert diagnosis_of(**both) == diagnosis_of(**RANKING[graver].facts), (graver, lesser)


@pytest.mark.parametrize(
    ("error", "reason", "can_waiting_help"),
    [
        (DISK_FULL, Reason.DISK_FULL, True),
        (OSError(errno.EDQUOT, ""), Reason.DISK_LIMIT, True),
        (OSError(errno.ENOMEM, ""), Reason.NO_MEMORY, True),
        (OSError(errno.EIO, ""), Reason.ERROR, True),
        (DiskLimitError(), Reason.DISK_LIMIT, False),
        (CompactionNeededError(), Reason.DISK_LIMIT, True),
        (p2psync.NoRoomError(), Reason.NO_MEMORY, False),
        (p2psync.FormatError(), Reason.ERROR, True),
    ],
)
def test_the_errors_of_the_store(error, reason, can_waiting_help):
    found = diagnosis_of(store_error=error)
    assert found.condition == Condition(reason)
    assert (found.failure is None) == can_waiting_help


def test_the_downloads_of_a_real_swarm():
    assert diagnose(QUIET).condition.reason == Reason.FETCHING_PATCH
    assembling = dataclasses.replace(QUIET, swarm=Busy("assembling").swarm.status())
    segments = assembling.swarm.store.segments
    assert diagnose(assembling) == Diagnosis(Condition(Reason.FETCHING_WEIGHTS, 0, segments))
    repairing = dataclasses.replace(assembling, is_repairing=True)
    assert diagnose(repairing) == Diagnosis(Condition(Reason.DAMAGED, segments, segments))


@pytest.mark.parametrize(
    ("name", "fields", "ending"),
    [
        ("cut off", {"segments_missing": 3}, "no route"),
        ("no peers, in a download", {"peers": []}, "has no peers: give it the address of a node that runs"),
        ("no peers, and nothing to fetch", {"peers": []}, "has no peers: give it the address of a node that runs"),
        ("weights", {"segments_missing": 3}, "has yet to fetch 3 of 10 segments"),
        ("damaged", {"segments_missing": 3}, "has yet to fetch 3 of 10 segments"),
        ("patch", {"head": 2}, "has not finished fetching version 2"),
        ("no source", {"head": 2}, "has not finished fetching version 2"),
        ("nothing", {"peers": [], "mirror": object()}, "has no peers, and the mirror has nothing newer"),
        ("nothing", {}, "its peers know of nothing newer"),
    ],
)
def test_a_wait_that_runs_out_tells_the_same_cause(name, fields, ending):
    found = diagnosis_of(**(RANKING | SPECIAL_CASES)[name].facts)
    status = SimpleNamespace(version=1, head=1, segments=10, peers=["one"], mirror=None)
    status.is_revoked = False
    status.is_superseded = False
    status.reason = name_of(found.condition)
    status.problem = found.problem
    vars(status).update(fields)
    assert why_behind(status) == f"the node holds version 1, and {ending}"
