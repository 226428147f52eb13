"""Noticing that this node has neighbours, but no route to the trainer, or none that weights can take."""

from p2psync.protocol.messages import NO_ROUTE, NO_WEIGHTS_HOPS
from p2psync.protocol.records import NOTHING
from p2psync.swarm.state.swarm_state import SwarmState

_CUT_OFF_SECONDS = 10.0  # longer than a trainer's restart, or the search for a new route
_STRANDED_SECONDS = 15.0  # and longer than a few punches


class CutOffDetector:
    """Tracks how long this node has been without a route to the trainer. `Mesh` updates it at each tick.

    Without it, nodes that reach only each other would all seem to be at the head.
    """

    def __init__(self, state: SwarmState) -> None:
        self._state = state
        self.has_route = False
        self.has_route_for_weights = False  # one that leads through no relay without weights
        self.still_gets_versions = False  # though it is cut off, as from a neighbour that reads a mirror
        self._routed_at = state.now  # when it last had a route, or was alone, which is another problem
        self._supplied_at = state.now  # when it last had a way to the weights, or no route at all
        self._is_fed = False  # by a neighbour, though with no route for weights: that may read a mirror
        self._newest_head = NOTHING  # of any neighbour so far

    @property
    def is_cut_off(self) -> bool:
        return bool(self._state.neighbours) and self._state.now >= self._routed_at + _CUT_OFF_SECONDS

    @property
    def is_stranded(self) -> bool:
        """Whether, for a while, all its routes have led through relays without weights, and no version has come."""
        return self._state.now >= self._supplied_at + _STRANDED_SECONDS

    def update(self, hops: int) -> None:
        state = self._state
        self.has_route = hops != NO_ROUTE
        self.has_route_for_weights = hops < NO_WEIGHTS_HOPS
        head = max((neighbour.status.head for neighbour in state.neighbours.values()), default=NOTHING)
        if self.has_route or not state.neighbours:
            self._routed_at = state.now
            self.still_gets_versions = False
        elif head > self._newest_head and self.is_cut_off:
            self.still_gets_versions = True
        self._newest_head = max(head, self._newest_head)
        is_offered_more = any(neighbour.status.held > state.store.held for neighbour in state.neighbours.values())
        self._is_fed = (self._is_fed or is_offered_more) and not self.has_route_for_weights
        is_supplied = self.has_route_for_weights or is_offered_more or (self._is_fed and state.store.held >= head)
        if is_supplied or not self.has_route or not state.holds_weights:
            self._supplied_at = state.now
