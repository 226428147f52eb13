"""`Subscriber.apply` across ranks, which end on one version though their nodes get it at different times."""

import time
from collections.abc import Callable
from functools import partial

from p2psync.client.distributed.ranks import Ranks
from p2psync.client.local.session import Session
from p2psync.errors import WaitTimeoutError
from p2psync.ipc.status import NodeStatus
from p2psync.protocol.records import NOTHING, Position


def fill_alike(
    ranks: Ranks, session: Session, fill: Callable[[bool], Position], full: bool, timeout: float | None
) -> Position:
    """Each rank fills its shards, and those that are then behind catch up, until all agree.

    They compare notes only between leases. On a shared node, a rank that kept its lease would hold up the next commit,
    and with it the lease of the rank that it waits for.
    """
    held = NOTHING
    started = time.monotonic()

    def seconds_left() -> float | None:
        return None if timeout is None else max(started + timeout - time.monotonic(), 0)

    def reach(*place: int) -> Position:
        nonlocal held
        goal = Position(*place)

        def explain(status: NodeStatus) -> str:
            return f"another rank's shards hold version {goal.version}, and this one's node version {status.version}"

        if held == NOTHING:
            held = fill(full)
        elif held < goal:
            session.wait_until(lambda status: (status.position or NOTHING) >= goal, seconds_left(), explain)
            held = fill(False)
        return held

    def lead() -> Position:
        found = ranks.ask_all("reach", Position, partial(reach, *NOTHING), *NOTHING)
        while min(found) != max(found):
            if seconds_left() == 0:
                versions = f"versions {min(found).version} to {max(found).version}"
                raise WaitTimeoutError(f"timed out after {timeout:g} s: the ranks' shards hold {versions}")
            found = ranks.ask_all("reach", Position, partial(reach, *max(found)), *max(found))
        return found[0]

    return ranks.call("apply", lead, Position, {"reach": reach})
