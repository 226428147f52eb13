"""Decides what holds a node up. This is the only ranking of the causes, and docs/monitoring.md lists it."""

import errno
from dataclasses import dataclass

from p2psync.errors import ForkError, InviteError, NoRoomError, ReplacedError
from p2psync.ipc.status import Failure
from p2psync.protocol.conditions import Condition, Reason
from p2psync.protocol.records import NOTHING
from p2psync.store.home.disk_budget import CompactionNeededError, DiskLimitError
from p2psync.swarm.status import SwarmStatus, describe_fork

_SLOW_READER_SECONDS = 10.0
_BY_ERRNO = {errno.ENOSPC: Reason.DISK_FULL, errno.EDQUOT: Reason.DISK_LIMIT, errno.ENOMEM: Reason.NO_MEMORY}


@dataclass(frozen=True)
class NodeFacts:
    """A node at one moment: all that `diagnose` looks at. `NodeMonitor` collects it from the node's parts."""

    swarm: SwarmStatus
    is_trainer: bool
    trainer_failure: Failure | None  # why it may not publish, or why its last version was never sealed
    publish_error: Exception | None  # what stopped the trainer's last version, sealed or not
    store_error: Exception | None
    is_repairing: bool
    seconds_blocked: float  # how long a commit has waited for a client's lease
    has_mirror: bool
    mirror_problem: str | None  # only if the node needs the mirror now
    has_engine: bool
    has_engine_failed: bool
    is_owner: bool = False
    unheld: str | None = None  # names the tensors of `SwarmStatus.unheld`


@dataclass(frozen=True)
class Diagnosis:
    """The gravest cause that holds a node up. The node's reports, status and log all show this one."""

    condition: Condition  # the reason code, which is small enough for a report
    problem: str | None = None  # the text for people on the node's host; None in routine work, such as a download
    failure: Failure | None = None  # the same text as an error, if waiting cannot help


def diagnose(node: NodeFacts) -> Diagnosis:
    """Return the first cause that applies. If none does, the reason is `Reason.NONE`."""
    return (
        _trainer_failure(node)
        or _local_fault(node)
        or _network_fault(node)
        or _download(node)
        or _engine(node)
        or Diagnosis(Condition(Reason.NONE))
    )


def _trainer_failure(node: NodeFacts) -> Diagnosis | None:
    failure = node.trainer_failure
    if failure is None:
        return None
    if node.swarm.fork is not None:  # other nodes rely on this reason, to leave the node's version uncounted
        condition = Condition(Reason.FORK, node.swarm.fork[0].position.version)
    elif failure.kind == ForkError.__name__:
        condition = Condition(Reason.FORK, node.swarm.head.version)
    elif failure.kind == ReplacedError.__name__:
        condition = Condition(Reason.REPLACED)
    elif failure.bars_the_trainer:
        condition = Condition(Reason.ERROR)
    else:
        condition = Condition(_reason_for(node.publish_error))
    return Diagnosis(condition, failure.message, failure)


def _local_fault(node: NodeFacts) -> Diagnosis | None:
    """What stops the node from switching to a new version, even if that version arrives."""
    if (fork := node.swarm.fork) is not None:
        problem = f"{describe_fork(fork)}; nodes keep their weights until a trainer takes over"
        return Diagnosis(Condition(Reason.FORK, fork[0].position.version), problem)
    if (error := node.store_error or node.publish_error) is not None:
        failure = Failure.of(error)
        # A refused publish has already raised its error in the client, and the next version may fit.
        is_final = isinstance(node.store_error, NoRoomError)
        return Diagnosis(Condition(_reason_for(error)), failure.message, failure if is_final else None)
    if node.seconds_blocked > _SLOW_READER_SECONDS:
        problem = "the next version waits for a client on this host that is still reading the weights"
        return Diagnosis(Condition(Reason.LEASE, int(node.seconds_blocked)), problem)
    return None


def _network_fault(node: NodeFacts) -> Diagnosis | None:
    """What keeps new versions from arriving. A node with a mirror needs neither peers nor a route to the trainer."""
    swarm = node.swarm
    if node.mirror_problem is not None:
        return Diagnosis(Condition(Reason.MIRROR), node.mirror_problem)
    if swarm.why_alone is not None and not node.has_mirror:
        is_final = swarm.is_invite_refused and not node.is_trainer
        failure = Failure(InviteError.__name__, swarm.why_alone) if is_final else None
        return Diagnosis(Condition(Reason.NO_PEERS), swarm.why_alone, failure)
    if (shortfall := swarm.shortfall) is not None:
        condition = Condition(Reason.TOO_SLOW, int(shortfall.received), int(shortfall.published))
        return Diagnosis(condition, f"{shortfall}, so it skips versions")
    if node.unheld is not None and not node.has_mirror:
        problem = f"no peer that this node can reach holds {node.unheld}: start the trainer, or a node that has them"
        return Diagnosis(Condition(Reason.NO_HOLDER, swarm.unheld.bit_count()), problem)
    if swarm.why_cut_off is not None and not node.has_mirror:
        return Diagnosis(Condition(Reason.NO_TRAINER), swarm.why_cut_off)
    if swarm.why_stranded is not None and not node.has_mirror:
        return Diagnosis(Condition(Reason.NO_PATH), swarm.why_stranded)
    return None


def _download(node: NodeFacts) -> Diagnosis | None:
    """What the node still lacks of the newest version."""
    swarm = node.swarm
    if not swarm.holds_weights:
        return None
    segments = swarm.store.segments if swarm.store.share is None else swarm.store.share.wanted.bits.bit_count()
    missing = min(swarm.segments_missing, segments)
    is_publishing = swarm.term is not None and swarm.term.is_active  # its own next version is nothing to fetch
    is_publishing |= node.is_owner
    if missing and node.is_repairing:
        return Diagnosis(Condition(Reason.DAMAGED, missing, segments))
    if missing:
        condition = Condition(Reason.FETCHING_WEIGHTS, segments - missing, segments)
    elif swarm.patch_bytes_wanted and not is_publishing:
        condition = Condition(Reason.FETCHING_PATCH, swarm.patch_bytes_here, swarm.patch_bytes_wanted)
    elif swarm.head > swarm.held and not is_publishing:
        condition = Condition(Reason.NO_SOURCE, swarm.head.version)
    elif swarm.held == NOTHING:
        condition = Condition(Reason.NO_VERSION)
    else:
        return None
    if not (swarm.neighbours or node.has_mirror or is_publishing):  # no dial has failed yet, or it has no address
        return Diagnosis(Condition(Reason.NO_PEERS))
    return Diagnosis(condition)


def _engine(node: NodeFacts) -> Diagnosis | None:
    serving = node.swarm.serving
    if node.has_engine_failed:
        return Diagnosis(Condition(Reason.ENGINE_FAILED))
    if serving == NOTHING:
        return Diagnosis(Condition(Reason.ENGINE_STARTING)) if node.has_engine else None
    if serving < node.swarm.held:
        return Diagnosis(Condition(Reason.ENGINE_BEHIND, serving.version))
    return None


def _reason_for(error: Exception | None) -> Reason:
    if isinstance(error, OSError):
        return _BY_ERRNO.get(error.errno or 0, Reason.ERROR)
    if isinstance(error, DiskLimitError | CompactionNeededError):
        return Reason.DISK_LIMIT
    if isinstance(error, NoRoomError):
        return Reason.NO_MEMORY
    return Reason.ERROR
