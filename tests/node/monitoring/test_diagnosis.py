"""Why a node is held up."""

import errno
import math
from types import SimpleNamespace

import p2psync
from p2psync.node.monitoring.diagnosis import condition_of
from p2psync.protocol.conditions import Reason
from p2psync.store.home.disk_budget import CompactionNeededError, DiskLimitError
from tests.faults.busy import LOGGED, Busy
from tests.node.monitoring.support import HEAD


def test_a_node_reports_the_gravest_reason_that_applies(monkeypatch):
    monkeypatch.setattr("trio.current_time", lambda: 100.0)

    def condition(busy, trouble=None, blocked_since=math.inf, is_repairing=False, mirror=None):
        jobs = SimpleNamespace(last_error=trouble, is_repairing=is_repairing)
        worker = SimpleNamespace(jobs=jobs, leases=SimpleNamespace(blocking_since=blocked_since))
        driver = SimpleNamespace(executor=worker, version_writer=None, mirror=mirror)
        return condition_of(driver, busy.swarm.status(), has_engine=False)

    busy = Busy()
    assert condition(busy).reason == Reason.FETCHING_PATCH
    assert condition(busy, blocked_since=80) == (Reason.LEASE, 20, 0)
    assert condition(busy, mirror=SimpleNamespace(node_problem=lambda *_: "it is down")).reason == Reason.MIRROR
    for trouble, reason in [
        (OSError(errno.ENOSPC, ""), Reason.DISK_FULL),
        (OSError(errno.EDQUOT, ""), Reason.DISK_LIMIT),
        (DiskLimitError(), Reason.DISK_LIMIT),
        (CompactionNeededError(), Reason.DISK_LIMIT),
        (p2psync.NoRoomError(), Reason.NO_MEMORY),
        (p2psync.FormatError(), Reason.ERROR),
    ]:
        assert condition(busy, trouble, blocked_since=80).reason == reason
    busy.swarm._history.fork = LOGGED[-1].seal, LOGGED[-1].seal
    assert condition(busy, OSError(errno.ENOSPC, "")) == (Reason.FORK, HEAD, 0)

    busy = Busy("assembling")
    segments = busy.swarm.status().store.segments
    assert condition(busy) == (Reason.FETCHING_WEIGHTS, 0, segments)
    assert condition(busy, is_repairing=True) == (Reason.DAMAGED, segments, segments)
