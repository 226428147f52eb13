"""When a node counts as ready, in its status and for `/readyz`, and why it does not."""

from p2psync.ipc.reasons import name_of, why_behind
from p2psync.ipc.status import NodeStatus
from p2psync.protocol.conditions import Condition, Reason
from p2psync.protocol.records import NOTHING, Position, Seal


def is_ready(held: Seal | None, is_revoked: bool, has_engine: bool, serving: Position) -> bool:
    """Whether it holds a version that clients may take and, under `serve`, its engine serves one."""
    if held is None or is_revoked:
        return False
    return serving != NOTHING or not has_engine


def why_not_ready(status: NodeStatus) -> str:
    """Return why `ready` is false, for the answer of `/readyz`."""
    if status.reason == name_of(Condition(Reason.ENGINE_FAILED)):
        return f"the node holds version {status.version}, and its {status.explanation}"
    if status.version and not status.is_revoked:
        return f"the node holds version {status.version}, and its engine serves none yet"
    if status.role == "trainer" and not status.problem and not status.head:
        return "nothing has been published yet"
    return why_behind(status)
