"""Which of the swarm's nodes hold or serve a version, as the trainer's node has heard."""

import math

from p2psync.client.arguments import check_count
from p2psync.client.local.session import Session
from p2psync.errors import UsageError
from p2psync.ipc.node_label import node_label
from p2psync.ipc.reasons import engine_failures
from p2psync.ipc.status import NodeInfo, NodeStatus
from p2psync.node.monitoring.roster import TWIN_WORDS
from p2psync.protocol.limits import HEARD_SECONDS


def workers(status: NodeStatus) -> list[NodeInfo]:
    return [node for node in status.nodes if not node.relay]


def wait_for_holders(
    session: Session, goal: int, nodes: int | None, fraction: float | None, serving: bool, timeout: float | None
) -> int:
    if nodes is not None and fraction is not None:
        raise UsageError("give nodes or fraction, not both")
    if fraction is not None and not 0 < fraction <= 1:
        raise UsageError(f"fraction must be above 0 and at most 1, not {fraction!r}")
    count = None if nodes is None else check_count("nodes", nodes)

    def holders(status: NodeStatus) -> int:
        return sum((node.serving if serving else node.version) >= goal for node in workers(status))

    def needed(status: NodeStatus) -> int:
        # Less a hair, since in floats 0.07 * 100 is above 7.
        return max(math.ceil((fraction or 1) * len(workers(status)) - 1e-9), 1) if count is None else count

    def explain(status: NodeStatus) -> str:
        if status.reserved < goal:
            return f"version {goal} has not been published"
        heard = status.problem or f"{len(workers(status))} heard from in the last {HEARD_SECONDS:g} s"
        verb = "serve" if serving else "hold"
        why = heard + engine_failures(status) + _twins(status)
        return f"{holders(status)} of the {needed(status)} nodes needed {verb} version {goal} ({why})"

    def is_done(status: NodeStatus) -> bool:
        if status.failure is not None and status.failure.bars_the_trainer:
            return False  # the swarm has another trainer's versions, so no count would be of use
        return status.version >= goal and holders(status) >= needed(status)

    return holders(session.wait_until(is_done, timeout, explain))


def _twins(status: NodeStatus) -> str:
    """To end a message with. Empty if every node has an identity of its own."""
    twin = next((node for node in status.nodes if node.explanation == TWIN_WORDS), None)
    if twin is None:
        return ""
    return f"; {node_label(twin.name, twin.id)} is {TWIN_WORDS}: delete identity.key in one of the homes"
