"""What holds a node up: as a code for its reports, and in full for those on its own host."""

import errno

import trio

from p2psync.errors import ForkError, NoRoomError, ReplacedError
from p2psync.ipc.status import Failure
from p2psync.node.driver import Driver
from p2psync.protocol.conditions import Condition, Reason
from p2psync.protocol.records import NOTHING
from p2psync.store.home.disk_budget import CompactionNeededError, DiskLimitError
from p2psync.swarm.status import SwarmStatus, describe_fork

_SLOW_READER_SECONDS = 10.0
_BY_ERRNO = {errno.ENOSPC: Reason.DISK_FULL, errno.EDQUOT: Reason.DISK_LIMIT, errno.ENOMEM: Reason.NO_MEMORY}


def trouble_of(driver: Driver, swarm: SwarmStatus) -> tuple[str | None, Failure | None]:
    """What holds the node up, and the same as an error if waiting will not help."""
    trouble = driver.executor.jobs.last_error
    failure = driver.version_writer and driver.version_writer.failure
    if failure:
        return failure.message, failure
    if (fork := swarm.fork) is not None:
        return f"{describe_fork(fork)}; nodes keep their weights until a trainer takes over", None
    if trouble is not None:
        failure = Failure.of(trouble)
        return failure.message, failure if isinstance(trouble, NoRoomError) else None
    if driver.version_writer is not None and driver.version_writer.fault is not None:
        return Failure.of(driver.version_writer.fault).message, None
    if _seconds_blocked(driver) > _SLOW_READER_SECONDS:
        return "the next version waits for a client on this host that is still reading the weights", None
    problem = swarm.why_alone
    is_final = swarm.is_invite_refused
    if driver.mirror is not None:
        problem = driver.mirror.node_problem(swarm, problem)
        is_final = False
    if problem is None and (shortfall := swarm.shortfall) is not None:
        return f"{shortfall}, so it skips versions", None
    problem = problem or _why_cut_off(driver, swarm)
    return problem, Failure("InviteError", problem) if problem and is_final and driver.version_writer is None else None


def condition_of(driver: Driver, swarm: SwarmStatus, has_engine: bool) -> Condition:
    """The gravest of all that apply."""
    condition = _fault(driver, swarm) or _progress(driver, swarm)
    if (condition is None or condition.reason == Reason.NO_VERSION) and _why_cut_off(driver, swarm):
        return Condition(Reason.NO_TRAINER)
    return condition or _engine(driver, swarm, has_engine) or Condition()


def _why_cut_off(driver: Driver, swarm: SwarmStatus) -> str | None:
    """With a mirror, versions come without a route."""
    return swarm.why_cut_off if driver.mirror is None else None


def _fault(driver: Driver, swarm: SwarmStatus) -> Condition | None:
    version_writer = driver.version_writer
    failure = version_writer and version_writer.failure
    trouble = driver.executor.jobs.last_error or (version_writer and version_writer.fault)
    if (fork := swarm.fork) is not None:
        return Condition(Reason.FORK, fork[0].position.version)
    if failure and failure.kind == ForkError.__name__:
        return Condition(Reason.FORK, swarm.head.version)
    if failure and failure.kind == ReplacedError.__name__:
        return Condition(Reason.REPLACED)
    if isinstance(trouble, OSError):
        return Condition(_BY_ERRNO.get(trouble.errno or 0, Reason.ERROR))
    if isinstance(trouble, DiskLimitError | CompactionNeededError):
        return Condition(Reason.DISK_LIMIT)
    if trouble or failure:
        return Condition(Reason.NO_MEMORY if isinstance(trouble, NoRoomError) else Reason.ERROR)
    if (seconds := _seconds_blocked(driver)) > _SLOW_READER_SECONDS:
        return Condition(Reason.LEASE, int(seconds))
    if driver.mirror is not None and driver.mirror.node_problem(swarm, None):
        return Condition(Reason.MIRROR)
    if driver.mirror is None and swarm.why_alone is not None:
        return Condition(Reason.NO_PEERS)
    if (shortfall := swarm.shortfall) is not None:
        return Condition(Reason.TOO_SLOW, int(shortfall.received), int(shortfall.published))
    return None


def _progress(driver: Driver, swarm: SwarmStatus) -> Condition | None:
    holding = swarm.store
    if missing := min(swarm.segments_missing, holding.segments):
        if driver.executor.jobs.is_repairing:
            return Condition(Reason.DAMAGED, missing, holding.segments)
        return Condition(Reason.FETCHING_WEIGHTS, holding.segments - missing, holding.segments)
    if swarm.term is not None and swarm.term.is_active:  # its own next version is nothing to fetch
        return Condition(Reason.NO_VERSION) if holding.held == NOTHING else None
    if swarm.patch_bytes_wanted:
        return Condition(Reason.FETCHING_PATCH, swarm.patch_bytes_here, swarm.patch_bytes_wanted)
    if swarm.head > holding.held:
        return Condition(Reason.NO_SOURCE, swarm.head.version)
    if holding.held == NOTHING:
        return Condition(Reason.NO_VERSION if swarm.neighbours or driver.mirror else Reason.NO_PEERS)
    return None


def _engine(driver: Driver, swarm: SwarmStatus, has_engine: bool) -> Condition | None:
    serving = swarm.serving
    held = swarm.store.held
    if driver.rpc_router.engine_failure:
        return Condition(Reason.ENGINE_FAILED)
    if serving == NOTHING:
        return Condition(Reason.ENGINE_STARTING) if has_engine else None
    return Condition(Reason.ENGINE_BEHIND, serving.version) if serving < held else None


def _seconds_blocked(driver: Driver) -> float:
    return trio.current_time() - driver.executor.leases.blocking_since
