"""Noticing that this node has neighbours, but no route to the trainer."""

from p2psync.protocol.records import NOTHING
from p2psync.swarm.state.swarm_state import SwarmState

_CUT_OFF_SECONDS = 10.0  # longer than a trainer's restart, or the search for a new route


class CutOffDetector:
    """Tracks how long this node has been without a route to the trainer. `Mesh` updates it at each tick.

    Without it, nodes that reach only each other would all seem to be at the head.
    """

    def __init__(self, state: SwarmState) -> None:
        self._state = state
        self.has_route = False
        self.still_gets_versions = False  # though it is cut off, as from a neighbour that reads a mirror
        self._routed_at = state.now  # when it last had a route, or was alone, which is another problem
        self._newest_head = NOTHING  # of any neighbour so far

    @property
    def is_cut_off(self) -> bool:
        return bool(self._state.neighbours) and self._state.now >= self._routed_at + _CUT_OFF_SECONDS

    def update(self, has_route: bool) -> None:
        state = self._state
        self.has_route = has_route
        head = max((neighbour.status.head for neighbour in state.neighbours.values()), default=NOTHING)
        if has_route or not state.neighbours:
            self._routed_at = state.now
            self.still_gets_versions = False
        elif head > self._newest_head and self.is_cut_off:
            self.still_gets_versions = True
        self._newest_head = max(head, self._newest_head)
