"""`Publisher.wait`: waiting until enough workers hold or serve a version, as the trainer's node has heard."""

import math
from typing import NamedTuple

from p2psync.client.arguments import check_count
from p2psync.client.local.session import Session
from p2psync.errors import UsageError
from p2psync.ipc.node_label import node_label
from p2psync.ipc.reasons import TWIN_EXPLANATION, engine_failures
from p2psync.ipc.status import NodeInfo, NodeStatus
from p2psync.protocol.limits import HEARD_SECONDS


class WaitGoal(NamedTuple):
    """Which workers are enough, as given to `Publisher.wait`. Nothing in it has been checked yet."""

    nodes: int | None
    fraction: float | None
    serving: bool


def workers(status: NodeStatus) -> list[NodeInfo]:
    return [node for node in status.nodes if not node.relay]


def version_at(node: NodeInfo, serving: bool) -> int:
    """Return the version that the node holds, or with `serving` the one that its engine serves."""
    return node.serving if serving else node.version


def wait_for_workers(session: Session, version: int, goal: WaitGoal, timeout: float | None) -> int:
    """Wait until enough workers have `version` or a later one, and return how many do."""
    if goal.nodes is not None and goal.fraction is not None:
        raise UsageError("give nodes or fraction, not both")
    if goal.fraction is not None and not 0 < goal.fraction <= 1:
        raise UsageError(f"fraction must be above 0 and at most 1, not {goal.fraction!r}")
    count = None if goal.nodes is None else check_count("nodes", goal.nodes)

    def reached(status: NodeStatus) -> int:
        return sum(version_at(node, goal.serving) >= version for node in workers(status))

    def needed(status: NodeStatus) -> int:
        if count is not None:
            return count
        share = (goal.fraction or 1) * len(workers(status))
        return max(math.ceil(share - 1e-9), 1)  # less a hair, since in floats 0.07 * 100 is above 7

    def explain(status: NodeStatus) -> str:
        if status.reserved < version:
            return f"version {version} has not been published"
        heard = status.problem or f"{len(workers(status))} heard from in the last {HEARD_SECONDS:g} s"
        verb = "serve" if goal.serving else "hold"
        why = heard + engine_failures(status) + _twins(status)
        return f"{reached(status)} of the {needed(status)} nodes needed {verb} version {version} ({why})"

    def is_done(status: NodeStatus) -> bool:
        if status.failure is not None and status.failure.bars_the_trainer:
            return False  # the swarm has another trainer's versions, so no count would be of use
        return status.version >= version and reached(status) >= needed(status)

    return reached(session.wait_until(is_done, timeout, explain))


def _twins(status: NodeStatus) -> str:
    """Return a clause to end a message with, which is empty if every node has an identity of its own."""
    for node in status.nodes:
        if node.explanation == TWIN_EXPLANATION:
            return f"; {node_label(node.name, node.id)} is {TWIN_EXPLANATION}: delete identity.key in one of the homes"
    return ""
